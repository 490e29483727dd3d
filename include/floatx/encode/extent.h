/* How far the values of a GGUF block reach, and whether its format does, in lanes (which must be
 * included first). Each lane has a block of its own. */
#ifndef FLOATX_EXTENT_H
#define FLOATX_EXTENT_H

#include "rounding.h"

/* The first value of the largest magnitude, and the least and the greatest. */
typedef struct {
    vf32 extreme, low, high;
} fx_extent;

/* With `choose`, as ISAs differ on the minimum of two zeros. */
FX_INLINE fx_extent fx_extent_of(const vf32 *x, int n) {
    fx_extent e = {x[0], x[0], x[0]};
    for (int i = 1; i < n; i++) {
        e.extreme = choose(less(absolute(e.extreme), absolute(x[i])), x[i], e.extreme);
        e.low = choose(less(x[i], e.low), x[i], e.low);
        e.high = choose(less(e.high, x[i]), x[i], e.high);
    }
    return e;
}

/* 1 / x, or 0 where that would overflow. */
FX_INLINE vf32 inverse_or_zero(vf32 x) {
    return choose(less(splat(0x1p-128f), absolute(x)), splat(1) / x, splat(0));
}

/* A format's lowest and highest levels, and its largest scale for a sub-block. */
typedef struct {
    float lowest, highest, most_s;
    bool has_min;
} fx_reach;

/* A quick test: every format holds the values that float16 does. */
FX_INLINE vmask fx_may_be_unencodable(const vf32 *x, int n) {
    vi32 largest = (vi32)splat_u32(0);
    for (int i = 0; i < n; i++) largest = maximum_i32(largest, (vi32)as_u32(absolute(x[i])));
    return less_i32((vi32)as_u32(splat(65504)), largest);
}

/* A value that the format cannot hold, or else zero. That is the first which is not finite, or one
 * that would need d or dmin to overflow. */
FX_INLINE vf32 fx_unencodable(fx_reach reach, const vf32 *x, int n) {
    const vf32 limit = splat(65520 * reach.most_s); /* 65520 rounds to a float16 infinity */
    const fx_extent extent = fx_extent_of(x, n);
    vf32 culprit = splat(0), d = extent.extreme / reach.lowest;
    if (reach.has_min) {
        const vf32 low = reach.most_s > 1 ? minimum(extent.low, splat(0)) : extent.low;
        d = (extent.high - low) / reach.highest;
        culprit = choose(less(absolute(low), limit), culprit, low);
    }
    culprit = choose(less(absolute(d), limit), culprit, extent.extreme);
    for (int i = n - 1; i >= 0; i--) culprit = choose(is_not_finite(x[i]), x[i], culprit);
    return culprit;
}

#endif
