/* Decodes a fused row, a vector at a time. */
#ifndef FLOATX_KERNEL_ROWWISE_H
#define FLOATX_KERNEL_ROWWISE_H

#include "simd/rowwise_lanes.h"

typedef struct {
    vf32 scale, bias;
} fx_row_scaling;

FX_INLINE fx_row_scaling load_row_scaling(const uint8_t *p, fx_format format) {
    fx_row_scaling s;
    if (rowwise_number_bytes(format) == 4) {
        float scale, bias;
        memcpy(&scale, p, 4), memcpy(&bias, p + 4, 4);
        s.scale = splat(scale), s.bias = splat(bias);
    } else {
        splat_f16_pair(p, &s.scale, &s.bias);
    }
    return s;
}

/* Values i onwards, in load_codes' order. Where one vector holds the value of every code, a single
 * permutation stands in for masking, converting and scaling: x86's ignore an index's upper bits. */
FX_INLINE vf32 load_row_values(const uint8_t *p, uint64_t i, fx_row_scaling s, int bits) {
    const vu32 codes = load_codes(p, i, bits);
    const uint32_t top = rowwise_top_code(bits);
    if (FX_LANES >= 8 && top < FX_LANES)
        return permute(rowwise_value(lane_numbers() & top, s.scale, s.bias), codes);
    return rowwise_value(bits == 8 ? codes : codes & top, s.scale, s.bias);
}

#endif
