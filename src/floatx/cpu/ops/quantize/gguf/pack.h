/* Lays a block's fields out in bytes: pack_<name> undoes unpack_<name>, above which the layout is
 * written (floatx/gguf.h). A block is held as 32-bit words, which start as zeros. */
#ifndef FLOATX_GGUF_PACK_H
#define FLOATX_GGUF_PACK_H

#include "encoder.h"

/* `bits` must fit in the word that holds bit `position`. */
FX_INLINE void put_bits(vu32 *block, int position, vu32 bits) {
    block[position / 32] |= bits << position % 32;
}

FX_INLINE void put_f16(vu32 *block, int offset, vf32 x) { put_bits(block, 8 * offset, to_f16(x)); }

/* Numbers to store as fields: bits from `shift` upwards of each of `count` integers plus `bias`. */
typedef struct {
    const vu32 *integers;
    int count, shift, bias;
} fx_bits;

/* Fields of w bits in stripes of n bytes (floatx/gguf/fields.h). Both are powers of two. */
static void put_stripes(vu32 *block, int offset, int w, int n, fx_bits from) {
    const uint32_t mask = (1u << w) - 1;
    const vu32 *integer = from.integers;
    for (int first = offset; integer < from.integers + from.count; first += n)
        for (int bit = 0; bit < 8; bit += w)
            for (int byte = first; byte < first + n; byte++)
                put_bits(block, 8 * byte + bit,
                         (*integer++ + (uint32_t)from.bias) >> from.shift & mask);
}

FX_INLINE fx_bits codes_of(const fx_fields *f, int count, int shift) {
    return (fx_bits){f->codes, count, shift, 0};
}
FX_INLINE fx_bits scales_of(const fx_fields *f, int count, int shift, int bias) {
    return (fx_bits){(const vu32 *)f->s, count, shift, bias};
}

/* ---- Blocks of 32 ---- */

static void pack_q4_0(const fx_fields *f, vu32 *block) {
    put_f16(block, 0, f->d);
    put_stripes(block, 2, 4, 16, codes_of(f, 32, 0));
}

#define pack_iq4_nl pack_q4_0

static void pack_q4_1(const fx_fields *f, vu32 *block) {
    put_f16(block, 0, f->d);
    put_f16(block, 2, -f->dmin);
    put_stripes(block, 4, 4, 16, codes_of(f, 32, 0));
}

static void pack_q5_0(const fx_fields *f, vu32 *block) {
    put_f16(block, 0, f->d);
    put_stripes(block, 2, 1, 1, codes_of(f, 32, 4));
    put_stripes(block, 6, 4, 16, codes_of(f, 32, 0));
}

static void pack_q5_1(const fx_fields *f, vu32 *block) {
    put_f16(block, 0, f->d);
    put_f16(block, 2, -f->dmin);
    put_stripes(block, 4, 1, 1, codes_of(f, 32, 4));
    put_stripes(block, 8, 4, 16, codes_of(f, 32, 0));
}

static void pack_q8_0(const fx_fields *f, vu32 *block) {
    put_f16(block, 0, f->d);
    put_stripes(block, 2, 8, 32, (fx_bits){f->codes, 32, 0, -127});
}

/* ---- K-quants ---- */

static void pack_q2_k(const fx_fields *f, vu32 *block) {
    for (int g = 0; g < 16; g++) put_bits(block, 8 * g, (vu32)(f->s[g] | f->m[g] << 4));
    put_stripes(block, 16, 2, 32, codes_of(f, 256, 0));
    put_f16(block, 80, f->d);
    put_f16(block, 82, f->dmin);
}

static void pack_q3_k(const fx_fields *f, vu32 *block) {
    put_stripes(block, 0, 1, 32, codes_of(f, 256, 2));
    put_stripes(block, 32, 2, 32, codes_of(f, 256, 0));
    put_stripes(block, 96, 4, 8, scales_of(f, 16, 0, 32));
    put_stripes(block, 104, 2, 4, scales_of(f, 16, 4, 32));
    put_f16(block, 108, f->d);
}

static void put_six_bit_scales(const fx_fields *f, vu32 *block) {
    put_f16(block, 0, f->d);
    put_f16(block, 2, f->dmin);
    for (int h = 0; h < 4; h++) {
        const vi32 s = f->s[h + 4], m = f->m[h + 4];
        put_bits(block, 8 * (4 + h), (vu32)(f->s[h] | s >> 4 << 6));
        put_bits(block, 8 * (8 + h), (vu32)(f->m[h] | m >> 4 << 6));
        put_bits(block, 8 * (12 + h), (vu32)((s & 15) | (m & 15) << 4));
    }
}

static void pack_q4_k(const fx_fields *f, vu32 *block) {
    put_six_bit_scales(f, block);
    put_stripes(block, 16, 4, 32, codes_of(f, 256, 0));
}

static void pack_q5_k(const fx_fields *f, vu32 *block) {
    put_six_bit_scales(f, block);
    put_stripes(block, 16, 1, 32, codes_of(f, 256, 4));
    put_stripes(block, 48, 4, 32, codes_of(f, 256, 0));
}

static void pack_q6_k(const fx_fields *f, vu32 *block) {
    put_stripes(block, 0, 4, 64, codes_of(f, 256, 0));
    put_stripes(block, 128, 2, 32, codes_of(f, 256, 4));
    put_stripes(block, 192, 8, 16, scales_of(f, 16, 0, 0));
    put_f16(block, 208, f->d);
}

/* ---- Tables of levels ---- */

static void pack_iq4_xs(const fx_fields *f, vu32 *block) {
    put_f16(block, 0, f->d);
    put_stripes(block, 2, 2, 1, scales_of(f, 8, 4, 32));
    put_stripes(block, 4, 4, 1, scales_of(f, 8, 0, 32));
    put_stripes(block, 8, 4, 16, codes_of(f, 256, 0));
}

static void put_d_and_flags(const fx_fields *f, vu32 *block) {
    put_f16(block, 0, f->d);
    put_stripes(block, 2, 1, 1, (fx_bits){f->lifted, 16, 0, 0});
}

static void pack_iq2_k(const fx_fields *f, vu32 *block) {
    put_d_and_flags(f, block);
    put_stripes(block, 4, 4, 1, scales_of(f, 16, 0, 8));
    put_stripes(block, 12, 2, 32, codes_of(f, 256, 0));
}

static void pack_iq3_k(const fx_fields *f, vu32 *block) {
    put_d_and_flags(f, block);
    put_stripes(block, 4, 1, 1, scales_of(f, 16, 31, 0));
    for (int g = 0; g < 16; g++)
        put_bits(block, 8 * 6 + 4 * g, (vu32)maximum_i32(f->s[g], -f->s[g]) / 2);
    put_stripes(block, 14, 2, 32, codes_of(f, 256, 0));
    put_stripes(block, 78, 1, 32, codes_of(f, 256, 2));
}

static void put_d_flags_and_scales(const fx_fields *f, vu32 *block) {
    put_d_and_flags(f, block);
    put_stripes(block, 4, 2, 1, scales_of(f, 16, 4, 32));
    put_stripes(block, 8, 4, 1, scales_of(f, 16, 0, 32));
}

static void pack_iq4_k(const fx_fields *f, vu32 *block) {
    put_d_flags_and_scales(f, block);
    put_stripes(block, 16, 4, 16, codes_of(f, 256, 0));
}

static void pack_iq5_k(const fx_fields *f, vu32 *block) {
    put_d_flags_and_scales(f, block);
    put_stripes(block, 16, 4, 32, codes_of(f, 256, 0));
    put_stripes(block, 144, 1, 32, codes_of(f, 256, 4));
}

static void pack_iq6_k(const fx_fields *f, vu32 *block) {
    put_d_and_flags(f, block);
    put_stripes(block, 4, 8, 16, scales_of(f, 16, 0, 0));
    put_stripes(block, 20, 4, 32, codes_of(f, 256, 0));
    put_stripes(block, 148, 2, 32, codes_of(f, 256, 4));
}

/* ---- Grids, whose codes are an index above a sign. Their scales are odd: s / 2 is stored. ---- */

/* Stores w bits, from `shift` upwards, of the index of each entry of n values. */
FX_INLINE void put_indices(const fx_fields *f, int n, vu32 *block, int offset, int w, int shift) {
    for (int k = 0; k < 256 / n; k++)
        put_bits(block, 8 * offset + w * k, f->codes[n * k] >> (1 + shift) & ((1u << w) - 1));
}

FX_INLINE vu32 seven_signs(const fx_fields *f, int group) {
    vu32 signs = splat_u32(0);
    for (int i = 0; i < 7; i++) signs |= (f->codes[8 * group + i] & 1) << i;
    return signs;
}

static void put_signs_and_scale(const fx_fields *f, int h, vu32 *block, int offset) {
    vu32 word = (vu32)f->s[h] / 2 << 28;
    for (int k = 0; k < 4; k++) word |= seven_signs(f, 4 * h + k) << 7 * k;
    put_bits(block, 8 * offset, word & 0xFFFF);
    put_bits(block, 8 * offset + 16, word >> 16);
}

static void pack_iq2_xxs(const fx_fields *f, vu32 *block) {
    put_f16(block, 0, f->d);
    for (int k = 0; k < 32; k++) put_bits(block, 8 * (2 + k / 4 * 8 + k % 4), f->codes[8 * k] >> 1);
    for (int h = 0; h < 8; h++) put_signs_and_scale(f, h, block, 6 + 8 * h);
}

static void pack_iq2_xs(const fx_fields *f, vu32 *block) {
    put_f16(block, 0, f->d);
    for (int k = 0; k < 32; k++)
        put_bits(block, 8 * (2 + 2 * k), f->codes[8 * k] >> 1 | seven_signs(f, k) << 9);
    put_stripes(block, 66, 4, 1, scales_of(f, 16, 1, 0));
}

static void pack_iq2_s(const fx_fields *f, vu32 *block) {
    put_f16(block, 0, f->d);
    put_indices(f, 8, block, 2, 8, 0);
    put_stripes(block, 34, 1, 1, codes_of(f, 256, 0));
    put_indices(f, 8, block, 66, 2, 8);
    put_stripes(block, 74, 4, 1, scales_of(f, 16, 1, 0));
}

static void pack_iq3_xxs(const fx_fields *f, vu32 *block) {
    put_f16(block, 0, f->d);
    put_indices(f, 4, block, 2, 8, 0);
    for (int h = 0; h < 8; h++) put_signs_and_scale(f, h, block, 66 + 4 * h);
}

static void pack_iq3_s(const fx_fields *f, vu32 *block) {
    put_f16(block, 0, f->d);
    put_indices(f, 4, block, 2, 8, 0);
    put_indices(f, 4, block, 66, 1, 8);
    put_stripes(block, 74, 1, 1, codes_of(f, 256, 0));
    put_stripes(block, 106, 4, 1, scales_of(f, 8, 1, 0));
}

static void pack_iq1_s(const fx_fields *f, vu32 *block) {
    put_f16(block, 0, f->d);
    put_indices(f, 8, block, 2, 8, 0);
    for (int h = 0; h < 8; h++) {
        vu32 halfword = (vu32)f->s[h] / 2 << 12 | (f->lifted[h] ^ 1) << 15;
        for (int k = 0; k < 4; k++) halfword |= f->codes[32 * h + 8 * k] >> 9 << 3 * k;
        put_bits(block, 8 * (34 + 2 * h), halfword);
    }
}

/* In place of a sign, a code has the direction of its eight values. */
static void pack_iq1_m(const fx_fields *f, vu32 *block) {
    put_indices(f, 8, block, 0, 8, 0);
    for (int k = 0; k < 32; k++)
        put_bits(block, 8 * 32 + 4 * k, f->codes[8 * k] >> 9 | (f->codes[8 * k] & 1) << 3);
    for (int h = 0; h < 4; h++) {
        vu32 halfword = (to_f16(f->d) >> 4 * h & 15) << 12;
        for (int k = 0; k < 4; k++) halfword |= (vu32)f->s[4 * h + k] / 2 << 3 * k;
        put_bits(block, 8 * (48 + 2 * h), halfword);
    }
}

#endif
