/* K-quants: 256 values, evenly spaced levels, and a small integer scale for each 16 or 32. */
#ifndef FLOATX_GGUF_K_QUANTS_H
#define FLOATX_GGUF_K_QUANTS_H

/* S[16]@0 Q[64]@16 d@80 dmin@82. A byte of S is a scale and, above it, a minimum. */
FX_INLINE fx_unpacked unpack_q2_k(fx_at at) {
    const vu32 s = byte_at(at, position(at) / 16);
    return with_offset(unsigned_levels(f16_at(at, 80) * number(s & 15), codes(at, 16, 2, 32)),
                       -(f16_at(at, 82) * number(s >> 4)));
}

/* H[32]@0 Q[64]@32 S[8]@96 U[4]@104 d@108 */
FX_INLINE fx_unpacked unpack_q3_k(fx_at at) {
    const vu32 g = position(at) / 16, s = field(at, 96, 4, 8, g) | field(at, 104, 2, 4, g) << 4;
    return centred(f16_at(at, 108) * number(s - 32),
                   codes(at, 32, 2, 32) | codes(at, 0, 1, 32) << 2, 4);
}

/* d@0 dmin@2 S[4]@4 M[4]@8 X[4]@12: eight 6-bit scales and minimums. The first four are the low
 * bits of S and M. The last four are a nibble of X each, under the top two bits of S and M. */
FX_INLINE fx_unpacked with_six_bit_scales(fx_at at, vu32 levels) {
    const vu32 h = position(at) / 32;
    const vu32 s = byte_at(at, 4 + h % 4), m = byte_at(at, 8 + h % 4), x = byte_at(at, 12 + h % 4);
    const vu32 scale = pick(h / 4, (x & 15) | (s >> 2 & 0x30), s & 63);
    const vu32 least = pick(h / 4, x >> 4 | (m >> 2 & 0x30), m & 63);
    return with_offset(unsigned_levels(f16_at(at, 0) * number(scale), levels),
                       -(f16_at(at, 2) * number(least)));
}

/* scales[16]@0 Q[128]@16 */
FX_INLINE fx_unpacked unpack_q4_k(fx_at at) {
    return with_six_bit_scales(at, codes(at, 16, 4, 32));
}

/* scales[16]@0 H[32]@16 Q[128]@48 */
FX_INLINE fx_unpacked unpack_q5_k(fx_at at) {
    return with_six_bit_scales(at, codes(at, 48, 4, 32) | codes(at, 16, 1, 32) << 4);
}

FX_INLINE vf32 int8_at(fx_at at, vu32 offset) { return number((byte_at(at, offset) ^ 128) - 128); }

/* Q[128]@0 H[64]@128 int8 S[16]@192 d@208 */
FX_INLINE fx_unpacked unpack_q6_k(fx_at at) {
    const vf32 scale = f16_at(at, 208) * int8_at(at, 192 + position(at) / 16);
    return centred(scale, codes(at, 0, 4, 64) | codes(at, 128, 2, 32) << 4, 32);
}

/* float32 d@0 int8 Q[256]@4 sums[32]@260. The sums serve dot products only. */
FX_INLINE fx_unpacked unpack_q8_k(fx_at at) {
    return signed_levels(splat_f32(at.span), word_at(at, 4 + position(at)));
}

#endif
