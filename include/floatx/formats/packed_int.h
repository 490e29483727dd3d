/* Packed integers: codes of up to 8 bits, in groups of columns that share their numbers.
 *
 *     value = (code - zero point) * scale + bias
 *
 * The bias is optional, and added in one fused step. Libraries differ only in where they keep
 * these, which the tensor's fx_packing tells. For N rows, K columns and G groups:
 *
 *                          codes                         zero points                      scales
 *     compressed-tensors   [N, K bits / 32]              [N bits / 32, G] down            [N, G]
 *     GPTQ                 [K bits / 32, N]              [G, N bits / 32] down, one low   [G, N]
 *     AWQ                  [K, N / 8] down, interleaved  [G, N / 8] down, interleaved     [G, N]
 *
 * MLX is as compressed-tensors, with biases. Quark is as either that or AWQ, and may be signed. */
#ifndef FLOATX_PACKED_INT_H
#define FLOATX_PACKED_INT_H

#include "parts.h"

FX_INLINE int64_t fx_stream_words(int64_t n_fields, int bits) {
    return (n_fields * bits + 31) >> 5;
}

/* Where field i lies in a stream that is FX_INTERLEAVED. It is a macro, to serve lanes too. */
#define FX_INTERLEAVE(i) (((i) >> 3 << 3) | ((i) & 6) >> 1 | ((i) & 1) << 2)

/* Where fields fill their words, GPTQ's version 1 took the ones from a whole word at once, so that
 * a field of 0 has borrowed from its neighbour. Adding this undoes that. */
FX_INLINE uint32_t fx_borrowed(int style, int bits) {
    if (!(style & FX_ONE_LOW)) return 0;
    return bits == 2 ? 0x55555555 : bits == 4 ? 0x11111111 : bits == 8 ? 0x01010101 : 0;
}

/* An exclusive or with this makes an FX_SIGNED field an ordinary one. */
FX_INLINE uint32_t fx_sign_bit(int style, int bits) {
    return style & FX_SIGNED ? 1u << (bits - 1) : 0;
}

FX_INLINE int fx_field(fx_streams s, int bits, int64_t row, int64_t col) {
    const int64_t line = s.style & FX_DOWN ? col : row, along = s.style & FX_DOWN ? row : col;
    const int64_t bit = (s.style & FX_INTERLEAVED ? FX_INTERLEAVE(along) : along) * bits;
    const int64_t word = line * s.line_step + (bit >> 5) * s.word_step;
    const int shift = (int)(bit & 31);
    const uint32_t borrowed = fx_borrowed(s.style, bits);
    uint32_t field = (fx_word_at(s.words, word) + borrowed) >> shift;
    if (shift + bits > 32) field |= fx_word_at(s.words, word + s.word_step) << (32 - shift);
    if (s.style & FX_ONE_LOW && !borrowed) field++;
    return (int)((field & ((1u << bits) - 1)) ^ fx_sign_bit(s.style, bits));
}

/* With activation order, columns share a group without being neighbours. */
FX_INLINE int64_t fx_column_group(const fx_tensor *t, int64_t col) {
    return t->packing.groups ? fx_word_at(t->packing.groups, col) : col / t->run;
}

FX_INLINE int fx_packed_code(const fx_packing *p, int64_t row, int64_t col) {
    return fx_field(p->codes, p->bits, row, p->places ? fx_word_at(p->places, col) : col);
}

FX_INLINE int fx_packed_zero(const fx_packing *p, int64_t row, int64_t group) {
    return p->zeros.words ? fx_field(p->zeros, p->bits, row, group) : p->zero;
}

/* Among the scales, and the biases. */
FX_INLINE int64_t fx_group_index(const fx_packing *p, int64_t row, int64_t group) {
    return row * p->row_step + group * p->group_step;
}

/* `bias` counts only if the tensor has one. */
FX_INLINE vf32 packed_value(vf32 code, vf32 zero, vf32 scale, vf32 bias, bool has_bias) {
    return has_bias ? fmadd(code - zero, scale, bias) : (code - zero) * scale;
}

FX_INLINE fx_float fx_packed_int_value(const fx_tensor *t, int64_t row, int64_t col) {
    const fx_packing *p = &t->packing;
    const int64_t group = fx_column_group(t, col), i = fx_group_index(p, row, group);
    const vf32 code = splat((float)fx_packed_code(p, row, col));
    const vf32 zero = splat((float)fx_packed_zero(p, row, group));
    const vf32 bias = t->bias.data ? splat(fx_number_at(t->bias, i)) : splat(0.0f);
    return fx_first_lane(
        packed_value(code, zero, splat(fx_number_at(t->scale, i)), bias, t->bias.data));
}

#endif
