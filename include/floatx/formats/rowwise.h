/* Fused rows, the layout of PyTorch's and FBGEMM's quantised embedding tables, in lanes (which
 * must be included first).
 *
 *     name       a row of D values: little-endian, with no padding or alignment
 *     rowwise8   D bytes of codes,     float32 scale, float32 bias
 *     rowwise4   D / 2 bytes of codes, float16 scale, float16 bias
 *     rowwise2   D / 4 bytes of codes, float16 scale, float16 bias
 *     fbgemm8    float16 scale, float16 bias, D bytes of codes
 *     fbgemm4    float16 scale, float16 bias, D / 2 bytes of codes
 *     fbgemm2    float16 scale, float16 bias, D / 4 bytes of codes
 *
 * Earlier codes take the lower bits of a byte. A scale may be negative or subnormal. */
#ifndef FLOATX_ROWWISE_H
#define FLOATX_ROWWISE_H

#include "../formats.h"

/* The size of the scale, and of the bias after it. */
FX_INLINE int rowwise_number_bytes(int format) { return fx_formats[format].row_extra_bytes / 2; }

/* Where code `col` lies among the codes. */
FX_INLINE uint64_t rowwise_offset(uint64_t col, int bits) { return col / (8 / bits); }

/* Where in a row the codes begin, and where the scale does. */
FX_INLINE int rowwise_codes_at(int format) {
    return fx_has_trait(format, FX_SCALING_FIRST) ? fx_formats[format].row_extra_bytes : 0;
}
FX_INLINE uint64_t rowwise_scale_at(int format, uint64_t cols) {
    return fx_has_trait(format, FX_SCALING_FIRST) ? 0 : rowwise_offset(cols, fx_value_bits(format));
}

FX_INLINE uint32_t rowwise_top_code(int bits) { return (1u << bits) - 1; }

FX_INLINE uint32_t rowwise_code_at(const uint8_t *row, uint64_t col, int bits) {
    return row[rowwise_offset(col, bits)] >> col % (8 / bits) * bits & rowwise_top_code(bits);
}

FX_INLINE vf32 rowwise_value(vu32 code, vf32 scale, vf32 bias) {
    return fmadd(to_f32((vi32)code), scale, bias);
}

/* ---- Encoding. PyTorch's bytes follow from these very operations, each rounded by itself. ---- */

/* An integer that sorts as the float with these bits does, with -0 below +0 and NaNs at both ends.
 * The extremes of a row thus do not depend on the order of the search. It is its own inverse. */
FX_INLINE vi32 rowwise_sort_key(vi32 bits) { return bits ^ (bits >> 31 & 0x7FFFFFFF); }

typedef struct {
    vf32 scale, bias; /* exactly as they are stored */
    vf32 codes_per_unit;
} fx_rowwise_fit;

FX_INLINE fx_rowwise_fit rowwise_fit(vf32 least, vf32 greatest, int format) {
    const vf32 top = splat((float)rowwise_top_code(fx_value_bits(format))), one = splat(1.0f);
    fx_rowwise_fit fit;
    if (rowwise_number_bytes(format) == 4) {
        const vf32 span = greatest - least;
        fit.bias = least;
        fit.scale = span / top;
        fit.codes_per_unit = top / (span + 1e-8f);
    } else {
        fit.bias = from_f16(to_f16(least));
        const vf32 scale = from_f16(to_f16((greatest - fit.bias) / top));
        fit.scale = choose(equal_u32(as_u32(absolute(scale)), splat_u32(0)), one, scale);
        fit.codes_per_unit = one / fit.scale;
    }
    return fit;
}

/* False for a row with a NaN, an infinity, or a bias or scale that overflows. A bias that is not
 * finite makes the scale so too. */
FX_INLINE vmask rowwise_fits(fx_rowwise_fit fit) {
    return less(absolute(fit.scale), as_f32(splat_u32(0x7F800000)));
}

FX_INLINE vu32 rowwise_code(vf32 x, vf32 bias, vf32 codes_per_unit, int format) {
    const vf32 top = splat((float)rowwise_top_code(fx_value_bits(format)));
    vf32 code = (x - bias) * codes_per_unit;
    /* Rounded to float16, the bias may lie above the least value and the scale fall short. */
    if (rowwise_number_bytes(format) == 2) code = minimum(maximum(code, splat(0.0f)), top);
    return (vu32)round_to_i32(code);
}

#endif
