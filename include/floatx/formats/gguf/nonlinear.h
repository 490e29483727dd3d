/* Formats whose codes index a small table of levels: IQ4_NL, IQ4_XS and ik_llama.cpp's IQn_K.
 *
 * The tables are lopsided on purpose. A negative scale mirrors them, and in the IQn_K types a flag
 * for each sub-block lifts them, which gives an encoder four shapes to choose from. */
#ifndef FLOATX_GGUF_NONLINEAR_H
#define FLOATX_GGUF_NONLINEAR_H

#include "k_quants.h"
#include "levels.h"

FX_INLINE fx_unpacked iq2_levels(vf32 scale, vu32 quad, vu32 flag) {
    return lifted(signed_levels(scale, lookup_bytes(fx_iq2_levels, quad)),
                  number(flag * FX_IQ2_LIFT));
}
FX_INLINE fx_unpacked iq3_levels(vf32 scale, vu32 quad, vu32 flag) {
    return lifted(signed_levels(scale, lookup_bytes(fx_iq3_levels, quad)),
                  number(flag * FX_IQ3_LIFT));
}
FX_INLINE fx_unpacked iq4_levels(vf32 scale, vu32 quad, vu32 flag) {
    return lifted(signed_levels(scale, lookup_bytes(fx_iq4_levels, quad)),
                  number(flag * FX_IQ4_LIFT));
}
FX_INLINE fx_unpacked iq5_levels(vf32 scale, vu32 quad, vu32 flag) {
    return lifted(signed_levels(scale, lookup_bytes_32(fx_iq5_levels, quad)),
                  number(flag * FX_IQ5_LIFT));
}

/* d@0 Q[16]@2 */
FX_INLINE fx_unpacked unpack_iq4_nl(fx_at at) {
    return signed_levels(f16_at(at, 0), lookup_bytes(fx_iq4_levels, codes(at, 2, 4, 16)));
}

/* d@0 U[2]@2 S[4]@4 Q[128]@8 */
FX_INLINE fx_unpacked unpack_iq4_xs(fx_at at) {
    const vu32 h = position(at) / 32, s = field(at, 4, 4, 1, h) | field(at, 2, 2, 1, h) << 4;
    return signed_levels(f16_at(at, 0) * number(s - 32),
                         lookup_bytes(fx_iq4_levels, codes(at, 8, 4, 16)));
}

/* ---- d@0 flags[2]@2, and a scale for each 16 values ---- */

/* S[8]@4 Q[64]@12 */
FX_INLINE fx_unpacked unpack_iq2_k(fx_at at) {
    const vu32 g = position(at) / 16;
    const vf32 scale = f16_at(at, 0) * number(field(at, 4, 4, 1, g) - 8);
    return iq2_levels(scale, codes(at, 12, 2, 32), bit(at, 2, g));
}

/* signs[2]@4 S[8]@6 Q[64]@14 H[32]@78. Scales are odd, and their signs stand apart. */
FX_INLINE fx_unpacked unpack_iq3_k(fx_at at) {
    const vu32 g = position(at) / 16;
    const vf32 s = as_f32(as_u32(number(2 * field(at, 6, 4, 1, g) + 1)) | bit(at, 4, g) << 31);
    return iq3_levels(f16_at(at, 0) * s, codes(at, 14, 2, 32) | codes(at, 78, 1, 32) << 2,
                      bit(at, 2, g));
}

/* U[4]@4 S[8]@8 */
FX_INLINE vf32 six_bit_scale(fx_at at) {
    const vu32 g = position(at) / 16;
    return f16_at(at, 0) * number((field(at, 8, 4, 1, g) | field(at, 4, 2, 1, g) << 4) - 32);
}

/* scales[12]@4 Q[128]@16 */
FX_INLINE fx_unpacked unpack_iq4_k(fx_at at) {
    return iq4_levels(six_bit_scale(at), codes(at, 16, 4, 16), bit(at, 2, position(at) / 16));
}

/* scales[12]@4 Q[128]@16 H[32]@144 */
FX_INLINE fx_unpacked unpack_iq5_k(fx_at at) {
    const vu32 quad = codes(at, 16, 4, 32) | codes(at, 144, 1, 32) << 4;
    return iq5_levels(six_bit_scale(at), quad, bit(at, 2, position(at) / 16));
}

/* int8 S[16]@4 Q[128]@20 H[64]@148. The levels are a cubic in the code, as in ik_llama.cpp's row
 * decoder; its matrix kernels round that to integers. */
FX_INLINE fx_unpacked unpack_iq6_k(fx_at at) {
    const vu32 g = position(at) / 16, quad = codes(at, 20, 4, 32) | codes(at, 148, 2, 32) << 4;
    const fx_unpacked u = unsigned_levels(f16_at(at, 0) * int8_at(at, 4 + g), quad);
    return lifted(on_curve(u, FX_IQ6_CUBIC), number(bit(at, 2, g)));
}

/* ---- d in the row's prefix, and a scale for each 32 values ---- */

/* float16 prefix; flags@0 U@1 S[4]@2 Q[64]@6 */
FX_INLINE fx_unpacked unpack_iq2_ks(fx_at at) {
    const vu32 h = position(at) / 32, s = field(at, 2, 4, 1, h) | bit(at, 1, h) << 4;
    return iq2_levels(splat_f16(at.row) * number(s - 16), codes(at, 6, 2, 32), bit(at, 0, h));
}

/* float16 prefix; U@0 flags@1 S[4]@2 Q[64]@6 H[32]@70 */
FX_INLINE fx_unpacked unpack_iq3_ks(fx_at at) {
    const vu32 h = position(at) / 32, s = field(at, 2, 4, 4, h) | bit(at, 0, h) << 4;
    const vu32 quad = codes(at, 6, 2, 32) | codes(at, 70, 1, 32) << 2;
    return iq3_levels(splat_f16(at.row) * number(s - 16), quad, bit(at, 1, h));
}

/* A scale byte has the flag as its lowest bit. */
FX_INLINE vf32 odd_row_scale(fx_at at, vu32 s) {
    return splat_f32(at.row) * number((s & 254) - 127);
}

/* float32 prefix; S[8]@0 Q[128]@8 */
FX_INLINE fx_unpacked unpack_iq4_ks(fx_at at) {
    const vu32 s = byte_at(at, position(at) / 32);
    return iq4_levels(odd_row_scale(at, s), codes(at, 8, 4, 16), s & 1);
}

/* float32 prefix; S[8]@0 Q[128]@8 H[32]@136 */
FX_INLINE fx_unpacked unpack_iq5_ks(fx_at at) {
    const vu32 s = byte_at(at, position(at) / 32);
    return iq5_levels(odd_row_scale(at, s), codes(at, 8, 4, 32) | codes(at, 136, 1, 32) << 4,
                      s & 1);
}

/* float32 prefix; 64 halfwords. IQ4_KS with each scale byte hidden in the lowest bits of eight
 * halfwords. With that bit cleared, t ^ t >> 1 is a halfword of codes. */
FX_INLINE fx_unpacked unpack_iq4_kss(fx_at at) {
    const vu32 i = position(at), sub_block = i / 32 * 16;
    vu32 s = splat_u32(0);
    FX_UNROLL
    for (uint32_t k = 0; k < 4; k++) s |= (word_at(at, sub_block + 4 * k) & 0x00010001) << 2 * k;
    s |= s >> 15;
    const vu32 t = word_at(at, sub_block + i % 16) & 0xFFFEFFFE;
    return iq4_levels(odd_row_scale(at, s), (t ^ t >> 1) >> i / 16 % 2 * 4 & 0x0F0F0F0F, s & 1);
}

/* Two codes of the 3-bit table, that of the even value first. */
FX_TABLE int8_t fx_iq2_kl_pairs[32] = {
    0x02, 0x05, 0x10, 0x13, 0x15, 0x17, 0x21, 0x22, 0x24, 0x25, 0x26, 0x30, 0x34, 0x35, 0x37, 0x42,
    0x43, 0x44, 0x45, 0x46, 0x51, 0x52, 0x53, 0x54, 0x55, 0x60, 0x62, 0x64, 0x66, 0x67, 0x72, 0x75};

/* float16 prefix; U[2]@0 S[4]@2 Q[64]@6 H[16]@70. A 5-bit code stands for two neighbours. */
FX_INLINE fx_unpacked unpack_iq2_kl(fx_at at) {
    const vu32 h = position(at) / 32, s = field(at, 2, 4, 4, h) | field(at, 0, 2, 1, h) << 4;
    const vu32 k = position(at) / 2;
    const vu32 low = stripe(at, 6, 4, 16, k, FX_TWO_BYTES_TWICE) & 0x0F0F0F0F;
    const vu32 high = stripe(at, 70, 1, 16, k, FX_TWO_BYTES_TWICE) & 0x01010101;
    const vu32 pairs = lookup_bytes_32(fx_iq2_kl_pairs, low | high << 4);
    const vu32 quad = (pairs >> 4 & 0x000F000F) | (pairs & 0x0F000F00);
    return signed_levels(splat_f16(at.row) * number(s - 32), lookup_bytes(fx_iq3_levels, quad));
}

#endif
