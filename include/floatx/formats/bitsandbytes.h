/* The two layouts of bitsandbytes, for a matrix of N rows and K columns. */
#ifndef FLOATX_BITSANDBYTES_H
#define FLOATX_BITSANDBYTES_H

#include "parts.h"

/* ---- bnb4: the flattened matrix, high nibble first, with a scale to each `run` values whatever
 * rows they are in. Nested scales are themselves codes, of one byte. ---- */

/* Slots of an fx_tensor: in `side`, and in `parameter`. */
enum { FX_BNB4_LEVELS, FX_BNB4_NESTED_LEVELS, FX_BNB4_NESTED_SCALES, FX_BNB4_NESTED_OFFSET };
enum { FX_BNB4_NESTED_RUN };

FX_INLINE fx_float fx_bnb4_scale(const fx_tensor *t, int64_t block) {
    if (!t->side[FX_BNB4_NESTED_LEVELS]) return fx_float_at(t->scale.data, block);
    const int64_t nest = block / t->parameter[FX_BNB4_NESTED_RUN];
    const fx_float product = fx_float_at(t->side[FX_BNB4_NESTED_LEVELS], t->scale.data[block]) *
                             fx_float_at(t->side[FX_BNB4_NESTED_SCALES], nest);
    return product + fx_float_at(t->side[FX_BNB4_NESTED_OFFSET], 0); /* not fused */
}

FX_INLINE fx_float fx_bnb4_value(const fx_tensor *t, int64_t row, int64_t col) {
    const int64_t i = row * t->cols + col;
    const int code = t->data[i >> 1] >> (i & 1 ? 0 : 4) & 15;
    return fx_float_at(t->side[FX_BNB4_LEVELS], code) * fx_bnb4_scale(t, i / t->run);
}

/* ---- bnb8: data [N, K] of int8; scale [N], the magnitude that 127 stands for. ---- */

#define FX_BNB8_STEP (1.0f / 127.0f)

FX_INLINE fx_float fx_bnb8_value(const fx_tensor *t, int64_t row, int64_t col) {
    return (float)(int8_t)t->data[row * t->cols + col] * fx_number_at(t->scale, row) * FX_BNB8_STEP;
}

#endif
