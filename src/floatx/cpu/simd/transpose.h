/* Turns FX_LANES vectors about their diagonal, or adds up each of them. */
#ifndef FLOATX_SIMD_TRANSPOSE_H
#define FLOATX_SIMD_TRANSPOSE_H

#include "simd.h"

/* The lanes of a and b by turns, in two vectors. */
FX_INLINE void zip(vf32 a, vf32 b, vf32 *out) {
#if FX_LANES == 16
    const vu32 source = lane_numbers() / 2 + lane_numbers() % 2 * 16;
    out[0] = _mm512_permutex2var_ps(a, raw(source), b);
    out[1] = _mm512_permutex2var_ps(a, raw(source + 8), b);
#elif FX_LANES == 8
    const vf32 low = _mm256_unpacklo_ps(a, b), high = _mm256_unpackhi_ps(a, b);
    out[0] = _mm256_permute2f128_ps(low, high, 0x20);
    out[1] = _mm256_permute2f128_ps(low, high, 0x31);
#elif FX_LANES == 4
    out[0] = vzip1q_f32(a, b), out[1] = vzip2q_f32(a, b);
#else
    out[0] = a, out[1] = b;
#endif
}

/* Write an item's place as the bits of its vector's number and then those of its lane. A round of
 * zipping rotates these bits by one, so log2(FX_LANES) rounds swap the two numbers. */
FX_INLINE void transpose(vf32 square[FX_LANES]) {
    FX_UNROLL
    for (int round = 1; round < FX_LANES; round *= 2) {
        vf32 zipped[FX_LANES];
        FX_UNROLL
        for (int i = 0; i < FX_LANES / 2; i++)
            zip(square[i], square[i + FX_LANES / 2], zipped + 2 * i);
        FX_UNROLL
        for (int i = 0; i < FX_LANES; i++) square[i] = zipped[i];
    }
}

/* Lane l is the sum of the lanes of vector l. Each is summed in the same order. */
FX_INLINE vf32 sum_each(const vf32 square[FX_LANES]) {
#if FX_LANES == 8 /* where a zip takes four shuffles */
    vf32 pairs[4], fours[2];
    FX_UNROLL
    for (int i = 0; i < 4; i++) {
        const vf32 a = square[2 * i], b = square[2 * i + 1];
        pairs[i] = _mm256_blend_ps(a, b, 0xCC) + _mm256_shuffle_ps(a, b, 0x4E);
    }
    FX_UNROLL
    for (int i = 0; i < 2; i++) {
        const vf32 a = pairs[2 * i], b = pairs[2 * i + 1];
        fours[i] = _mm256_shuffle_ps(a, b, 0x88) + _mm256_shuffle_ps(a, b, 0xDD);
    }
    return _mm256_blend_ps(fours[0], fours[1], 0xF0) +
           _mm256_permute2f128_ps(fours[0], fours[1], 0x21);
#else
    vf32 sums[FX_LANES];
    FX_UNROLL
    for (int i = 0; i < FX_LANES; i++) sums[i] = square[i];
    FX_UNROLL
    for (int n = FX_LANES / 2; n; n /= 2) {
        FX_UNROLL
        for (int i = 0; i < n; i++) {
            vf32 zipped[2];
            zip(sums[i], sums[i + n], zipped);
            sums[i] = zipped[0] + zipped[1];
        }
    }
    return sums[0];
#endif
}

#endif
