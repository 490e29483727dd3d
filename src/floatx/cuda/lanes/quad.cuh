/* Four consecutive values, the unit in which every kernel reads and writes. The 32 quads of a warp
 * lie side by side, so that its loads and stores coalesce. */
#ifndef FLOATX_CUDA_QUAD_CUH
#define FLOATX_CUDA_QUAD_CUH

#include "floatx/formats.h"
#include "lanes/lane.cuh"

#define FOR_QUAD(j) \
    FX_UNROLL       \
    for (int j = 0; j < 4; j++)

template <typename T> struct quad_of {
    T values[4];
    __device__ T &operator[](int j) { return values[j]; }
    __device__ const T &operator[](int j) const { return values[j]; }
};
typedef quad_of<vf32> fx_quad;

/* In memory, where it moves as one. */
struct __align__(16) fx_aligned_quad : fx_quad {};

FX_INLINE fx_quad same_four(vf32 x) { return {{x, x, x, x}}; }

/* From an array of floatx's own making, which is aligned. */
FX_INLINE fx_quad load_aligned_quad(const float *p) {
    const uint4 x = load_aligned<uint4>(p);
    return {{as_f32(x.x), as_f32(x.y), as_f32(x.z), as_f32(x.w)}};
}

FX_INLINE vu32 to_bf16(vf32 x) {
    return is_nan(x) ? FX_QUIET_NAN >> 16 : (as_u32(x) + 0x7FFF + (as_u32(x) >> 16 & 1)) >> 16;
}

/* To nearest even, and back. */
FX_INLINE vf32 rounded_to(int dtype, vf32 x) {
    if (dtype == FX_float32) return x;
    return dtype == FX_float16 ? from_f16(to_f16(x)) : as_f32(to_bf16(x) << 16);
}

FX_INLINE vu32 narrow_pair(int dtype, vf32 low, vf32 high) {
    if (__CUDA_ARCH__ >= 800)
        return dtype == FX_float16 ? ptx::to_f16_pair(low.raw, high.raw)
                                   : ptx::to_bf16_pair(low.raw, high.raw);
    return dtype == FX_float16 ? to_f16(low) | to_f16(high) << 16
                               : to_bf16(low) | to_bf16(high) << 16;
}

/* Stores the first `n_bytes` of `words`, out of `most`, a power of two up to 16. Both the address
 * and `n_bytes` are multiples of `alignment` or of `most`. */
FX_INLINE void store_bytes(uint8_t *p, quad_of<vu32> words, int n_bytes, int most, int alignment) {
    const int step = FX_MIN(most, alignment);
    FX_UNROLL
    for (int i = 0; i < most; i += step) {
        if (i && i >= n_bytes) break;
        const vu32 word = words[i / 4] >> i % 4 * 8;
        switch (step) {
        case 16: *(uint4 *)p = make_uint4(words[0], words[1], words[2], words[3]); break;
        case 8: *(uint2 *)(p + i) = make_uint2(word, words[i / 4 + 1]); break;
        case 4: *(uint32_t *)(p + i) = word; break;
        case 2: *(uint16_t *)(p + i) = (uint16_t)word; break;
        default: p[i] = (uint8_t)word;
        }
    }
}

FX_INLINE int fx_dtype_bytes(int dtype) { return dtype == FX_float32 ? 4 : 2; }

/* Rounds to `dtype`, and stores no more than `n` values. Every row of the output begins at a
 * multiple of `alignment`. */
FX_INLINE void store_quad(uint8_t *p, fx_quad x, int n, int dtype, int alignment) {
    quad_of<vu32> words;
    FOR_QUAD(j) words[j] = as_u32(x[j]);
    if (dtype != FX_float32)
        words[0] = narrow_pair(dtype, x[0], x[1]), words[1] = narrow_pair(dtype, x[2], x[3]);
    store_bytes(p, words, n * fx_dtype_bytes(dtype), 4 * fx_dtype_bytes(dtype), alignment);
}

#endif
