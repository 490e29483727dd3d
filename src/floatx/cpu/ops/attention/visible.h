/* Which of a tile's tokens a row of queries sees. */
#ifndef FLOATX_ATTENTION_VISIBLE_H
#define FLOATX_ATTENTION_VISIBLE_H

#include "formats/elements.h"
#include "job.h"
#include "tiles/reader.h"

#define HIDDEN (-__builtin_inff())

typedef enum { SEES_NONE, SEES_SOME, SEES_ALL } sight;

FX_INLINE vmask is_hidden(vf32 bias) { return equal_u32(as_u32(bias), as_u32(splat(HIDDEN))); }

/* A hidden score may be anything, even NaN. */
FX_INLINE vf32 biased(vf32 score, vf32 bias) { return choose(is_hidden(bias), bias, score + bias); }

FX_INLINE void read_mask(const fx_tensor *mask, int64_t row, int64_t position, int n, float *bias) {
    const uint8_t *data = fx_locate_row(mask, row).data;
    if (mask->cols == 1) {
        fx_widen(mask->format, data, 1, bias);
        for (int t = 1; t < n; t++) bias[t] = bias[0];
    } else {
        fx_widen(mask->format, data + position * fx_value_bits(mask->format) / 8, n, bias);
    }
    if (mask->format == FX_uint8)
        FOR_VECTORS(t, n)
            store_f32(bias + t,
                      choose(less(splat(0), load_f32(bias + t)), splat(0), splat(HIDDEN)));
}

/* For the n tokens from `position` on. With SEES_SOME, `bias` holds what to add to their scores, in
 * whole vectors: HIDDEN for a token that is, and past the last. */
FX_INLINE sight find_visible(const fx_attention *call, int64_t row, int64_t position, int n,
                             float *bias) {
    const int64_t n_later = call->causal ? call->n_queries - 1 - row % call->n_queries : 0;
    const int64_t last_seen = call->n_tokens - n_later - position;
    const int64_t begin = FX_MAX(last_seen - call->window, 0), end = FX_MIN(last_seen, n);
    if (begin >= end) return SEES_NONE;
    if (!call->mask && end - begin == FX_TOKEN_TILE) return SEES_ALL;

    if (call->mask) read_mask(call->mask, row, position, n, bias);
    bool sees_any = false;
    FOR_VECTORS(t, n) {
        const vi32 token = (vi32)(lane_numbers() + (uint32_t)t);
        vf32 b = call->mask ? load_f32(bias + t) : splat(0);
        b = choose(less_i32(token, (vi32)splat_u32((uint32_t)end)), b, splat(HIDDEN));
        b = choose(less_i32(token, (vi32)splat_u32((uint32_t)begin)), splat(HIDDEN), b);
        store_f32(bias + t, b);
        sees_any |= mask_bits(is_hidden(b)) != (1u << FX_LANES) - 1;
    }
    return sees_any ? SEES_SOME : SEES_NONE;
}

#endif
