/* ik_llama.cpp's _KT formats, whose vectors are computed from an index rather than looked up.
 * All have a float32 prefix. The values are those of its row decoder; its matrix kernels multiply
 * IQ2_KT by a further 1.05 and IQ3_KT by 1.01. */
#ifndef FLOATX_GGUF_GENERATED_H
#define FLOATX_GGUF_GENERATED_H

#include "levels.h"

#define FX_KT_MULTIPLIER 0xCBAC1FEDu

/* Level j of a group is the sum of the low 6 bits of each byte of (index + 4096) * K^(j + 1),
 * less 126. */
FX_INLINE vu32 generated_levels(fx_at at, uint32_t group_values, vu32 index) {
    const uint32_t k = FX_KT_MULTIPLIER;
    vu32 power = pick(position(at) % group_values / 4, splat_u32(k * k * k * k), splat_u32(1));
    vu32 x[4];
    FX_UNROLL
    for (int j = 0; j < 4; j++) {
        power *= k;
        x[j] = (index + 4096) * power & 0x3F3F3F3F;
    }
    return add_bytes(sums_of_bytes(x[0], x[1], x[2], x[3]), four_times(256 - 126));
}

FX_INLINE vf32 table_scale(fx_at at, vu32 code) {
    const vu32 level = lookup_bytes(fx_iq4_levels, code) & 255;
    return splat_f32(at.row) * number((level ^ 128) - 128);
}

/* S[8]@0 Q[32]@8 H[16]@40. A byte of S is a scale code under the top index bits of four groups. */
FX_INLINE fx_unpacked unpack_iq1_kt(fx_at at) {
    const vu32 u = position(at) / 8, s = byte_at(at, u / 4);
    const vu32 index =
        byte_at(at, 8 + u) | field(at, 40, 4, 16, u) << 8 | (s >> (4 + u % 4) & 1) << 12;
    return signed_levels(table_scale(at, s & 15), generated_levels(at, 8, index));
}

/* S[4]@0 Q[64]@4 */
FX_INLINE fx_unpacked unpack_iq2_kt(fx_at at) {
    const vu32 u = position(at) / 8;
    return signed_levels(table_scale(at, field(at, 0, 4, 4, u / 4)),
                         generated_levels(at, 8, halfword_at(at, 4 + 2 * u)));
}

/* S[4]@0 Q[64]@4 signs[32]@68. The sign is stored, so a zero level can be negative. */
FX_INLINE fx_unpacked unpack_iq3_kt(fx_at at) {
    const vu32 u = position(at) / 8, top = four_times(128);
    const vu32 generated = generated_levels(at, 8, halfword_at(at, 4 + 2 * u));
    const vu32 magnitudes = choose_bytes(generated, top, negate_bytes(generated), generated);
    const vu32 levels = choose_bytes(codes(at, 68, 1, 32), four_times(1),
                                     negate_bytes(magnitudes) | top, magnitudes);
    const vf32 scale = splat_f32(at.row) * number(field(at, 0, 4, 4, u / 4));
    return on_curve(signed_levels(scale, levels), FX_INTEGER_OR_MINUS_ZERO);
}

/* W[32]@0 Q[64]@32 H[32]@96. A word of W is the top index bit of eight groups, a 7-bit scale, and
 * three more index bits for each group. */
FX_INLINE fx_unpacked unpack_iq4_kt(fx_at at) {
    const vu32 u = position(at) / 4, w = word_at(at, u / 8 * 4);
    const vu32 index = byte_at(at, 32 + u) | field(at, 96, 4, 32, u) << 8 |
                       (w >> (8 + 3 * (u % 8)) & 7) << 12 | (w & 1) << 15;
    return signed_levels(splat_f32(at.row) * number((w >> 1 & 127) - 64),
                         generated_levels(at, 4, index));
}

#endif
