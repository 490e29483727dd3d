/* The value of each element format's codes, in lanes (which must be included first).
 *
 *     name              sign, exponent, mantissa   bias   infinity   NaN            zeros
 *     float8_e4m3fn     1, 4, 3                       7   none       0x7F, 0xFF     both
 *     float8_e5m2       1, 5, 2                      15   0x7C 0xFC  above those    both
 *     float8_e4m3fnuz   1, 4, 3                       8   none       0x80           one
 *     float8_e5m2fnuz   1, 5, 2                      16   none       0x80           one
 *     float8_e8m0fnu    0, 8, 0                     127   none       0xFF           none
 *     float4_e2m1fn     1, 2, 1                       1   none       none           both
 */
#ifndef FLOATX_ELEMENTS_H
#define FLOATX_ELEMENTS_H

#include "../formats.h"
#include "unpacked.h"

/* A one-byte float, taking every code for finite. No step involves a float32 subnormal, for which
 * some processors are slow and some modes give zero. */
FX_INLINE vf32 minifloat(vu32 code, int mantissa_bits, int bias) {
    const vu32 magnitude = code & 0x7F;
    const vf32 normal = as_f32((magnitude << (23 - mantissa_bits)) + ((127u - bias) << 23));
    const vf32 smallest = as_f32(splat_u32((128u - bias - mantissa_bits) << 23));
    const vmask is_subnormal = less_i32((vi32)magnitude, (vi32)splat_u32(1u << mantissa_bits));
    const vf32 value = choose(is_subnormal, to_f32((vi32)magnitude) * smallest, normal);
    return as_f32(as_u32(value) | (code & 0x80) << 24);
}

FX_INLINE vf32 e4m3fn_value(vu32 code) {
    return nan_where(equal_u32(code & 0x7F, splat_u32(0x7F)), minifloat(code, 3, 7));
}

/* The top byte of a float16. */
FX_INLINE vf32 e5m2_value(vu32 code) { return from_f16(code << 8); }

FX_INLINE vf32 e4m3fnuz_value(vu32 code) {
    return nan_where(equal_u32(code, splat_u32(0x80)), minifloat(code, 3, 8));
}

FX_INLINE vf32 e5m2fnuz_value(vu32 code) {
    return nan_where(equal_u32(code, splat_u32(0x80)), minifloat(code, 2, 16));
}

/* 2^(code - 127). Code 0 is a float32 subnormal. */
FX_INLINE vf32 e8m0fnu_value(vu32 code) {
    const vi32 bits = maximum_i32((vi32)(code << 23), (vi32)splat_u32(0x00400000));
    return nan_where(equal_u32(code, splat_u32(0xFF)), as_f32((vu32)bits));
}

FX_TABLE float fx_e2m1_values[16] = {0.0f,  0.5f,  1.0f,  1.5f,  2.0f,  3.0f,  4.0f,  6.0f,
                                     -0.0f, -0.5f, -1.0f, -1.5f, -2.0f, -3.0f, -4.0f, -6.0f};

/* Bits above the low four are ignored. */
FX_INLINE vf32 e2m1_value(vu32 code) { return lookup_f32(fx_e2m1_values, code); }

/* Twice the FP4 values, plus 12. */
FX_TABLE int8_t fx_e2m1_levels[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

FX_INLINE fx_unpacked e2m1_levels(vf32 half_scale, vu32 quad) {
    return centred(half_scale, lookup_bytes(fx_e2m1_levels, quad), 12);
}

/* Four codes, each in a byte, of a format with FX_INTEGER_LEVELS. */
FX_INLINE fx_unpacked element_levels(int format, vu32 quad) {
    if (format == FX_float4_e2m1fn_x2) return e2m1_levels(splat(0.5f), quad);
    if (format == FX_int8) return signed_levels(splat(1), quad);
    return code_levels(quad, fx_value_bits(format));
}

#endif
