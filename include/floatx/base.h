/* What every header needs, in a form that C11 and NVRTC both accept. */
#ifndef FLOATX_BASE_H
#define FLOATX_BASE_H

#ifdef __CUDACC_RTC__
typedef signed char int8_t;
typedef unsigned char uint8_t;
typedef short int16_t;
typedef unsigned short uint16_t;
typedef int int32_t;
typedef unsigned int uint32_t;
typedef long long int64_t;
typedef unsigned long long uint64_t;
#define FX_INLINE static __device__ __forceinline__
#define FX_TABLE static __device__ constexpr __align__(16)
#define FX_UNROLL _Pragma("unroll")
#else
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#define FX_TABLE static const __attribute__((aligned(64), unused))
#ifdef __SANITIZE_ADDRESS__ /* instrumenting every inlined copy would take many minutes */
#define FX_INLINE static __attribute__((unused))
#define FX_UNROLL
#else
#define FX_INLINE static inline __attribute__((always_inline, unused))
#define FX_UNROLL _Pragma("GCC unroll 64")
#endif
/* For arithmetic on single numbers in code that CUDA shares. There it is a type of its own, which
 * keeps subnormals. */
typedef float fx_float;
#endif

#define FX_MIN(a, b) ((a) < (b) ? (a) : (b))
#define FX_MAX(a, b) ((a) > (b) ? (a) : (b))
#define FX_CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

#endif
