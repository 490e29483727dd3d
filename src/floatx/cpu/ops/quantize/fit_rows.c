/* Encodes fused rows, FX_LANES of them at a time. One pass finds each row's extremes; the divisions
 * and roundings that give scale and bias then run with a row in each lane; a second pass makes the
 * codes. Narrow rows thus cost little more per value than wide ones. */
#include "job.h"

#include "simd/prefetch.h"
#include "tiles/reader.h"
#include "simd/rowwise_lanes.h"
#include "tiles/writer.h"

/* Evenly spaced float rows of at least one vector are read in place. Others go through the reader's
 * tiles. */
#define TILED ((fx_format)FX_FORMAT_COUNT)

typedef struct {
    fx_format format; /* float32, float16, bfloat16 or TILED; known at compile time */
    int64_t cols;
    const uint8_t *data;
    int64_t stride; /* between rows, in bytes */
    fx_reader *reader;
    float *tile;
} source;

/* Consecutive values of one row. A vector can be loaded even if there are fewer. */
typedef struct {
    const uint8_t *values;
    int64_t n;
} stretch;

FX_INLINE stretch read_stretch(source s, int64_t row, int64_t col) {
    if (s.format != TILED) return (stretch){s.data + row * s.stride, s.cols};
    const int n = (int)FX_MIN(s.cols - col, FX_TILE);
    if (col == 0) fx_seek(s.reader, row, 0);
    fx_read(s.reader, n, s.tile);
    if (n < FX_LANES) {
        const vmask is_real = less_i32((vi32)lane_numbers(), (vi32)splat_u32((uint32_t)n));
        store_f32(s.tile, choose(is_real, load_f32(s.tile), splat(s.tile[0])));
    }
    return (stretch){(const uint8_t *)s.tile, n};
}

FX_INLINE vf32 load_values(source s, stretch x, int64_t i, bool is_first_pass) {
    const uint8_t *p = x.values + i * (s.format == FX_float16 || s.format == FX_bfloat16 ? 2 : 4);
    if (s.format != TILED && is_first_pass) {
        /* One request cannot keep up with float32: on Zen 4, it takes up to a third longer. */
        if (s.format == FX_float32) prefetch(p, 16 << 10, true);
        prefetch(p, 4 << 10, false);
    }
    return s.format == FX_float16    ? load_f16(p)
           : s.format == FX_bfloat16 ? load_bf16(p)
                                     : load_f32(p);
}

FX_INLINE void widen_extremes(vf32 x, vi32 *least, vi32 *greatest) {
    const vi32 keys = rowwise_sort_key((vi32)as_u32(x));
    *least = minimum_i32(*least, keys), *greatest = maximum_i32(*greatest, keys);
}

/* Leaves the sort keys of a row's extremes in some lane of `least` and of `greatest`. */
FX_INLINE void find_extremes(source s, int64_t row, vi32 *least, vi32 *greatest) {
    vi32 low = (vi32)splat_u32(INT32_MAX), high = ~low;
    for (int64_t col = 0; col < s.cols;) {
        const stretch x = read_stretch(s, row, col);
        const int64_t last = FX_MAX(x.n - FX_LANES, 0);
        for (int64_t i = 0; i < last; i += FX_LANES)
            widen_extremes(load_values(s, x, i, true), &low, &high);
        widen_extremes(load_values(s, x, last, true), &low, &high);
        col += x.n;
    }
    *least = low, *greatest = high;
}

/* Lane r gets the float whose key is the extreme of keys[r]. Each round merges pairs of vectors, of
 * which each keeps half its lanes. */
FX_INLINE vf32 fold_rows(vi32 keys[FX_LANES], vi32 (*extreme)(vi32, vi32)) {
    FX_UNROLL
    for (uint32_t half = FX_LANES / 2; half; half /= 2) {
        const vmask is_first = equal_u32(lane_numbers() & half, splat_u32(0));
        FX_UNROLL
        for (uint32_t r = 0; r < half; r++) {
            const vf32 a = as_f32((vu32)keys[r]), b = as_f32((vu32)keys[r + half]);
            const vf32 moved = permute(choose(is_first, b, a), lane_numbers() ^ half);
            keys[r] = extreme((vi32)as_u32(choose(is_first, a, b)), (vi32)as_u32(moved));
        }
    }
    return as_f32((vu32)rowwise_sort_key(keys[0]));
}

FX_INLINE void encode_vector(source s, stretch x, int64_t i, float bias, float codes_per_unit,
                             uint8_t *out, fx_format to) {
    const vf32 values = load_values(s, x, i, false);
    store_codes(out, i, rowwise_code(values, splat(bias), splat(codes_per_unit), to),
                fx_value_bits(to));
}

FX_INLINE void write_codes(source s, int64_t row, float bias, float codes_per_unit, uint8_t *out,
                           fx_format to) {
    const int bits = fx_value_bits(to);
    for (int64_t col = 0; col < s.cols;) {
        const stretch x = read_stretch(s, row, col);
        uint8_t *codes = out + rowwise_offset(col, bits);
        if (s.format != TILED || x.n >= FX_LANES) {
            for (int64_t i = 0; i < x.n - FX_LANES; i += FX_LANES)
                encode_vector(s, x, i, bias, codes_per_unit, codes, to);
            encode_vector(s, x, x.n - FX_LANES, bias, codes_per_unit, codes, to);
        } else {
            uint8_t padded[FX_LANES];
            encode_vector(s, x, 0, bias, codes_per_unit, padded, to);
            memcpy(codes, padded, rowwise_offset(x.n, bits));
        }
        col += x.n;
    }
}

FX_INLINE void encode_chunk(const fx_encode_job *job, int64_t chunk, fx_format to, fx_format from) {
    const int64_t end = FX_MIN((chunk + 1) * job->chunk_rows, job->source->rows);
    const int64_t scale_at = rowwise_scale_at(to, job->source->cols);
    const int64_t row_bytes = fx_row_bytes(job->target);
    const int number_bytes = rowwise_number_bytes(to);
    const fx_tensor *tensor = job->source;
    fx_reader reader;
    float tile[FX_TILE];
    if (from == TILED) fx_open_reader(&reader, tensor, FX_float32);
    const source s = {from, tensor->cols, tensor->data, fx_row_stride(tensor), &reader, tile};

    int64_t first = chunk * job->chunk_rows;
    vi32 least[FX_LANES] = {0}, greatest[FX_LANES] = {0};
    for (int r = 0; r < FX_MIN(end - first, FX_LANES); r++)
        find_extremes(s, first + r, &least[r], &greatest[r]);

    for (; first < end; first += FX_LANES) {
        const int n_rows = (int)FX_MIN(end - first, FX_LANES);
        const fx_rowwise_fit fit =
            rowwise_fit(fold_rows(least, minimum_i32), fold_rows(greatest, maximum_i32), to);
        const int first_bad = __builtin_ctz(~mask_bits(rowwise_fits(fit)));
        if (first_bad < n_rows) {
            fx_report_fault(job->fault, (first + first_bad) * tensor->cols);
            return;
        }

        float bias[FX_LANES], codes_per_unit[FX_LANES];
        uint32_t stored[2][FX_LANES];
        store_f32(bias, fit.bias), store_f32(codes_per_unit, fit.codes_per_unit);
        store_u32(stored[0], number_bytes == 4 ? as_u32(fit.scale) : to_f16(fit.scale));
        store_u32(stored[1], number_bytes == 4 ? as_u32(fit.bias) : to_f16(fit.bias));
        uint8_t *out = (uint8_t *)job->target->data + first * row_bytes;
        for (int r = 0; r < n_rows; r++, out += row_bytes) {
            /* The next batch's first pass runs alongside, so that memory is never idle. */
            if (first + FX_LANES + r < end)
                find_extremes(s, first + FX_LANES + r, &least[r], &greatest[r]);
            for (int64_t i = 0; i < row_bytes; i += FX_LINE) prefetch(out, i + (4 << 10), true);
            write_codes(s, first + r, bias[r], codes_per_unit[r], out + rowwise_codes_at(to), to);
            memcpy(out + scale_at, &stored[0][r], number_bytes);
            memcpy(out + scale_at + number_bytes, &stored[1][r], number_bytes);
        }
    }
}

FX_INLINE void encode_chunk_to(const fx_encode_job *job, int64_t chunk, fx_format to) {
    const bool is_in_place = job->source->cols >= FX_LANES && job->source->n_axes <= 1;
    const fx_format from = job->source->format;
    if (is_in_place && (from == FX_float32 || from == FX_float16 || from == FX_bfloat16))
        FX_WITH_DTYPE(from, constant, encode_chunk(job, chunk, to, constant));
    else
        encode_chunk(job, chunk, to, TILED);
}

#define ENCODE(name, ...) \
    if (job->target->format == FX_##name) encode_chunk_to(job, chunk, FX_##name);

void FX_KERNEL(fx_encode_rowwise_chunk)(void *context, int64_t chunk) {
    const fx_encode_job *job = context;
    if (*job->fault < chunk * job->chunk_rows * job->source->cols) return;
    FX_ROWWISE_FORMATS(ENCODE)
}
