/* What an fx_adjustments does to a decoded row, in float32:
 *
 *     swap_pairs     columns 2j and 2j + 1 change places, for codes stored high nibble first
 *     rotation       each run of R columns is multiplied by H / sqrt(R)
 *     row_scale      multiplies the row
 *     column_scale   multiplies each column, or with column_divide divides it
 *
 * R is a power of 4, and H the Kronecker power of the 4 x 4 matrix of ones that has -1 on its
 * anti-diagonal (ComfyUI's ConvRot). Checkpoints rotate integers, so the sums are exact in any
 * order. */
#ifndef FLOATX_ADJUSTMENTS_H
#define FLOATX_ADJUSTMENTS_H

#include "parts.h"

/* H[i][j], given i ^ j: each of its digits in base 4 that is 3 changes the sign. */
FX_INLINE float fx_rotation_entry(uint32_t difference) {
    uint32_t threes = difference & difference >> 1 & 0x55555555;
    for (int shift = 16; shift > 1; shift /= 2) threes ^= threes >> shift;
    return threes & 1 ? -1.0f : 1.0f;
}

/* 1 / sqrt(R) */
FX_INLINE vf32 fx_rotation_factor(int rotation) {
    uint32_t bits = 127u << 23;
    for (; rotation > 1; rotation /= 4) bits -= 1u << 23;
    return as_f32(splat_u32(bits));
}

#endif
