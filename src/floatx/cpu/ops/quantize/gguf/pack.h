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

/* ---- Grids, whose codes are an index above a sign ---- */

static void put_signs_and_scale(const fx_fields *f, int h, vu32 *block, int offset) {
    vu32 word = (vu32)f->s[h] / 2 << 28;
    for (int group = 0; group < 4; group++)
        for (int i = 0; i < 7; i++)
            word |= (f->codes[32 * h + 8 * group + i] & 1) << (7 * group + i);
    put_bits(block, 8 * offset, word & 0xFFFF);
    put_bits(block, 8 * offset + 16, word >> 16);
}

static void pack_iq2_xxs(const fx_fields *f, vu32 *block) {
    put_f16(block, 0, f->d);
    for (int k = 0; k < 32; k++) put_bits(block, 8 * (2 + k / 4 * 8 + k % 4), f->codes[8 * k] >> 1);
    for (int h = 0; h < 8; h++) put_signs_and_scale(f, h, block, 6 + 8 * h);
}

static void pack_iq3_xxs(const fx_fields *f, vu32 *block) {
    put_f16(block, 0, f->d);
    for (int k = 0; k < 64; k++) put_bits(block, 8 * (2 + k), f->codes[4 * k] >> 1);
    for (int h = 0; h < 8; h++) put_signs_and_scale(f, h, block, 66 + 4 * h);
}

#endif
