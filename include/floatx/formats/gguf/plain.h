/* Blocks with one scale and evenly spaced levels, and the two FP4 blocks. */
#ifndef FLOATX_GGUF_PLAIN_H
#define FLOATX_GGUF_PLAIN_H

#include "../elements.h"

/* d@0 Q[16]@2: +d or -d */
FX_INLINE fx_unpacked unpack_q1_0(fx_at at) {
    return centred(f16_at(at, 0), by_bit_at(at, 2, four_times(2), four_times(0)), 1);
}

/* d@0 Q[16]@2, four codes to a byte in order */
FX_INLINE fx_unpacked unpack_q2_0(fx_at at) {
    const vu32 byte = byte_at(at, 2 + position(at) / 4), halves = byte | byte << 12;
    return centred(f16_at(at, 0), (halves | halves << 6) & 0x03030303, 1);
}

/* d@0 Q[16]@2 */
FX_INLINE fx_unpacked unpack_q4_0(fx_at at) {
    return centred(f16_at(at, 0), codes(at, 2, 4, 16), 8);
}

/* d@0 min@2 Q[16]@4 */
FX_INLINE fx_unpacked unpack_q4_1(fx_at at) {
    return with_offset(unsigned_levels(f16_at(at, 0), codes(at, 4, 4, 16)), f16_at(at, 2));
}

/* H[4]@offset Q[16] */
FX_INLINE vu32 five_bit_codes(fx_at at, uint32_t offset) {
    const vu32 low = codes(at, offset + 4, 4, 16);
    return by_bit_at(at, offset, low | 0x10101010, low);
}

/* d@0 H[4]@2 Q[16]@6 */
FX_INLINE fx_unpacked unpack_q5_0(fx_at at) {
    return centred(f16_at(at, 0), five_bit_codes(at, 2), 16);
}

/* d@0 min@2 H[4]@4 Q[16]@8 */
FX_INLINE fx_unpacked unpack_q5_1(fx_at at) {
    return with_offset(unsigned_levels(f16_at(at, 0), five_bit_codes(at, 4)), f16_at(at, 2));
}

/* d@0 H[8]@2 Q[16]@10. A byte of H holds the top bits of values i, i + 16, i + 8 and i + 24. */
FX_INLINE fx_unpacked unpack_q6_0(fx_at at) {
    const vu32 i = position(at), high = word_at(at, 2 + i % 8) >> (i / 8 % 2 * 4 + i / 16 * 2);
    return centred(f16_at(at, 0), codes(at, 10, 4, 16) | (high & 0x03030303) << 4, 32);
}

/* d@0 int8 Q[32]@2 */
FX_INLINE fx_unpacked unpack_q8_0(fx_at at) {
    return signed_levels(f16_at(at, 0), word_at(at, 2 + position(at)));
}

/* d@0 sum@2 int8 Q[32]@4. The sum serves dot products only. */
FX_INLINE fx_unpacked unpack_q8_1(fx_at at) {
    return signed_levels(f16_at(at, 0), word_at(at, 4 + position(at)));
}

/* Q[48]@0 H[4]@48 d@52. A byte is a fraction of 256 whose base-3 digits are five codes (four in
 * H); multiplying by 3^k brings digit k to the front. Stripes are 32, then 16, then 4 bytes. */
FX_INLINE fx_unpacked unpack_tq1_0(fx_at at) {
    const vu32 i = position(at), second = i / 160, third = i / 240;
    const vu32 bytes = word_at(at, pick(third, splat_u32(48), pick(second, 32 + i % 16, i % 32)));
    const vu32 digit = pick(third, i / 4 % 4, pick(second, i / 16 - 10, i / 32));
    const vu32 power =
        pick(digit / 4, splat_u32(81), splat_u32(0x1B090301) >> digit % 4 * 8 & 0xFF);
    const vu32 even = (bytes & 0x00FF00FF) * power & 0x00FF00FF;
    const vu32 odd = (bytes >> 8 & 0x00FF00FF) * power & 0x00FF00FF;
    return centred(f16_at(at, 52), (even * 3 >> 8 & 0x00030003) | (odd * 3 & 0x03000300), 1);
}

/* Q[64]@0 d@64 */
FX_INLINE fx_unpacked unpack_tq2_0(fx_at at) {
    return centred(f16_at(at, 64), codes(at, 0, 2, 32), 1);
}

/* In these two, unlike FP4 proper, code 8 is +0. */

/* e@0 Q[16]@1. The scale is 2^(e - 127) for every e; in MXFP4 proper, 255 is NaN. */
FX_INLINE fx_unpacked unpack_gguf_mxfp4(fx_at at) {
    const vi32 e = (vi32)byte_at(at, splat_u32(0));
    const vi32 subnormal = (minimum_i32(e, (vi32)splat_u32(1)) + 1) << 21;
    const vf32 half_scale = as_f32((vu32)maximum_i32((vi32)((vu32)(e - 1) << 23), subnormal));
    return e2m1_levels(half_scale, codes(at, 1, 4, 16));
}

/* S[4]@0 Q[32]@4. A scale is e4m3 with the sign ignored; 0x7F is 0 and 0xFF is 480. */
FX_INLINE fx_unpacked unpack_gguf_nvfp4(fx_at at) {
    const vu32 s = byte_at(at, position(at) / 16);
    const vf32 half_scale =
        choose(equal_u32(s, splat_u32(0x7F)), splat(0), minifloat(s & 0x7F, 3, 8));
    return e2m1_levels(half_scale, codes(at, 4, 4, 8));
}

#endif
