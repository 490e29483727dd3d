/* The experts of gpt-oss: a stack of matrices of N rows and K columns, through which `row` counts
 * on. Each is stored as the MXFP4 of its transpose: data [K, N / 2], low nibble first, and scale
 * [K, N / 32]. */
#ifndef FLOATX_MXFP4_TRANSPOSED_H
#define FLOATX_MXFP4_TRANSPOSED_H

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

#endif
