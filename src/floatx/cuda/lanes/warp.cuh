/* Where a thread stands, and what the lanes of a warp do together. Grids and blocks are 1-D. */
#ifndef FLOATX_CUDA_WARP_CUH
#define FLOATX_CUDA_WARP_CUH

#include "lanes/lane.cuh"

#define FX_WARP 32
#define FX_ALL_LANES 0xFFFFFFFF
#define FX_WARPS_PER_BLOCK 4 /* as in launch.py */
#define FX_BLOCK (FX_WARPS_PER_BLOCK * FX_WARP)
#define FX_KERNEL extern "C" __global__ void __launch_bounds__(FX_BLOCK)
/* For a kernel that the assembler, left to itself, would spill to fit more than `n_blocks`. */
#define FX_ROOMY_KERNEL(n_blocks) extern "C" __global__ void __launch_bounds__(FX_BLOCK, n_blocks)

/* A structure that is read where the launch put it, rather than copied for each thread. */
#define FX_ARGUMENT const __grid_constant__

FX_INLINE uint64_t fx_thread() { return (uint64_t)blockIdx.x * FX_BLOCK + threadIdx.x; }
FX_INLINE uint64_t fx_warp() { return fx_thread() / FX_WARP; }
FX_INLINE uint32_t fx_warp_in_block() { return threadIdx.x / FX_WARP; }
FX_INLINE uint32_t fx_lane() { return threadIdx.x % FX_WARP; }

/* The x of the lane whose number differs by `bits`. The whole warp must take part. */
template <typename T> FX_INLINE T exchange(T x, int bits) {
    return __shfl_xor_sync(FX_ALL_LANES, x, bits);
}
FX_INLINE vf32 exchange(vf32 x, int bits) { return exchange(x.raw, bits); }

/* Combines x over each run of `n_lanes`, a power of two, and gives all of them the result. */
template <typename T, typename F> FX_INLINE T reduce(T x, int n_lanes, F combine) {
    FX_UNROLL
    for (int bits = n_lanes / 2; bits; bits /= 2) x = combine(x, exchange(x, bits));
    return x;
}

template <typename T> FX_INLINE T sum_over(T x, int n_lanes) {
    return reduce(x, n_lanes, [](T a, T b) { return a + b; });
}

FX_INLINE vf32 greatest_over(vf32 x, int n_lanes) {
    return reduce(x, n_lanes, [](vf32 a, vf32 b) { return maximum(a, b); });
}

/* Over the lanes that have the same place in their run of `n_lanes`. */
FX_INLINE vf32 sum_across(vf32 x, int n_lanes) {
    FX_UNROLL
    for (int bits = FX_WARP / 2; bits >= n_lanes; bits /= 2) x = x + exchange(x, bits);
    return x;
}

/* Encoders keep the position of the first value that they cannot encode, if given a place for it.
 */
FX_INLINE void fx_report_fault(uint64_t *fault, uint64_t position) {
    if (fault) atomicMin(fault, position);
}

#endif
