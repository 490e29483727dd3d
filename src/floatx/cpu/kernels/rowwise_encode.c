/* Encodes fused rows, FX_LANES of them at a time. One pass finds each row's extremes; the divisions
 * and roundings that give scale and bias then run with a row in each lane; a second pass makes the
 * codes. Narrow rows thus cost little more per value than wide ones. */
#include "rowwise_encode.h"

#include <stdatomic.h>

#include "reader.h"
#include "rowwise_lanes.h"

typedef struct {
    fx_reader reader;
    float tile[FX_TILE];
} source;

/* Consecutive float32 values of one row. A vector can be loaded even if there are fewer. */
typedef struct {
    const uint8_t *values;
    int64_t n;
} stretch;

/* `in_place` is for float32 rows of at least one vector, which need no tile. */
FX_INLINE stretch read_stretch(source *s, int64_t row, int64_t col, bool in_place) {
    const fx_tensor *tensor = s->reader.tensor;
    if (in_place) return (stretch){fx_locate_row(tensor, row).data, tensor->cols};
    const int n = (int)FX_MIN(tensor->cols - col, FX_TILE);
    if (col == 0) fx_seek(&s->reader, row, 0);
    fx_read(&s->reader, n, s->tile);
    if (n < FX_LANES) {
        const vmask is_real = less_i32((vi32)lane_numbers(), (vi32)splat_u32((uint32_t)n));
        store_f32(s->tile, choose(is_real, load_f32(s->tile), splat(s->tile[0])));
    }
    return (stretch){(const uint8_t *)s->tile, n};
}

FX_INLINE vi32 load_keys(stretch x, int64_t i) {
    return rowwise_sort_key((vi32)load_u32(x.values + 4 * i));
}

/* Leaves the sort keys of a row's extremes in some lane of `least` and of `greatest`. */
FX_INLINE void find_extremes(source *s, int64_t row, vi32 *least, vi32 *greatest, bool in_place) {
    vi32 low = (vi32)splat_u32(INT32_MAX), high = ~low;
    for (int64_t col = 0; col < s->reader.tensor->cols;) {
        const stretch x = read_stretch(s, row, col, in_place);
        for (int64_t i = 0; i < x.n - FX_LANES; i += FX_LANES)
            low = minimum_i32(low, load_keys(x, i)), high = maximum_i32(high, load_keys(x, i));
        const vi32 last = load_keys(x, FX_MAX(x.n - FX_LANES, 0));
        low = minimum_i32(low, last), high = maximum_i32(high, last);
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

FX_INLINE void encode_vector(stretch x, int64_t i, float bias, float codes_per_unit, uint8_t *out,
                             int bits) {
    const vf32 values = load_f32(x.values + 4 * i);
    store_codes(out, i, rowwise_code(values, splat(bias), splat(codes_per_unit), bits), bits);
}

FX_INLINE void write_codes(source *s, int64_t row, float bias, float codes_per_unit, uint8_t *out,
                           int bits, bool in_place) {
    const fx_tensor *tensor = s->reader.tensor;
    /* This pass reads from the cache, which leaves memory free to deliver the next rows. */
    const int64_t ahead =
        in_place && tensor->n_axes ? 2 * FX_LANES * tensor->axes[tensor->n_axes - 1].stride : 0;
    for (int64_t col = 0; col < tensor->cols;) {
        const stretch x = read_stretch(s, row, col, in_place);
        uint8_t *codes = out + rowwise_offset(col, bits);
        if (in_place || x.n >= FX_LANES) {
            for (int64_t i = 0; i < x.n; i += FX_LANES) {
                __builtin_prefetch((const void *)((uintptr_t)x.values + 4 * i + ahead));
                encode_vector(x, FX_MIN(i, x.n - FX_LANES), bias, codes_per_unit, codes, bits);
            }
        } else {
            uint8_t padded[FX_LANES];
            encode_vector(x, 0, bias, codes_per_unit, padded, bits);
            memcpy(codes, padded, rowwise_offset(x.n, bits));
        }
        col += x.n;
    }
}

static void report_bad_row(fx_rowwise_job *job, int64_t row) {
    int64_t known = job->first_bad_row;
    while (row < known && !atomic_compare_exchange_weak(&job->first_bad_row, &known, row)) {
    }
}

FX_INLINE void encode_chunk(fx_rowwise_job *job, int64_t chunk, int bits, bool in_place) {
    const int64_t end = FX_MIN((chunk + 1) * job->chunk_rows, job->source->rows);
    const int64_t code_bytes = rowwise_offset(job->source->cols, bits);
    const int number_bytes = rowwise_number_bytes(bits);
    const int64_t row_bytes = code_bytes + 2 * number_bytes;
    source s;
    fx_open_reader(&s.reader, job->source, FX_float32);

    for (int64_t first = chunk * job->chunk_rows; first < end; first += FX_LANES) {
        const int n_rows = (int)FX_MIN(end - first, FX_LANES);
        vi32 least[FX_LANES], greatest[FX_LANES];
        for (int r = 0; r < n_rows; r++)
            find_extremes(&s, first + r, &least[r], &greatest[r], in_place);
        for (int r = n_rows; r < FX_LANES; r++) least[r] = greatest[r] = (vi32)splat_u32(0);

        const fx_rowwise_fit fit =
            rowwise_fit(fold_rows(least, minimum_i32), fold_rows(greatest, maximum_i32), bits);
        const int first_bad = __builtin_ctz(~mask_bits(rowwise_fits(fit)));
        if (first_bad < n_rows) {
            report_bad_row(job, first + first_bad);
            return;
        }

        float bias[FX_LANES], codes_per_unit[FX_LANES];
        uint32_t stored[2][FX_LANES];
        store_f32(bias, fit.bias), store_f32(codes_per_unit, fit.codes_per_unit);
        store_u32(stored[0], bits == 8 ? as_u32(fit.scale) : to_f16(fit.scale));
        store_u32(stored[1], bits == 8 ? as_u32(fit.bias) : to_f16(fit.bias));
        uint8_t *out = job->out + first * row_bytes;
        for (int r = 0; r < n_rows; r++, out += row_bytes) {
            write_codes(&s, first + r, bias[r], codes_per_unit[r], out, bits, in_place);
            memcpy(out + code_bytes, &stored[0][r], number_bytes);
            memcpy(out + code_bytes + number_bytes, &stored[1][r], number_bytes);
        }
    }
}

#define ENCODE(name, family, values, ...)                \
    case FX_##name:                                      \
        if (in_place)                                    \
            encode_chunk(job, chunk, 8 / values, true);  \
        else                                             \
            encode_chunk(job, chunk, 8 / values, false); \
        break;

void FX_KERNEL(fx_encode_rowwise_chunk)(void *context, int64_t chunk) {
    fx_rowwise_job *job = context;
    if (job->first_bad_row < chunk * job->chunk_rows) return;
    const bool in_place = job->source->format == FX_float32 && job->source->cols >= FX_LANES;
    switch (job->format) {
        FX_ROWWISE_FORMATS(ENCODE)
    default: break;
    }
}
