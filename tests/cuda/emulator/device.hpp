/* What NVRTC gives a kernel, for g++. Like NVRTC, it brings no standard header. */
#pragma once

#include "scheduler.hpp"

#define __CUDACC_RTC__
#define __device__
#define __global__
#define __constant__ __attribute__((visibility("default")))
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __align__(n) __attribute__((aligned(n)))
#define __shared__ static /* blocks run one after another */

/* Set before each launch. One build then serves for every case that NVRTC would compile apart. */
extern "C" {
[[gnu::visibility("default")]] int emulator_arch, emulator_constants[96];
}
#define __CUDA_ARCH__ emulator_arch

struct alignas(8) uint2 {
    unsigned x, y;
};
struct alignas(16) uint4 {
    unsigned x, y, z, w;
};
inline uint2 make_uint2(unsigned x, unsigned y) { return {x, y}; }
inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }

template <typename T> T __ldg(const T *p) { return *p; }
template <typename T> void atomicMin(T *p, T x) { *p = x < *p ? x : *p; }
template <typename T> void atomicMax(T *p, T x) { *p = x > *p ? x : *p; }

/* ---- Warps and blocks. Only full masks are modelled. ---- */

inline void __syncwarp() { emulator::wait_at(emulator::barrier::syncwarp); }
inline void __syncthreads() { emulator::wait_at(emulator::barrier::syncthreads); }

template <typename T> T __shfl_xor_sync(unsigned mask, T x, int bits) {
    if (~mask) __builtin_trap();
    unsigned long long offer = 0;
    __builtin_memcpy(&offer, &x, sizeof x);
    __builtin_memcpy(&x, emulator::gather_from_warp(offer) + (threadIdx.x % 32 ^ bits), sizeof x);
    return x;
}

inline unsigned __ballot_sync(unsigned mask, bool vote) {
    if (~mask) __builtin_trap();
    const unsigned long long *votes = emulator::gather_from_warp(vote);
    unsigned ballot = 0;
    for (int lane = 0; lane < 32; lane++) ballot |= (unsigned)votes[lane] << lane;
    return ballot;
}

/* ---- Arithmetic ---- */

inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline double __hiloint2double(unsigned high, unsigned low) {
    return __builtin_bit_cast(double, (unsigned long long)high << 32 | low);
}
inline int __ffs(unsigned x) { return __builtin_ffs((int)x); }
inline double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
inline double sqrt(double x) { return __builtin_sqrt(x); }
inline float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float sqrtf(float x) { return __builtin_sqrtf(x); }

/* Only three bits of each selector count. */
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
    const unsigned long long bytes = (unsigned long long)high << 32 | low;
    unsigned result = 0;
    for (int i = 0; i < 4; i++) result |= (bytes >> 8 * (selectors >> 4 * i & 7) & 255) << 8 * i;
    return result;
}
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
    return (unsigned)(((unsigned long long)high << 32 | low) >> shift % 32);
}
inline unsigned __vadd4(unsigned a, unsigned b) {
    unsigned result = 0;
    for (int i = 0; i < 32; i += 8) result |= (((a >> i) + (b >> i)) & 255) << i;
    return result;
}
inline unsigned __vneg4(unsigned x) { return __vadd4(~x, 0x01010101); }

#include "ptx.hpp"

/* ---- Launching ---- */

namespace emulator {

template <auto KERNEL> struct launcher;
template <typename... Parameters, void (*KERNEL)(Parameters...)> struct launcher<KERNEL> {
    /* Braces fix the order in which the arguments are taken. */
    struct call {
        call(Parameters... values) { KERNEL(values...); }
    };
    static void thread(void **arguments) { call{*(const Parameters *)*arguments++...}; }

    /* `sizes` ends with 0. A GPU would take arguments of the wrong size, but this returns false. */
    static bool launch(unsigned n_blocks, unsigned n_threads, void **arguments, unsigned *sizes) {
        if (!((*sizes++ == sizeof(Parameters)) && ...) || *sizes) return false;
        run_grid(n_blocks, n_threads, thread, arguments);
        return true;
    }
};

} // namespace emulator

#define EMULATOR_EXPORT(kernel)                                                           \
    extern "C" [[gnu::visibility("default")]] bool emulator_launch(                       \
        unsigned n_blocks, unsigned n_threads, void **arguments, unsigned *sizes) {       \
        return emulator::launcher<kernel>::launch(n_blocks, n_threads, arguments, sizes); \
    }
