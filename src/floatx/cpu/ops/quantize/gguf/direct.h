/* ggml's rules for Q4_0 to Q8_0 without importance, which take the scale straight from the block's
 * extremes. Each operation rounds as in the `gguf` package, whose bytes these give. */
#ifndef FLOATX_GGUF_DIRECT_H
#define FLOATX_GGUF_DIRECT_H

#include "encoder.h"

enum { DIRECT_BLOCK = 32 };

/* x is not negative. */
FX_INLINE vi32 whole_part(vf32 x) {
    const vi32 nearest = round_to_i32(x);
    return (vi32)choose_u32(less(x, to_f32(nearest)), (vu32)nearest - 1, (vu32)nearest);
}

/* Q4_0 and Q5_0: the extreme value takes the lowest level. */
FX_INLINE void round_by_extreme(const fx_alphabet *a, const vf32 *x, fx_fields *out) {
    out->d = fx_extent_of(x, DIRECT_BLOCK).extreme / a->lowest;
    const vf32 inverse = inverse_or_zero(out->d);
    const vf32 zero = splat(0.5f - a->lowest), top = splat(a->highest - a->lowest);
    for (int i = 0; i < DIRECT_BLOCK; i++)
        out->codes[i] = (vu32)whole_part(minimum(x[i] * inverse + zero, top));
}

/* Q4_1 and Q5_1: the levels span the range. */
FX_INLINE void round_by_range(const fx_alphabet *a, const vf32 *x, fx_fields *out) {
    const fx_extent extent = fx_extent_of(x, DIRECT_BLOCK);
    out->d = (extent.high - extent.low) / a->highest, out->dmin = -extent.low;
    const vf32 inverse = inverse_or_zero(out->d), top = splat(a->highest);
    for (int i = 0; i < DIRECT_BLOCK; i++)
        out->codes[i] = (vu32)whole_part(minimum((x[i] - extent.low) * inverse + 0.5f, top));
}

/* Q8_0. Ties go away from zero; adding a whole half would also carry the float below a half. */
FX_INLINE void round_by_magnitude(const fx_alphabet *a, const vf32 *x, fx_fields *out) {
    out->d = absolute(fx_extent_of(x, DIRECT_BLOCK).extreme) / a->highest;
    const vf32 inverse = inverse_or_zero(out->d);
    for (int i = 0; i < DIRECT_BLOCK; i++) {
        const vi32 magnitude = whole_part(absolute(x[i]) * inverse + 0x1.fffffep-2f);
        const vi32 sign = (vi32)as_u32(x[i]) >> 31;
        out->codes[i] = (vu32)((magnitude ^ sign) - sign + (int)a->highest);
    }
}

#endif
