/* The nearest code of each element format (elements.h), ties to even, in lanes (which must
 * be included first). Without `saturate`, overflow gives what ml_dtypes gives. */
#ifndef FLOATX_ROUNDING_H
#define FLOATX_ROUNDING_H

#include "../formats.h"

FX_INLINE vf32 clamp(vf32 x, float low, float high) {
    return minimum(maximum(x, splat(low)), splat(high));
}

FX_INLINE vmask is_not_finite(vf32 x) {
    return less_i32((vi32)splat_u32(0x7F7FFFFF), (vi32)as_u32(absolute(x)));
}

/* x must not be NaN. */
FX_INLINE vf32 round_to_bf16(vf32 x) {
    return as_f32((as_u32(x) + 0x7FFF + (as_u32(x) >> 16 & 1)) & 0xFFFF0000);
}

/* The code of min(|x|, limit), where NaN counts as large.
 *
 * Adding a power of two whose last place is one step of the small format does the rounding, and
 * leaves the number of steps in the sum's low bits. That count includes the leading one, so it
 * carries into the exponent by itself. Subnormals take the steps of the lowest normal exponent. */
FX_INLINE vu32 magnitude_code(vf32 x, int mantissa_bits, int bias, float limit) {
    const uint32_t lowest = (128u - bias) << 23, dropped = 23 - mantissa_bits;
    const vi32 magnitude = minimum_i32((vi32)as_u32(absolute(x)), (vi32)as_u32(splat(limit)));
    const vu32 exponent = (vu32)maximum_i32(magnitude & 0x7F800000, (vi32)splat_u32(lowest));
    const vu32 power = exponent + (dropped << 23);
    const vu32 steps = as_u32(as_f32((vu32)magnitude) + as_f32(power)) - power;
    return steps + ((exponent - lowest) >> dropped);
}

FX_INLINE vu32 sign_bit_7(vf32 x) { return as_u32(x) >> 24 & 0x80; }

/* Here and below, the larger limit is the value that the first code past the finite ones would
 * have if it were finite too. */
FX_INLINE vu32 e4m3fn_code(vf32 x, bool saturate) {
    const vu32 code = magnitude_code(x, 3, 7, saturate ? 448.0f : 480.0f);
    return choose_u32(is_nan(x), splat_u32(0x7F), code) | sign_bit_7(x);
}

FX_INLINE vu32 e5m2_code(vf32 x, bool saturate) {
    const vu32 code = magnitude_code(x, 2, 15, saturate ? 57344.0f : 65536.0f);
    return choose_u32(is_nan(x), splat_u32(0x7E), code) | sign_bit_7(x);
}

/* Zero has no sign, as 0x80 is NaN. */
FX_INLINE vu32 fnuz_code(vf32 x, vu32 magnitude) {
    const vu32 sign = choose_u32(equal_u32(magnitude, splat_u32(0)), magnitude, sign_bit_7(x));
    return choose_u32(is_nan(x), splat_u32(0x80), magnitude | sign);
}

FX_INLINE vu32 e4m3fnuz_code(vf32 x, bool saturate) {
    return fnuz_code(x, magnitude_code(x, 3, 8, saturate ? 240.0f : 256.0f));
}

FX_INLINE vu32 e5m2fnuz_code(vf32 x, bool saturate) {
    return fnuz_code(x, magnitude_code(x, 2, 16, saturate ? 57344.0f : 65536.0f));
}

/* As in ml_dtypes, ties go up and what is not positive is NaN. Code 0 is a float32 subnormal. */
FX_INLINE vu32 e8m0fnu_code(vf32 x, bool saturate) {
    const vu32 bits = as_u32(x), nan = splat_u32(0xFF);
    const vi32 nearest = (vi32)((bits + 0x400000) >> 23);
    vu32 code = (vu32)minimum_i32(nearest, (vi32)splat_u32(saturate ? 0xFE : 0xFF));
    code = choose_u32(less_i32((vi32)bits, (vi32)splat_u32(0x600000)), splat_u32(0), code);
    code = choose_u32(less_i32((vi32)bits, (vi32)splat_u32(1)), nan, code);
    return choose_u32(is_nan(x), nan, code);
}

FX_INLINE vu32 e2m1_code(vf32 x) { return magnitude_code(x, 1, 1, 6.0f) | (as_u32(x) >> 28 & 8); }

#define FX_LARGEST_float8_e4m3fn 448
#define FX_LARGEST_float8_e5m2 57344
#define FX_LARGEST_float8_e4m3fnuz 240
#define FX_LARGEST_float8_e5m2fnuz 57344
#define FX_LARGEST_float8_e8m0fnu 0x1p127f
#define FX_LARGEST_int8 127
#define FX_LARGEST_uint8 255
#define FX_LARGEST_float4_e2m1fn_x2 6
#define FX_LARGEST_uint4_x2 15

FX_INLINE float fx_largest_element(fx_format format) {
#define FX_LARGEST(name, ...) \
    if (format == FX_##name) return FX_LARGEST_##name;
    FX_ELEMENT_FORMATS(FX_LARGEST)
#undef FX_LARGEST
    __builtin_unreachable();
}

FX_INLINE bool fx_is_integer(fx_format format) {
    return format == FX_int8 || format == FX_uint8 || format == FX_uint4_x2;
}

FX_INLINE float fx_least_integer(fx_format format) { return format == FX_int8 ? -128.0f : 0.0f; }

FX_INLINE vu32 integer_code(vf32 x, fx_format format) {
    const vf32 clamped = clamp(x, fx_least_integer(format), fx_largest_element(format));
    return (vu32)round_to_i32(clamped) & 0xFF;
}

#define FX_CODE_float8_e4m3fn e4m3fn_code(x, saturate)
#define FX_CODE_float8_e5m2 e5m2_code(x, saturate)
#define FX_CODE_float8_e4m3fnuz e4m3fnuz_code(x, saturate)
#define FX_CODE_float8_e5m2fnuz e5m2fnuz_code(x, saturate)
#define FX_CODE_float8_e8m0fnu e8m0fnu_code(x, saturate)
#define FX_CODE_int8 integer_code(x, FX_int8)
#define FX_CODE_uint8 integer_code(x, FX_uint8)
#define FX_CODE_float4_e2m1fn_x2 e2m1_code(x)
#define FX_CODE_uint4_x2 integer_code(x, FX_uint4_x2)

/* A byte, or a nibble. Meaningless where `lacks_code`. */
FX_INLINE vu32 element_code(vf32 x, fx_format format, bool saturate) {
#define FX_CODE(name, ...) \
    if (format == FX_##name) return FX_CODE_##name;
    FX_ELEMENT_FORMATS(FX_CODE)
#undef FX_CODE
    __builtin_unreachable();
}

/* NaN in a format that has none, and the overflow of an integer that may not saturate. */
FX_INLINE vmask lacks_code(vf32 x, fx_format format, bool saturate) {
    if (fx_is_integer(format) && !saturate) {
        /* The least integer is even and the largest odd, which settles the two ties. */
        x = nan_where(less(x, splat(fx_least_integer(format) - 0.5f)), x);
        return is_nan(choose(less(x, splat(fx_largest_element(format) + 0.5f)), x,
                             as_f32(splat_u32(FX_QUIET_NAN))));
    }
    return is_nan(fx_is_integer(format) || format == FX_float4_e2m1fn_x2 ? x : splat(0));
}

#endif
