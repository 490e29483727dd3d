/* The published recipes for scales, in lanes (which must be included first).
 * docs/encoding.md says whose each one is.
 *
 * They are followed to the bit, except at the two ends of float32, where their authors' give NaN
 * or infinity: here a scale is never so small as to lose its precision, nor so large that the
 * largest code would overflow. */
#ifndef FLOATX_RECIPES_H
#define FLOATX_RECIPES_H

#include "../formats/elements.h"
#include "rounding.h"
#include "scale_rules.h"

typedef struct {
    vf32 stored; /* exact in the rule's format */
    vf32 factor; /* values are divided by this; under FX_RULE_reciprocal, multiplied */
} fx_block_scale;

FX_INLINE vf32 where_zero(vf32 x, float instead, vf32 otherwise) {
    return choose(equal_u32(as_u32(x), splat_u32(0)), splat(instead), otherwise);
}

/* `scale`, or one that is `step` less in its bits if `largest_value` has overflowed. */
FX_INLINE vf32 short_of_overflow(vf32 scale, vf32 largest_value, uint32_t step) {
    return choose(is_not_finite(largest_value), as_f32(as_u32(scale) - step), scale);
}

/* With amax = m 2^x and 1 <= m < 2, the scale is 2^x over the largest code's power of two, and
 * twice that from m = `threshold` on. */
FX_INLINE vf32 mx_scale(vf32 amax, float largest, vf32 threshold) {
    const vu32 rounded = as_u32(amax) + (as_u32(splat(2)) - as_u32(threshold));
    const vi32 x = minimum_i32((vi32)(rounded >> 23), (vi32)splat_u32(254));
    const vi32 code = x + 127 - (vi32)(as_u32(splat(largest)) >> 23);
    return e8m0fnu_value((vu32)maximum_i32(code, (vi32)splat_u32(0)));
}

FX_INLINE vf32 round_to_e4m3fn(vf32 x) { return e4m3fn_value(e4m3fn_code(x, true)); }

/* `amax` is finite and not negative. `global` matters to the two block rules of NVFP4 only. */
FX_INLINE fx_block_scale block_scale(fx_scale_rule rule, vf32 amax, fx_format element,
                                     fx_float global) {
    const float largest = fx_largest_element(element);
    const vf32 ordinary = maximum(amax, splat(largest * 0x1p-126f));
    const vf32 tensor_amax = maximum(amax, splat(0x1p-105f));
    const vu32 largest_mantissa = (as_u32(splat(largest)) & 0x7FFFFF) | as_u32(splat(1));
    fx_block_scale result;
    vf32 s = splat(0);
    switch (rule) {
    case FX_RULE_quotient:
        s = where_zero(amax, 1, ordinary / largest);
        s = short_of_overflow(s, s * largest, 1);
        break;
    case FX_RULE_reciprocal:
        result.factor = where_zero(amax, 1, 1.0f / ordinary * largest);
        s = 1.0f / result.factor;
        result.stored = short_of_overflow(s, s * largest, 16);
        return result;
    case FX_RULE_power_of_two:
        s = where_zero(amax, 1, as_f32((as_u32(ordinary / largest) + 0x7FFFFF) & 0x7F800000));
        s = short_of_overflow(s, s * largest, 1 << 23);
        break;
    case FX_RULE_bf16_quotient:
        s = where_zero(amax, 0x1p-7f, round_to_bf16(ordinary / largest));
        s = short_of_overflow(s, s * largest, 1 << 16);
        break;

    case FX_RULE_mx_floor: s = mx_scale(amax, largest, splat(2)); break;
    case FX_RULE_mx_ceil: s = mx_scale(amax, largest, as_f32(largest_mantissa + 1)); break;
    case FX_RULE_mx_even:
        s = mx_scale(amax, largest, splat(element == FX_float8_e4m3fn ? 1.9375f : 1.75f));
        break;
    case FX_RULE_mx_seven_quarters: s = mx_scale(amax, largest, splat(1.75f)); break;

    case FX_RULE_nvfp4_global: s = where_zero(amax, 1, tensor_amax / 2688.0f); break;
    case FX_RULE_nvfp4:
        s = amax / (6 * global);
        s = round_to_e4m3fn(where_zero(s, 1, maximum(s, splat(0x1p-9f))));
        result.stored = short_of_overflow(s, s * global * largest, 1 << 20);
        result.factor = result.stored * global;
        return result;
    case FX_RULE_nvfp4_bf16_global:
        s = where_zero(amax, 1, round_to_bf16(round_to_bf16(1.0f / tensor_amax) * 2688.0f));
        break;
    case FX_RULE_nvfp4_bf16:
        s = round_to_e4m3fn(global * round_to_bf16(amax / 6.0f));
        s = where_zero(s, 0.125f, s);
        result.stored = short_of_overflow(s, s / global * largest, 1 << 20);
        result.factor = result.stored / global;
        return result;
    }
    result.stored = result.factor = s;
    return result;
}

#endif
