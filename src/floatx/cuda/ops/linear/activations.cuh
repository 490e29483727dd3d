/* x as `linear` reads it. Each row is padded with zeros to a multiple of 32 values. */
#ifndef FLOATX_CUDA_ACTIVATIONS_CUH
#define FLOATX_CUDA_ACTIVATIONS_CUH

#include "tiles/reader.cuh"

#define FX_INT8_BLOCK 32 /* values to a scale */

FX_INLINE uint64_t fx_padded(uint64_t cols) {
    return FX_CEIL_DIV(cols, FX_INT8_BLOCK) * FX_INT8_BLOCK;
}

/* What goes with 16 int8 codes. */
struct __align__(8) fx_int8_summary {
    float scale, sum_of_codes;
};

#endif
