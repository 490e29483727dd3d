/* Experts whose FP4 codes are paired and scaled down the columns. A tensor is a stack of matrices
 * of N rows and K columns, through which `row` counts on. The first of a pair is the low nibble.
 *
 *                                    data          scale
 *     mxfp4_transposed   gpt-oss     [K, N / 2]    [K, N / 32], E8M0
 *     nvfp4_transposed   ModelOpt    [N / 2, K]    [N / 16, K], E4M3, times a global scale
 */
#ifndef FLOATX_TRANSPOSED_FP4_H
#define FLOATX_TRANSPOSED_FP4_H

#include "elements.h"
#include "parts.h"

/* Where column 0 of a row is among the stored values. Each further column is N on. */
FX_INLINE int64_t fx_mxfp4_transposed_start(const fx_tensor *t, int64_t row) {
    const int64_t within = row % t->height;
    return (row - within) * t->cols + within;
}

FX_INLINE fx_float fx_mxfp4_transposed_value(const fx_tensor *t, int64_t row, int64_t col) {
    const int64_t i = fx_mxfp4_transposed_start(t, row) + col * t->height;
    const fx_float level = fx_e2m1_values[t->data[i >> 1] >> 4 * (i & 1) & 15];
    return level * fx_first_lane(e8m0fnu_value(splat_u32(t->scale.data[i >> 5])));
}

enum { FX_NVFP4_GLOBAL_SCALE }; /* in `side` */

FX_INLINE vf32 nvfp4_value(vu32 code, vu32 scale, vf32 global_scale) {
    return e2m1_value(code & 15) * (e4m3fn_value(scale) * global_scale);
}

FX_INLINE fx_float fx_nvfp4_transposed_value(const fx_tensor *t, int64_t row, int64_t col) {
    const vu32 code = splat_u32(t->data[(row >> 1) * t->cols + col] >> 4 * (row & 1));
    const vu32 scale = splat_u32(t->scale.data[(row >> 4) * t->cols + col]);
    return fx_first_lane(
        nvfp4_value(code, scale, splat(fx_float_at(t->side[FX_NVFP4_GLOBAL_SCALE], 0))));
}

#endif
