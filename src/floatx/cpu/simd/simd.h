/* The lanes of the ISA that this kernel file is being compiled for (FX_ISA).
 *
 * Beyond floatx/lanes/scalar.h, the vector ISAs offer:
 *
 *     load_e4m3fn_over_256, load_e5m2   FP8 widened through float16
 *     lookup_sign_magnitude             lookup_f32, where entry i + 8 is minus entry i
 *     splat_f16(p), splat_f32(p)        the number at p, in every lane
 *     fetch_bytes                       scattered bytes (fetch.h)
 *     load_words, load_word_pairs       a lane, or two, from each of some addresses (gather.h)
 *     load_window(p)                    the 16 bytes at p, in every window (group of four lanes)
 *     load_windows(p, start)            each window from p + start[its first lane]; cheapest when
 *                                       `start` is known at compile time
 *     shuffle_windows(x, control)       byte j of a window becomes its byte control[j], or zero if
 *                                       that has its top bit set
 */
#ifndef FLOATX_SIMD_H
#define FLOATX_SIMD_H

#include "floatx/base.h"

#define FX_PASTE_(a, b) a##_##b
#define FX_PASTE(a, b) FX_PASTE_(a, b)

/* The name of this ISA's copy of a kernel; see dispatch.h. */
#define FX_KERNEL(name) FX_PASTE(name, FX_ISA)

/* Stops the compiler from replacing later loads of a local variable with register shuffles. */
#define FX_KEEP_IN_MEMORY(variable) __asm__("" : "+m"(variable))

#define FX_WIDTH_scalar 1
#define FX_WIDTH_neon 4
#define FX_WIDTH_avx2 8
#define FX_WIDTH_avx512 16
#define FX_WIDTH FX_PASTE(FX_WIDTH, FX_ISA)

#if FX_WIDTH == 1
#include "floatx/lanes/scalar.h"
#elif FX_WIDTH == 4
#include "neon.h"
#elif FX_WIDTH == 8
#include "avx2.h"
#elif FX_WIDTH == 16
#include "avx512.h"
#endif

#include "floatx/lanes/common.h"

/* Stops the compiler from putting off a vector's computation, or loading it again for each use. */
#if FX_LANES >= 8
#define FX_KEEP_IN_REGISTER(vector) __asm__("" : "+v"(vector))
#else
#define FX_KEEP_IN_REGISTER(vector) (void)0
#endif

/* Fused only where that is quick: on an old x86, fmadd is a call into the C library. */
FX_INLINE vf32 multiply_add(vf32 a, vf32 b, vf32 c) {
    if (FX_LANES == 1) return a * b + c;
    return fmadd(a, b, c);
}

#if FX_LANES > 1
#include "fetch.h"
#include "gather.h"

FX_INLINE vf32 splat_f32(const uint8_t *p) {
    float x;
    memcpy(&x, p, 4);
    return splat(x);
}
FX_INLINE vu32 repeat_byte(vu32 x) { return shuffle_windows(x, lane_numbers() % 4 * 0x04040404); }
FX_INLINE vu32 lookup_bytes(const int8_t table[16], vu32 quad) {
    return shuffle_windows(load_window(table), quad);
}
#endif

#endif
