/* ggml's rules for Q4_0 to Q8_0 without importance, which take the scale straight from the block's
 * extremes, in lanes (which must be included first). Each lane has a block of its own. Each
 * operation rounds as in the `gguf` package, whose bytes these give. */
#ifndef FLOATX_DIRECT_H
#define FLOATX_DIRECT_H

#include "extent.h"

enum { FX_DIRECT_BLOCK = 32 };

FX_INLINE bool fx_direct_has_min(int format) { return format == FX_q4_1 || format == FX_q5_1; }

/* Of a code, or 0 for a format that has no such rule. */
FX_INLINE int fx_direct_bits(int format) {
    if (format == FX_q4_0 || format == FX_q4_1) return 4;
    return format == FX_q5_0 || format == FX_q5_1 ? 5 : format == FX_q8_0 ? 8 : 0;
}

FX_INLINE fx_reach fx_direct_reach(int format) {
    const float n = (float)(1 << fx_direct_bits(format));
    const bool has_min = fx_direct_has_min(format);
    const float lowest = has_min ? 0 : format == FX_q8_0 ? 1 - n / 2 : -n / 2;
    const fx_reach reach = {lowest, has_min ? n - 1 : n / 2 - 1, 1, has_min};
    return reach;
}

/* x is not negative. */
FX_INLINE vi32 whole_part(vf32 x) {
    const vi32 nearest = round_to_i32(x);
    return (vi32)choose_u32(less(x, to_f32(nearest)), (vu32)nearest - 1, (vu32)nearest);
}

/* These three give the codes, counted from the lowest level, and return d. */

/* Q4_0 and Q5_0: the extreme value takes the lowest level. */
FX_INLINE vf32 round_by_extreme(fx_reach r, fx_extent extent, const vf32 *x, vu32 *codes) {
    const vf32 d = extent.extreme / r.lowest, inverse = inverse_or_zero(d);
    const vf32 zero = splat(0.5f - r.lowest), top = splat(r.highest - r.lowest);
    for (int i = 0; i < FX_DIRECT_BLOCK; i++)
        codes[i] = (vu32)whole_part(minimum(x[i] * inverse + zero, top));
    return d;
}

/* Q4_1 and Q5_1: the levels span the range. */
FX_INLINE vf32 round_by_range(fx_reach r, fx_extent extent, const vf32 *x, vu32 *codes) {
    const vf32 d = (extent.high - extent.low) / r.highest, inverse = inverse_or_zero(d);
    for (int i = 0; i < FX_DIRECT_BLOCK; i++)
        codes[i] =
            (vu32)whole_part(minimum((x[i] - extent.low) * inverse + 0.5f, splat(r.highest)));
    return d;
}

/* Q8_0. Ties go away from zero; adding a whole half would also carry the float below a half. */
FX_INLINE vf32 round_by_magnitude(fx_reach r, fx_extent extent, const vf32 *x, vu32 *codes) {
    const vf32 d = absolute(extent.extreme) / r.highest, inverse = inverse_or_zero(d);
    for (int i = 0; i < FX_DIRECT_BLOCK; i++) {
        const vi32 magnitude = whole_part(absolute(x[i]) * inverse + 0x1.fffffep-2f);
        const vi32 sign = (vi32)as_u32(x[i]) >> 31;
        codes[i] = (vu32)((magnitude ^ sign) - sign + 127);
    }
    return d;
}

typedef struct {
    vf32 d, min;
} fx_direct_scales;

FX_INLINE fx_direct_scales fx_round_directly(int format, const vf32 *x, vu32 *codes) {
    const fx_reach reach = fx_direct_reach(format);
    const fx_extent extent = fx_extent_of(x, FX_DIRECT_BLOCK);
    const fx_direct_scales scales = {reach.has_min ? round_by_range(reach, extent, x, codes)
                                     : format == FX_q8_0
                                         ? round_by_magnitude(reach, extent, x, codes)
                                         : round_by_extreme(reach, extent, x, codes),
                                     extent.low};
    return scales;
}

#endif
