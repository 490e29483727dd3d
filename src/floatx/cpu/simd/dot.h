/* dot_quads(levels, is_signed, codes, excess): in each lane, the exact sum of four products of
 * bytes. Codes lie in -127..127. Levels are any int8 if `is_signed`, or else 0..127.
 *
 * x86 multiplies an unsigned byte by a signed one. With VNNI, signed levels are raised by 128, and
 * the sum starts from `excess`, which is -128 times the sum of the codes. Without it, two products
 * meet in 16 bits, which raised levels would saturate, so the level's sign moves to the code. */
#ifndef FLOATX_SIMD_DOT_H
#define FLOATX_SIMD_DOT_H

#include "simd.h"

/* The name of a kernel that is compiled once more for CPUs with a dot-product instruction. */
#ifdef FX_DOT_PRODUCT
#define FX_DOT_KERNEL(name) FX_PASTE(FX_KERNEL(name), dot)
#else
#define FX_DOT_KERNEL(name) FX_KERNEL(name)
#endif

#if FX_LANES >= 8 && !defined(FX_DOT_PRODUCT)

/* In 16 bits each, the sums of two products. */
FX_INLINE vi32 dot_pairs(vu32 levels, bool is_signed, vu32 codes) {
#if FX_LANES == 16
    __m512i a = raw(levels), b = raw(codes);
    if (is_signed) {
        b = _mm512_mask_sub_epi8(b, _mm512_movepi8_mask(a), (__m512i){0}, b);
        a = _mm512_abs_epi8(a);
    }
    return (vi32)_mm512_maddubs_epi16(a, b);
#else
    __m256i a = raw(levels), b = raw(codes);
    if (is_signed) b = _mm256_sign_epi8(b, a), a = _mm256_abs_epi8(a);
    return (vi32)_mm256_maddubs_epi16(a, b);
#endif
}

FX_INLINE vi32 sum_pairs(vi32 pairs) {
#if FX_LANES == 16
    return (vi32)_mm512_madd_epi16((__m512i)pairs, _mm512_set1_epi16(1));
#else
    return (vi32)_mm256_madd_epi16((__m256i)pairs, _mm256_set1_epi16(1));
#endif
}

FX_INLINE vi32 dot_quads(vu32 levels, bool is_signed, vu32 codes, vu32 excess) {
    return (void)excess, sum_pairs(dot_pairs(levels, is_signed, codes));
}

#else

/* Adds four products to each lane. The levels are unsigned on x86, and signed elsewhere. */
FX_INLINE vi32 add_quads(vi32 sum, vu32 levels, vu32 codes) {
#if FX_LANES == 16
    return (vi32)_mm512_dpbusd_epi32((__m512i)sum, raw(levels), raw(codes));
#elif FX_LANES == 8
    return (vi32)_mm256_dpbusd_avx_epi32((__m256i)sum, raw(levels), raw(codes));
#elif FX_LANES == 4 && defined(FX_DOT_PRODUCT)
    return vdotq_s32(sum, (int8x16_t)levels, (int8x16_t)codes);
#elif FX_LANES == 4
    const int8x16_t a = (int8x16_t)levels, b = (int8x16_t)codes;
    return vpadalq_s16(sum,
                       vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)));
#else
    for (int s = 0; s < 32; s += 8) sum += (int8_t)(levels >> s) * (int8_t)(codes >> s);
    return sum;
#endif
}

FX_INLINE vi32 dot_quads(vu32 levels, bool is_signed, vu32 codes, vu32 excess) {
    if (FX_LANES >= 8 && is_signed) return add_quads((vi32)excess, levels ^ 0x80808080, codes);
    return add_quads((vi32)splat_u32(0), levels, codes);
}

#endif

#endif
