/* Loads for the dense and element formats. load_<format>(p, i) gives values i onwards. */
#ifndef FLOATX_KERNEL_ELEMENTS_H
#define FLOATX_KERNEL_ELEMENTS_H

#include "floatx/formats.h"
#include "simd/simd.h"

#include "floatx/formats/elements.h"

typedef vf32 fx_load_function(const uint8_t *p, int i);

/* A signalling NaN may have its payload in the bits that bfloat16 drops. */
FX_INLINE vf32 load_float32(const uint8_t *p, int i) {
    const vf32 x = load_f32(p + 4 * i);
    return nan_where(is_nan(x), x);
}
FX_INLINE vf32 load_float16(const uint8_t *p, int i) { return load_f16(p + 2 * i); }
FX_INLINE vf32 load_bfloat16(const uint8_t *p, int i) { return load_bf16(p + 2 * i); }
FX_INLINE vf32 load_float64(const uint8_t *p, int i) { return load_f64(p + 8 * i); }

FX_INLINE vf32 load_float8_e4m3fnuz(const uint8_t *p, int i) {
    return e4m3fnuz_value(load_u8(p + i));
}
FX_INLINE vf32 load_float8_e5m2fnuz(const uint8_t *p, int i) {
    return e5m2fnuz_value(load_u8(p + i));
}
FX_INLINE vf32 load_float8_e8m0fnu(const uint8_t *p, int i) {
    return e8m0fnu_value(load_u8(p + i));
}
FX_INLINE vf32 load_int8(const uint8_t *p, int i) { return to_f32(load_i8(p + i)); }
FX_INLINE vf32 load_uint8(const uint8_t *p, int i) { return to_f32((vi32)load_u8(p + i)); }
FX_INLINE vf32 load_uint4_x2(const uint8_t *p, int i) {
    return to_f32((vi32)(load_nibbles(p, i) & 15));
}

/* The commonest three have short cuts in the vector ISAs. */
#if FX_LANES > 1
FX_INLINE vf32 load_float8_e4m3fn(const uint8_t *p, int i) {
    return load_e4m3fn_over_256(p + i) * 256.0f;
}
FX_INLINE vf32 load_float8_e5m2(const uint8_t *p, int i) { return load_e5m2(p + i); }
FX_INLINE vf32 load_float4_e2m1fn_x2(const uint8_t *p, int i) {
    return lookup_sign_magnitude(fx_e2m1_values, load_nibbles(p, i));
}
#else
FX_INLINE vf32 load_float8_e4m3fn(const uint8_t *p, int i) { return e4m3fn_value(load_u8(p + i)); }
FX_INLINE vf32 load_float8_e5m2(const uint8_t *p, int i) { return e5m2_value(load_u8(p + i)); }
FX_INLINE vf32 load_float4_e2m1fn_x2(const uint8_t *p, int i) {
    return e2m1_value(load_nibbles(p, i));
}
#endif

/* Two vectors, whose bits x86 moves into place all at once. */
FX_INLINE void load_e4m3fn_pair(const uint8_t *p, vf32 x[2]) {
#if FX_LANES >= 8
    load_e4m3fn_pair_over_256(p, x);
    x[0] *= 256.0f, x[1] *= 256.0f;
#else
    x[0] = load_float8_e4m3fn(p, 0), x[1] = load_float8_e4m3fn(p, FX_LANES);
#endif
}

/* Widens n values of a dense or element format, reading no further. It writes whole vectors. */
#define fx_widen FX_KERNEL(fx_widen)
void fx_widen(fx_format format, const uint8_t *data, int n, float *out);

#endif
