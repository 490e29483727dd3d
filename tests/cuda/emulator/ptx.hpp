/* Stands in for ptx.cuh, the one file with inline PTX. */
#define FLOATX_CUDA_PTX_CUH

#include "floatx/base.h"

namespace ptx {

#ifdef __aarch64__
typedef __fp16 half;
#else
typedef _Float16 half;
#endif

/* A GPU has one NaN, so any that it computes or converts loses its sign and payload. */
inline float result(float x) { return x != x ? __uint_as_float(0x7FFFFFFF) : x; }

inline float add(float a, float b) { return result(a + b); }
inline float subtract(float a, float b) { return result(a - b); }
inline float multiply(float a, float b) { return result(a * b); }
inline float divide(float a, float b) { return result(a / b); }
inline float fmadd(float a, float b, float c) { return result(__builtin_fmaf(a, b, c)); }
inline float square_root(float x) { return result(__builtin_sqrtf(x)); }
inline float log2(float x) { return result(__builtin_log2f(x)); }
inline bool less(float a, float b) { return a < b; }

inline uint32_t to_bits(float x) { return __float_as_uint(x); }

/* It saturates, and NaN gives 0. */
inline int32_t to_i32(float x) {
    if (x >= 0x1p31f) return 0x7FFFFFFF;
    return x != x ? 0 : (int32_t)__builtin_rintf(FX_MAX(x, -0x1p31f));
}
inline double to_f64(float x) { return x; }
inline float from_f64(double wide) { return result((float)wide); }
inline float from_f64_toward_zero(double wide) {
    const float x = from_f64(wide);
    return __uint_as_float(__float_as_uint(x) - (__builtin_fabsf(x) > __builtin_fabs(wide)));
}

inline uint16_t to_f16(float x) { return x != x ? 0x7FFF : __builtin_bit_cast(uint16_t, (half)x); }
inline float from_f16(uint16_t bits) { return result(__builtin_bit_cast(half, bits)); }
inline uint16_t to_bf16(float x) {
    const uint32_t bits = __float_as_uint(x), rest = bits & 0xFFFF, kept = bits >> 16;
    return x != x ? 0x7FFF : kept + (rest > 0x8000 || (rest == 0x8000 && kept % 2));
}

inline uint32_t dot_of_bytes(uint32_t a, uint32_t b, uint32_t sum) {
    for (int i = 0; i < 32; i += 8) sum += (a >> i & 255) * (b >> i & 255);
    return sum;
}
inline int32_t dot_of_signed_bytes(uint32_t a, uint32_t b, int32_t sum) {
    for (int i = 0; i < 32; i += 8) sum += (int8_t)(a >> i) * (int8_t)(b >> i);
    return sum;
}

inline uint32_t to_f16_pair(float low, float high) {
    return to_f16(low) | (uint32_t)to_f16(high) << 16;
}
inline uint32_t to_bf16_pair(float low, float high) {
    return to_bf16(low) | (uint32_t)to_bf16(high) << 16;
}

inline float from_e4m3(uint8_t code) {
    const int exponent = code >> 3 & 15, fraction = code & 7;
    if (exponent == 15 && fraction == 7) return __builtin_nanf("");
    const float size = exponent ? (8 + fraction) * 0x1p-10f * (1 << exponent) : fraction * 0x1p-9f;
    return code >> 7 ? -size : size;
}
inline uint32_t e4m3_to_f16_pair(uint16_t codes) {
    return to_f16_pair(from_e4m3(codes & 255), from_e4m3(codes >> 8));
}

} // namespace ptx
