/* Formats whose codes index a grid of vectors: IQ1_S to IQ3_S. */
#ifndef FLOATX_GGUF_CODEBOOK_H
#define FLOATX_GGUF_CODEBOOK_H

#include "grids.h"

/* The lane's half of an entry of eight. */
FX_INLINE vu32 grid_of_eight(fx_at at, const uint32_t *grid, vu32 index) {
    return gather_pairs(grid, index, position(at) / 4 % 2);
}

/* The lane's part of the entry of `width` words that a byte of the block names. */
FX_INLINE vu32 grid_at(fx_at at, const uint32_t *grid, int width, vu32 offset) {
    return gather_by_byte(grid, width, at.span, offset, position(at) / 4 % 2);
}

FX_TABLE int8_t fx_parity_in_top_bit[16] = {0,    -128, -128, 0,    -128, 0,    0,    -128,
                                            -128, 0,    0,    -128, 0,    -128, -128, 0};

/* Seven stored signs serve eight values: an even number of them is negative. */
FX_INLINE vu32 with_seven_signs(fx_at at, vu32 magnitudes, vu32 stored) {
#if FX_LANES == 8
    return (void)at, with_even_signs(magnitudes, repeat_byte(stored));
#else
    const vu32 seven = stored & 127;
    const vu32 eight = seven | lookup_bytes(fx_parity_in_top_bit, (seven ^ seven >> 4) & 15);
    return by_bit(at, repeat_byte(eight), negate_bytes(magnitudes), magnitudes);
#endif
}

FX_INLINE vf32 odd_scale(vf32 d, vu32 s, float unit) { return d * splat(unit) * number(2 * s + 1); }

/* d@0, then for each 32 values: four indices, and a word of 4 x 7 signs under a 4-bit scale */
FX_INLINE fx_unpacked unpack_iq2_xxs(fx_at at) {
    const vu32 start = 2 + position(at) / 32 * 8, group = position(at) / 8 % 4;
    const vu32 word = word_at(at, start + 4);
    const vu32 magnitudes = grid_at(at, fx_iq2_xxs_grid, 2, start + group);
    return signed_levels(odd_scale(f16_at(at, 0), word >> 28, 0.125f),
                         with_seven_signs(at, magnitudes, word >> 7 * group));
}

/* d@0 Q[64]@2 S[8]@66. A halfword of Q is a 9-bit index under 7 signs. */
FX_INLINE fx_unpacked unpack_iq2_xs(fx_at at) {
    const vu32 i = position(at), q = halfword_at(at, 2 + i / 8 * 2);
    return signed_levels(odd_scale(f16_at(at, 0), field(at, 66, 4, 1, i / 16), 0.125f),
                         with_seven_signs(at, grid_of_eight(at, fx_iq2_xs_grid, q & 511), q >> 9));
}

/* d@0 Q[32]@2 signs[32]@34 H[8]@66 S[8]@74 */
FX_INLINE fx_unpacked unpack_iq2_s(fx_at at) {
    const vu32 i = position(at), index = byte_at(at, 2 + i / 8) | field(at, 66, 2, 1, i / 8) << 8;
    const vu32 magnitudes = grid_of_eight(at, fx_iq2_s_grid, index);
    return signed_levels(odd_scale(f16_at(at, 0), field(at, 74, 4, 1, i / 16), 0.125f),
                         by_bit_at(at, 34, negate_bytes(magnitudes), magnitudes));
}

/* d@0 Q[64]@2, then for each 32 values a word of 4 x 7 signs under a 4-bit scale */
FX_INLINE fx_unpacked unpack_iq3_xxs(fx_at at) {
    const vu32 i = position(at), word = word_at(at, 66 + i / 32 * 4);
    const vu32 magnitudes = grid_at(at, fx_iq3_xxs_grid, 1, 2 + i / 4);
    return signed_levels(odd_scale(f16_at(at, 0), word >> 28, 0.25f),
                         with_seven_signs(at, magnitudes, word >> 7 * (i / 8 % 4)));
}

/* d@0 Q[64]@2 H[8]@66 signs[32]@74 S[4]@106 */
FX_INLINE fx_unpacked unpack_iq3_s(fx_at at) {
    const vu32 i = position(at), both = grid_at(at, fx_iq3_s_grid, 1, 2 + i / 4);
    const vu32 magnitudes = both >> 4 * bit(at, 66, i / 4) & 0x0F0F0F0F;
    return signed_levels(odd_scale(f16_at(at, 0), field(at, 106, 4, 1, i / 32), 1),
                         by_bit_at(at, 74, negate_bytes(magnitudes), magnitudes));
}

/* Values are -1, 0 or 1, moved up or down by an eighth. The levels count eighths from -9/8. */
FX_INLINE fx_unpacked iq1_levels(fx_at at, vf32 d, vu32 s, vu32 index, vu32 down) {
    const vu32 levels = grid_of_eight(at, fx_iq1_grid, index) + ((down - 1) & 0x02020202);
    return centred(odd_scale(d, s, 0.125f), levels, 9);
}

/* d@0 Q[32]@2 H[16]@34. A halfword of H is 4 x 3 index bits, a 3-bit scale and the direction. */
FX_INLINE fx_unpacked unpack_iq1_s(fx_at at) {
    const vu32 i = position(at), h = halfword_at(at, 34 + i / 32 * 2);
    const vu32 index = byte_at(at, 2 + i / 8) | (h >> 3 * (i / 8 % 4) & 7) << 8;
    return iq1_levels(at, f16_at(at, 0), h >> 12 & 7, index, h >> 15);
}

/* Q[32]@0 H[16]@32 S[8]@48. A nibble of H is 3 index bits and the direction. A halfword of S is
 * four 3-bit scales and a nibble of d. */
FX_INLINE fx_unpacked unpack_iq1_m(fx_at at) {
    const vu32 i = position(at), h = field(at, 32, 4, 1, i / 8);
    const vu32 low = word_at(at, splat_u32(48)), high = word_at(at, splat_u32(52));
    const vu32 d =
        (low >> 12 & 0xF) | (low >> 24 & 0xF0) | (high >> 4 & 0xF00) | (high >> 16 & 0xF000);
    const vu32 s = halfword_at(at, 48 + i / 64 * 2) >> 3 * (i / 16 % 4) & 7;
    return iq1_levels(at, from_f16(d), s, byte_at(at, i / 8) | (h & 7) << 8, h >> 3);
}

#endif
