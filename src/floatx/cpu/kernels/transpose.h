/* Transposes a square of FX_LANES vectors. */
#ifndef FLOATX_TRANSPOSE_H
#define FLOATX_TRANSPOSE_H

#include "simd/simd.h"

#if FX_LANES > 1
/* The lanes of a and b in turn: the first half of that to out[0], and the rest to out[1]. */
FX_INLINE void interleave(vf32 a, vf32 b, vf32 out[2]) {
#if FX_LANES == 16
    const vu32 low = lane_numbers() / 2 + lane_numbers() % 2 * 16;
    out[0] = _mm512_permutex2var_ps(a, raw(low), b);
    out[1] = _mm512_permutex2var_ps(a, raw(low + 8), b);
#elif FX_LANES == 8
    const vf32 low = _mm256_unpacklo_ps(a, b), high = _mm256_unpackhi_ps(a, b);
    out[0] = _mm256_permute2f128_ps(low, high, 0x20);
    out[1] = _mm256_permute2f128_ps(low, high, 0x31);
#else
    out[0] = vzip1q_f32(a, b), out[1] = vzip2q_f32(a, b);
#endif
}

/* Take a value's vector and lane as one binary number. Interleaving the two halves of the square
 * rotates that number by a bit, and log2(FX_LANES) rotations exchange its two parts. */
FX_INLINE void transpose(vf32 square[FX_LANES]) {
    FX_UNROLL
    for (int round = 0; round < __builtin_ctz(FX_LANES); round++) {
        vf32 next[FX_LANES];
        FX_UNROLL
        for (int i = 0; i < FX_LANES / 2; i++)
            interleave(square[i], square[i + FX_LANES / 2], next + 2 * i);
        FX_UNROLL
        for (int i = 0; i < FX_LANES; i++) square[i] = next[i];
    }
}
#else
FX_INLINE void transpose(vf32 square[1]) { (void)square; }
#endif

#endif
