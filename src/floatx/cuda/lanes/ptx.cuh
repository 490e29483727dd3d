/* Float32 instructions that keep subnormals, and others that need inline PTX.
 *
 * CuPy compiles with -ftz=true whatever it is asked, which flushes them in every C operator and
 * intrinsic. Only inline PTX escapes. An explicit .rn also keeps a product and a sum from fusing.
 * Each function is one instruction, and no other file has any: the tests' emulator relies on it. */
#ifndef FLOATX_CUDA_PTX_CUH
#define FLOATX_CUDA_PTX_CUH

#include "floatx/base.h"

namespace ptx {

FX_INLINE float add(float a, float b) {
    asm("add.rn.f32 %0, %1, %2;" : "=f"(a) : "f"(a), "f"(b));
    return a;
}
FX_INLINE float subtract(float a, float b) {
    asm("sub.rn.f32 %0, %1, %2;" : "=f"(a) : "f"(a), "f"(b));
    return a;
}
FX_INLINE float multiply(float a, float b) {
    asm("mul.rn.f32 %0, %1, %2;" : "=f"(a) : "f"(a), "f"(b));
    return a;
}
FX_INLINE float divide(float a, float b) {
    asm("div.rn.f32 %0, %1, %2;" : "=f"(a) : "f"(a), "f"(b));
    return a;
}
FX_INLINE float fmadd(float a, float b, float c) {
    asm("fma.rn.f32 %0, %1, %2, %3;" : "=f"(a) : "f"(a), "f"(b), "f"(c));
    return a;
}
FX_INLINE float square_root(float x) {
    asm("sqrt.rn.f32 %0, %1;" : "=f"(x) : "f"(x));
    return x;
}
/* To within 2^-22. */
FX_INLINE float log2(float x) {
    asm("lg2.approx.f32 %0, %1;" : "=f"(x) : "f"(x));
    return x;
}
FX_INLINE bool less(float a, float b) {
    uint32_t mask;
    asm("set.lt.u32.f32 %0, %1, %2;" : "=r"(mask) : "f"(a), "f"(b));
    return mask;
}

/* Were this in its sight, the compiler would turn a mask on the sign into abs.ftz. */
FX_INLINE uint32_t to_bits(float x) {
    uint32_t bits;
    asm("mov.b32 %0, %1;" : "=r"(bits) : "f"(x));
    return bits;
}
FX_INLINE int32_t to_i32(float x) {
    int32_t rounded;
    asm("cvt.rni.s32.f32 %0, %1;" : "=r"(rounded) : "f"(x));
    return rounded;
}
FX_INLINE double to_f64(float x) {
    double wide;
    asm("cvt.f64.f32 %0, %1;" : "=d"(wide) : "f"(x));
    return wide;
}
FX_INLINE float from_f64(double wide) {
    float x;
    asm("cvt.rn.f32.f64 %0, %1;" : "=f"(x) : "d"(wide));
    return x;
}
FX_INLINE float from_f64_toward_zero(double wide) {
    float x;
    asm("cvt.rz.f32.f64 %0, %1;" : "=f"(x) : "d"(wide));
    return x;
}
FX_INLINE uint16_t to_f16(float x) {
    uint16_t half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(x));
    return half;
}
FX_INLINE float from_f16(uint16_t half) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(half));
    return x;
}

/* NVRTC before 12.3 cannot link CUDA's own intrinsics for these. */
FX_INLINE uint32_t dot_of_bytes(uint32_t a, uint32_t b, uint32_t sum) {
    asm("dp4a.u32.u32 %0, %1, %2, %3;" : "=r"(sum) : "r"(a), "r"(b), "r"(sum));
    return sum;
}
FX_INLINE int32_t dot_of_signed_bytes(uint32_t a, uint32_t b, int32_t sum) {
    asm("dp4a.s32.s32 %0, %1, %2, %3;" : "=r"(sum) : "r"(a), "r"(b), "r"(sum));
    return sum;
}

/* From sm_80 on. The instructions take the upper half first. */
FX_INLINE uint32_t to_f16_pair(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}
FX_INLINE uint32_t to_bf16_pair(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

/* From sm_89 on. */
FX_INLINE uint32_t e4m3_to_f16_pair(uint16_t codes) {
    uint32_t pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
    return pair;
}

} // namespace ptx

#endif
