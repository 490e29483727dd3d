/* What the encoders of elements share. They write through the target's pointers. */
#ifndef FLOATX_CUDA_STORES_CUH
#define FLOATX_CUDA_STORES_CUH

#include "floatx/api/tensor.h"
#include "lanes/quad.cuh"

#include "floatx/encode/recipes.h"

/* Adding zero makes the two zeros one, so that the order of comparing cannot matter. */
FX_INLINE vf32 measured(vf32 x, int of) {
    return of == FX_OF_MAGNITUDES ? absolute(x) : of == FX_OF_VALUES ? x + 0.0f : 0.0f - x;
}

/* The scale is exact in `dtype`. */
FX_INLINE void store_scale(const uint8_t *scales, int64_t i, vf32 scale, int dtype) {
    if (dtype == FX_float32)
        ((vu32 *)scales)[i] = as_u32(scale);
    else if (dtype == FX_bfloat16)
        ((uint16_t *)scales)[i] = (uint16_t)(as_u32(scale) >> 16);
    else
        ((uint8_t *)scales)[i] = (uint8_t)element_code(scale, (fx_format)dtype, true);
}

/* Rounds up to n values, which begin at that column of the row. */
FX_INLINE void store_codes(const uint8_t *row, uint64_t col, fx_quad y, uint32_t n,
                           fx_format format, bool saturate, int alignment) {
    const int bits = fx_value_bits(format);
    vu32 word = 0;
    FOR_QUAD(j) word |= element_code(y[j], format, saturate) << bits * j;
    store_bytes((uint8_t *)row + col / 4 * (bits / 2), {{word}}, FX_MIN(n, 4) * bits / 8, bits / 2,
                alignment);
}

#endif
