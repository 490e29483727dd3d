/* dot_groups(levels, is_signed, codes, excess): lane l is the exact dot product of bytes 16l to
 * 16l + 15 of four vectors of levels with those at `codes`. Codes lie in -127..127. Levels are any
 * int8 if `is_signed`, or else 0..127.
 *
 * x86 multiplies an unsigned byte by a signed one. With VNNI, signed levels are raised by 128, and
 * `excess`, which is -128 times the sum of each 16 codes, is added. Without it, two products meet
 * in 16 bits, which raised levels would saturate, so the level's sign moves to the code. */
#ifndef FLOATX_SIMD_DOT_H
#define FLOATX_SIMD_DOT_H

#include "simd.h"

#if FX_LANES == 16 && defined(FX_DOT_PRODUCT)
#define FX_RAISES_LEVELS 1
#else
#define FX_RAISES_LEVELS 0
#endif

/* In each lane, the sum of four products. */
FX_INLINE vi32 dot_quads(vu32 levels, bool is_signed, vu32 codes) {
    (void)is_signed;
#if FX_RAISES_LEVELS
    if (is_signed) levels ^= 0x80808080;
    return (vi32)_mm512_dpbusd_epi32((__m512i){0}, raw(levels), raw(codes));
#elif FX_LANES == 16
    __m512i a = raw(levels), b = raw(codes);
    if (is_signed) {
        b = _mm512_mask_sub_epi8(b, _mm512_movepi8_mask(a), (__m512i){0}, b);
        a = _mm512_abs_epi8(a);
    }
    return (vi32)_mm512_madd_epi16(_mm512_maddubs_epi16(a, b), _mm512_set1_epi16(1));
#elif FX_LANES == 8
    __m256i a = raw(levels), b = raw(codes);
    if (is_signed) b = _mm256_sign_epi8(b, a), a = _mm256_abs_epi8(a);
    return (vi32)_mm256_madd_epi16(_mm256_maddubs_epi16(a, b), _mm256_set1_epi16(1));
#elif FX_LANES == 4 && defined(FX_DOT_PRODUCT)
    return vdotq_s32(vdupq_n_s32(0), (int8x16_t)levels, (int8x16_t)codes);
#elif FX_LANES == 4
    const int8x16_t a = (int8x16_t)levels, b = (int8x16_t)codes;
    return vpaddlq_s16(vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)));
#else
    vi32 sum = 0;
    for (int s = 0; s < 32; s += 8) sum += (int8_t)(levels >> s) * (int8_t)(codes >> s);
    return sum;
#endif
}

/* The sums of each four neighbouring lanes of four vectors, in order. */
FX_INLINE vi32 sum_fours(const vi32 v[4]) {
#if FX_LANES == 16
    vi32 pairs[2]; /* a window of each has two sums from one vector, and two from the next */
    FX_UNROLL
    for (int i = 0; i < 2; i++) {
        const vf32 a = (vf32)v[2 * i], b = (vf32)v[2 * i + 1];
        pairs[i] = (vi32)_mm512_shuffle_ps(a, b, 0x88) + (vi32)_mm512_shuffle_ps(a, b, 0xDD);
    }
    const vu32 l = lane_numbers(), first = l / 8 * 16 + l % 4 * 4 + l / 4 % 2 * 2;
    const __m512i a = (__m512i)pairs[0], b = (__m512i)pairs[1];
    return (vi32)_mm512_permutex2var_epi32(a, raw(first), b) +
           (vi32)_mm512_permutex2var_epi32(a, raw(first + 1), b);
#elif FX_LANES == 8
    const __m256i sums = _mm256_hadd_epi32(_mm256_hadd_epi32((__m256i)v[0], (__m256i)v[1]),
                                           _mm256_hadd_epi32((__m256i)v[2], (__m256i)v[3]));
    return (vi32)permute((vf32)sums, lane_numbers() / 2 + lane_numbers() % 2 * 4);
#elif FX_LANES == 4
    return vpaddq_s32(vpaddq_s32(v[0], v[1]), vpaddq_s32(v[2], v[3]));
#else
    return v[0] + v[1] + v[2] + v[3];
#endif
}

FX_INLINE vi32 dot_groups(const vu32 levels[4], bool is_signed, const int8_t *codes,
                          const int32_t *excess) {
    vi32 quads[4];
    FX_UNROLL
    for (int j = 0; j < 4; j++)
        quads[j] = dot_quads(levels[j], is_signed, load_u32(codes + 4 * FX_LANES * j));
    return FX_RAISES_LEVELS && is_signed ? sum_fours(quads) + (vi32)load_u32(excess)
                                         : sum_fours(quads);
}

#endif
