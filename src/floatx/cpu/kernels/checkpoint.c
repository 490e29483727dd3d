/* Tile functions of the checkpoint layouts. The scalar ISA runs their definitions. The others bring
 * a tile's codes together, and spread its scales beside them.
 *
 * A row of gptq, awq or mxfp4_transposed touches a cache line for every few values, so many
 * neighbouring rows are better decoded by transposed.c. */
#include "elements.h"
#include "reader.h"

#include "floatx/checkpoint.h"

typedef float value_function(const fx_tensor *t, int64_t row, int64_t col);

FX_INLINE void decode_by_definition(const fx_reader *reader, int n, float *out,
                                    value_function *value) {
    const int64_t row = fx_stored_row(reader->tensor, reader->row_number);
    for (int i = 0; i < n; i++) out[i] = value(reader->tensor, row, reader->col + i);
}

#if FX_LANES == 1

#define DEFINED_TILE_FUNCTION(name, ...)                                      \
    void FX_KERNEL(fx_decode_##name)(fx_reader * reader, int n, float *out) { \
        decode_by_definition(reader, n, out, fx_##name##_value);              \
    }
FX_CHECKPOINT_FORMATS(DEFINED_TILE_FUNCTION)

#else

/* Room for a tile of bytes, and for a window that starts at the last of them. */
enum { CODE_BYTES = FX_TILE + 16 };

typedef int zero_function(const fx_tensor *t, int64_t row, int64_t group);

/* The first n fields of a stream, as floats. Each lane takes the two bytes that hold its field. */
FX_INLINE void unpack(const uint8_t *stream, int bits, int n, float *out) {
    const vu32 lane_bits = lane_numbers() * (uint32_t)bits;
    FOR_VECTORS(i, n) {
        const uint32_t start = (uint32_t)(i * bits);
        const vu32 position = lane_bits + (FX_LANES < 8 ? start % 8 : 0);
        const vu32 control = position / 8 * 0x0101 + 0x80800100;
        const vu32 pair = shuffle_windows(load_window(stream + start / 8), control);
        store_f32(out + i, to_f32((vi32)(pair >> position % 8 & ((1u << bits) - 1))));
    }
}

/* A run may end within a vector, so this spills over, and the next run writes over that. */
FX_INLINE void fill_run(float *spread, int begin, int end, float value) {
    for (int i = begin; i < end; i += FX_LANES) store_f32(spread + i, splat(value));
}

/* The scales of a row's groups: first, first + step and so on. */
typedef struct {
    int64_t row, first, step;
} row_scales;

/* Turns a tile of codes into values where a group is a run of columns. */
FX_INLINE void scale_runs(fx_reader *reader, row_scales s, zero_function *zero, int n,
                          float *tile) {
    const fx_tensor *t = reader->tensor;
    float *scales = reader->scales.scale, *zeros = reader->scales.zero_point;
    const bool is_aligned = t->run % FX_LANES == 0 || t->run >= t->cols;
    int64_t group = reader->col / t->run;
    for (int i = 0, end; i < n; i = end, group++) {
        end = (int)FX_MIN((group + 1) * t->run - reader->col, n);
        const float scale = fx_scale_at(t, s.first + group * s.step);
        const float offset = (float)zero(t, s.row, group);
        if (is_aligned) {
            for (; i < end; i += FX_LANES)
                store_f32(tile + i, (load_f32(tile + i) - offset) * scale);
        } else {
            fill_run(scales, i, end, scale), fill_run(zeros, i, end, offset);
        }
    }
    if (!is_aligned)
        FOR_VECTORS(i, n)
            store_f32(tile + i, (load_f32(tile + i) - load_f32(zeros + i)) * load_f32(scales + i));
}

/* The same where each column names its group. The reader keeps the groups of the row that have come
 * up so far. False if there are more than it has room for. */
FX_INLINE bool scale_scattered(fx_reader *reader, row_scales s, zero_function *zero, int n,
                               float *tile) {
    const fx_tensor *t = reader->tensor;
    fx_scale_cursor *kept = &reader->scales;
    if (kept->window_begin != s.row) kept->window_begin = s.row, kept->window_end = 0;

    uint32_t groups[FX_TILE] = {0}, greatest = 0;
    memcpy(groups, (const uint32_t *)t->side[FX_COLUMN_GROUPS] + reader->col, 4 * (size_t)n);
    for (int i = 0; i < FX_TILE; i++) greatest = FX_MAX(greatest, groups[i]);
    if (greatest >= FX_TILE) return false;
    for (; kept->window_end <= greatest; kept->window_end++) {
        kept->scale[kept->window_end] = fx_scale_at(t, s.first + kept->window_end * s.step);
        kept->zero_point[kept->window_end] = (float)zero(t, s.row, kept->window_end);
    }
    FOR_VECTORS(i, n) {
        const vu32 group = load_u32(groups + i);
        const vf32 offset = as_f32(gather_u32((const uint32_t *)kept->zero_point, group));
        const vf32 scale = as_f32(gather_u32((const uint32_t *)kept->scale, group));
        store_f32(tile + i, (load_f32(tile + i) - offset) * scale);
    }
    return true;
}

FX_INLINE void scale_groups(fx_reader *reader, row_scales s, zero_function *zero,
                            value_function *value, int n, float *tile) {
    if (!reader->tensor->side[FX_COLUMN_GROUPS])
        scale_runs(reader, s, zero, n, tile);
    else if (!scale_scattered(reader, s, zero, n, tile))
        decode_by_definition(reader, n, tile, value);
}

void FX_KERNEL(fx_decode_gptq)(fx_reader *reader, int n, float *out) {
    const fx_tensor *t = reader->tensor;
    const int64_t row = fx_stored_row(t, reader->row_number), height = t->parameter[FX_HEIGHT];
    const int bits = (int)t->parameter[FX_BITS];
    const int64_t first = fx_stream_words(reader->col, bits) * height + row;
    uint32_t words[CODE_BYTES / 4] = {0};
    for (int i = 0; i < fx_stream_words(n, bits); i++)
        words[i] = fx_word_at(t->data, first + i * height);
    unpack((const uint8_t *)words, bits, n, out);
    scale_groups(reader, (row_scales){row, row, height}, fx_gptq_zero, fx_gptq_value, n, out);
}

void FX_KERNEL(fx_decode_awq)(fx_reader *reader, int n, float *out) {
    const fx_tensor *t = reader->tensor;
    const int64_t row = fx_stored_row(t, reader->row_number), height = t->parameter[FX_HEIGHT];
    const int64_t step = fx_stream_words(height, 4), first = reader->col * step + row / 8;
    const uint32_t shift = FX_AWQ_SHIFT(row);
    uint32_t words[FX_TILE] = {0};
    for (int i = 0; i < n; i++) words[i] = fx_word_at(t->data, first + i * step);
    FOR_VECTORS(i, n) store_f32(out + i, to_f32((vi32)(load_u32(words + i) >> shift & 15)));
    scale_runs(reader, (row_scales){row, row, height}, fx_awq_zero, n, out);
}

void FX_KERNEL(fx_decode_packed_int)(fx_reader *reader, int n, float *out) {
    const fx_tensor *t = reader->tensor;
    const int64_t row = fx_stored_row(t, reader->row_number);
    const int bits = (int)t->parameter[FX_BITS];
    const int64_t row_bytes = 4 * fx_stream_words(t->cols, bits), start = reader->col / 8 * bits;
    const uint8_t *stream = t->data + row * row_bytes + start;
    fx_prefetch(reader, stream, FX_TILE / 8 * bits);

    if (row_bytes - start >= FX_TILE / 8 * bits + 16) {
        unpack(stream, bits, n, out);
    } else {
        uint8_t padded[CODE_BYTES] = {0};
        memcpy(padded, stream, 4 * (size_t)fx_stream_words(n, bits));
        unpack(padded, bits, n, out);
    }
    const row_scales scales = {row, row * t->parameter[FX_PACKED_INT_GROUPS], 1};
    scale_groups(reader, scales, fx_packed_int_zero, fx_packed_int_value, n, out);
}

void FX_KERNEL(fx_decode_bnb4)(fx_reader *reader, int n, float *out) {
    const fx_tensor *t = reader->tensor;
    const int64_t first = fx_stored_row(t, reader->row_number) * t->cols + reader->col;
    const uint8_t *data = t->data + first / 2;
    fx_prefetch(reader, data, FX_TILE / 2);

    float *scales = reader->scales.scale;
    int64_t block = first / t->run;
    for (int i = 0, end; i < n; i = end, block++) {
        end = (int)FX_MIN((block + 1) * t->run - first, n);
        fill_run(scales, i, end, fx_bnb4_scale(t, block));
    }

    /* Low nibble first. After an odd number of values, each byte is half one and half the next. */
    uint8_t nibbles[FX_TILE / 2];
    if (n == FX_TILE && first % 2 == 0) {
        for (int i = 0; i < FX_TILE / 2; i += 4 * FX_LANES) {
            const vu32 quad = load_u32(data + i);
            store_u32(nibbles + i, (quad >> 4 & 0x0F0F0F0F) | (quad << 4 & 0xF0F0F0F0));
        }
    } else {
        uint8_t padded[FX_TILE / 2 + 1] = {0};
        const int odd = first % 2;
        memcpy(padded, data, (size_t)(odd + n + 1) / 2);
        for (int i = 0; i < FX_TILE / 2; i++)
            nibbles[i] = (uint8_t)(odd ? (padded[i] & 15) | (padded[i + 1] & 0xF0)
                                       : padded[i] >> 4 | padded[i] << 4);
    }
    float levels[16];
    memcpy(levels, t->side[FX_BNB4_LEVELS], sizeof levels);
    FOR_VECTORS(i, n)
        store_f32(out + i, lookup_f32(levels, load_nibbles(nibbles, i)) * load_f32(scales + i));
}

void FX_KERNEL(fx_decode_bnb8)(fx_reader *reader, int n, float *out) {
    const fx_tensor *t = reader->tensor;
    const int64_t row = fx_stored_row(t, reader->row_number);
    const uint8_t *data = t->data + row * t->cols + reader->col;
    fx_prefetch(reader, data, FX_TILE);
    const float scale = fx_scale_at(t, row);
    fx_widen(FX_int8, data, n, out);
    FOR_VECTORS(i, n) store_f32(out + i, load_f32(out + i) * scale * FX_BNB8_STEP);
}

void FX_KERNEL(fx_decode_mxfp4_transposed)(fx_reader *reader, int n, float *out) {
    const fx_tensor *t = reader->tensor;
    const int64_t height = t->parameter[FX_HEIGHT], row = fx_stored_row(t, reader->row_number);
    const int64_t first = fx_mxfp4_transposed_start(t, row) + reader->col * height;
    const uint8_t *data = t->data + first / 2, *scale = t->scale.data + first / 32;
    const uint32_t shift = 4 * (first % 2);
    uint8_t codes[FX_TILE] = {0}, exponents[FX_TILE] = {0};
    for (int i = 0; i < n; i++)
        codes[i] = data[i * (height / 2)], exponents[i] = scale[i * (height / 32)];
    FOR_VECTORS(i, n)
        store_f32(out + i,
                  e2m1_value(load_u8(codes + i) >> shift) * e8m0fnu_value(load_u8(exponents + i)));
}

#endif
