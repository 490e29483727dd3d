/* The layouts of other libraries' checkpoints, each defined by the value at a row and a column.
 * lane.h, or an ISA's lanes, and elements.h must be included first.
 *
 * The decoded matrix has N rows (outputs) and K columns (inputs), and G groups of columns. A
 * "stream" is a run of unsigned fields in 32-bit words, from the lowest bit of the first word up.
 *
 * Rows are not runs of bytes here, so the tensor's axes do not step through `data`. They count rows
 * instead, in `scale_stride`, and fx_stored_row gives the `row` that the functions below take. */
#ifndef FLOATX_CHECKPOINT_H
#define FLOATX_CHECKPOINT_H

#include "tensor.h"

/* fx_tensor.parameter */
enum {
    FX_FIRST_ROW,
    FX_HEIGHT, /* N */
    FX_BITS,
    FX_GPTQ_VERSION,
    FX_PACKED_INT_GROUPS = FX_GPTQ_VERSION, /* G */
    FX_BNB4_NESTED_RUN = FX_GPTQ_VERSION,
};
/* fx_tensor.side */
enum { FX_ZEROS, FX_COLUMN_GROUPS };
enum { FX_BNB4_LEVELS, FX_BNB4_NESTED_LEVELS, FX_BNB4_NESTED_SCALES, FX_BNB4_NESTED_OFFSET };

FX_INLINE int64_t fx_stored_row(const fx_tensor *t, int64_t number) {
    return t->parameter[FX_FIRST_ROW] + fx_locate_row(t, number).first_scale;
}

#if FX_LANES == 1
FX_INLINE uint32_t fx_word_from(const void *p) { return load_u32(p); }
FX_INLINE uint32_t fx_halfword_from(const void *p) { return load_u16(p); }
FX_INLINE fx_float fx_first_lane(vf32 x) { return x; }
#else
FX_INLINE uint32_t fx_word_from(const void *p) {
    uint32_t word;
    memcpy(&word, p, 4);
    return word;
}
FX_INLINE uint32_t fx_halfword_from(const void *p) {
    uint16_t half;
    memcpy(&half, p, 2);
    return half;
}
FX_INLINE fx_float fx_first_lane(vf32 x) { return x[0]; }
#endif

FX_INLINE uint32_t fx_word_at(const void *words, int64_t i) {
    return fx_word_from((const uint8_t *)words + 4 * i);
}

FX_INLINE fx_float fx_float_at(const void *floats, int64_t i) {
    return fx_first_lane(as_f32(splat_u32(fx_word_at(floats, i))));
}

/* The scale is float32, float16 or bfloat16. */
FX_INLINE fx_float fx_scale_at(const fx_tensor *t, int64_t i) {
    if (t->scale.format == FX_float32) return fx_float_at(t->scale.data, i);
    const vu32 bits = splat_u32(fx_halfword_from(t->scale.data + 2 * i));
    return fx_first_lane(t->scale.format == FX_float16 ? from_f16(bits) : as_f32(bits << 16));
}

FX_INLINE int64_t fx_stream_words(int64_t n_fields, int bits) {
    return (n_fields * bits + 31) >> 5;
}

/* Field i of the stream whose words are numbers first, first + step and so on. */
FX_INLINE int fx_field(const void *words, int64_t first, int64_t step, int bits, int64_t i) {
    const int64_t word = first + (i * bits >> 5) * step;
    const int shift = (int)(i * bits & 31);
    uint32_t field = fx_word_at(words, word) >> shift;
    if (shift + bits > 32) field |= fx_word_at(words, word + step) << (32 - shift);
    return (int)(field & ((1u << bits) - 1));
}

/* With activation order, columns share a group without being neighbours. */
FX_INLINE int64_t fx_column_group(const fx_tensor *t, int64_t col) {
    const void *groups = t->side[FX_COLUMN_GROUPS];
    return groups ? fx_word_at(groups, col) : col / t->run;
}

/* ---- gptq: data [K bits / 32, N], a stream down each column; zeros [G, N bits / 32], a stream
 * along each row; scale [G, N]. ---- */

/* Version 1 stores zero points one too low. At 2, 4 and 8 bits the ones were taken from the whole
 * word at once, so that a zero point of 0 has borrowed from its neighbour. */
FX_INLINE int fx_gptq_zero(const fx_tensor *t, int64_t row, int64_t group) {
    const int bits = (int)t->parameter[FX_BITS], mask = (1 << bits) - 1;
    const int is_low = t->parameter[FX_GPTQ_VERSION] == 1;
    const int64_t first = group * fx_stream_words(t->parameter[FX_HEIGHT], bits);
    if (bits == 3) return (fx_field(t->side[FX_ZEROS], first, 1, 3, row) + is_low) & mask;
    const uint32_t ones = bits == 2 ? 0x55555555 : bits == 4 ? 0x11111111 : 0x01010101;
    const uint32_t word = fx_word_at(t->side[FX_ZEROS], first + (row * bits >> 5)) + is_low * ones;
    return (int)(word >> (row * bits & 31)) & mask;
}

FX_INLINE fx_float fx_gptq_value(const fx_tensor *t, int64_t row, int64_t col) {
    const int64_t height = t->parameter[FX_HEIGHT], group = fx_column_group(t, col);
    const int code = fx_field(t->data, row, height, (int)t->parameter[FX_BITS], col);
    return (float)(code - fx_gptq_zero(t, row, group)) * fx_scale_at(t, group * height + row);
}

/* ---- awq: data [K, N / 8] and zeros [G, N / 8], with the nibbles of a word in the order of rows
 * 0, 2, 4, 6, 1, 3, 5, 7; scale [G, N]. ---- */

#define FX_AWQ_SHIFT(row) (((row) & 6) << 1 | ((row) & 1) << 4)

FX_INLINE int fx_awq_field(const fx_tensor *t, const void *words, int64_t row, int64_t line) {
    const int64_t word = line * fx_stream_words(t->parameter[FX_HEIGHT], 4) + (row >> 3);
    return (int)(fx_word_at(words, word) >> FX_AWQ_SHIFT(row) & 15);
}

FX_INLINE int fx_awq_zero(const fx_tensor *t, int64_t row, int64_t group) {
    return fx_awq_field(t, t->side[FX_ZEROS], row, group);
}

FX_INLINE fx_float fx_awq_value(const fx_tensor *t, int64_t row, int64_t col) {
    const int64_t group = col / t->run;
    const int level = fx_awq_field(t, t->data, row, col) - fx_awq_zero(t, row, group);
    return (float)level * fx_scale_at(t, group * t->parameter[FX_HEIGHT] + row);
}

/* ---- packed_int (compressed-tensors): data [N, K bits / 32], a stream along each row; zeros
 * [N bits / 32, G], a stream down each column, or absent; scale [N, G]. ---- */

FX_INLINE int fx_packed_int_zero(const fx_tensor *t, int64_t row, int64_t group) {
    const int bits = (int)t->parameter[FX_BITS];
    if (!t->side[FX_ZEROS]) return 1 << (bits - 1);
    return fx_field(t->side[FX_ZEROS], group, t->parameter[FX_PACKED_INT_GROUPS], bits, row);
}

FX_INLINE fx_float fx_packed_int_value(const fx_tensor *t, int64_t row, int64_t col) {
    const int bits = (int)t->parameter[FX_BITS];
    const int64_t group = fx_column_group(t, col);
    const int code = fx_field(t->data, row * fx_stream_words(t->cols, bits), 1, bits, col);
    return (float)(code - fx_packed_int_zero(t, row, group)) *
           fx_scale_at(t, row * t->parameter[FX_PACKED_INT_GROUPS] + group);
}

/* ---- bnb4: the flattened matrix, high nibble first, with a scale to each `run` values whatever
 * rows they are in. Nested scales are themselves codes, of one byte. ---- */

FX_INLINE fx_float fx_bnb4_scale(const fx_tensor *t, int64_t block) {
    if (!t->side[FX_BNB4_NESTED_LEVELS]) return fx_float_at(t->scale.data, block);
    const int64_t nest = block / t->parameter[FX_BNB4_NESTED_RUN];
    const fx_float product = fx_float_at(t->side[FX_BNB4_NESTED_LEVELS], t->scale.data[block]) *
                             fx_float_at(t->side[FX_BNB4_NESTED_SCALES], nest);
    return product + fx_float_at(t->side[FX_BNB4_NESTED_OFFSET], 0); /* not fused */
}

FX_INLINE fx_float fx_bnb4_value(const fx_tensor *t, int64_t row, int64_t col) {
    const int64_t i = row * t->cols + col;
    const int code = t->data[i >> 1] >> (i & 1 ? 0 : 4) & 15;
    return fx_float_at(t->side[FX_BNB4_LEVELS], code) * fx_bnb4_scale(t, i / t->run);
}

/* ---- bnb8: data [N, K] of int8; scale [N], the magnitude that 127 stands for. ---- */

#define FX_BNB8_STEP (1.0f / 127.0f)

FX_INLINE fx_float fx_bnb8_value(const fx_tensor *t, int64_t row, int64_t col) {
    return (float)(int8_t)t->data[row * t->cols + col] * fx_scale_at(t, row) * FX_BNB8_STEP;
}

/* ---- mxfp4_transposed (gpt-oss): a stack of matrices, through which `row` counts on. Each is
 * stored as the MXFP4 of its transpose: data [K, N / 2], low nibble first; scale [K, N / 32]. ----
 */

/* Where column 0 of a row is among the stored values. Each further column is N on. */
FX_INLINE int64_t fx_mxfp4_transposed_start(const fx_tensor *t, int64_t row) {
    const int64_t within = row % t->parameter[FX_HEIGHT];
    return (row - within) * t->cols + within;
}

FX_INLINE fx_float fx_mxfp4_transposed_value(const fx_tensor *t, int64_t row, int64_t col) {
    const int64_t i = fx_mxfp4_transposed_start(t, row) + col * t->parameter[FX_HEIGHT];
    const fx_float level = fx_e2m1_values[t->data[i >> 1] >> 4 * (i & 1) & 15];
    return level * fx_first_lane(e8m0fnu_value(splat_u32(t->scale.data[i >> 5])));
}

#endif
