/* The trellis formats' rotation (floatx/formats/trellis.h), in float32 or float64. A warp holds one
 * group, and lane l the values 4l to 4l + 3. */
#ifndef FLOATX_CUDA_ROTATION_CUH
#define FLOATX_CUDA_ROTATION_CUH

#include "floatx/formats/trellis.h"
#include "lanes/quad.cuh"
#include "lanes/warp.cuh"

FX_INLINE double fmadd(double a, double b, double c) { return fma(a, b, c); }

template <typename T> FX_INLINE T plus_or_minus_one(bool negative) {
    return negative ? T(-1.0f) : T(1.0f);
}

template <typename T> FX_INLINE void apply_signs(quad_of<T> &v, const uint32_t signs[4]) {
    const uint32_t mine = signs[fx_lane() / 8] >> fx_lane() % 8 * 4;
    FOR_QUAD(j) v[j] = v[j] * plus_or_minus_one<T>(mine >> j & 1);
}

/* after * (H(before * v) * r) */
template <typename T>
FX_INLINE void transform(quad_of<T> &v, const uint32_t before[4], const uint32_t after[4]) {
    apply_signs(v, before);
    v = {{v[0] + v[1], v[0] - v[1], v[2] + v[3], v[2] - v[3]}};
    v = {{v[0] + v[2], v[1] + v[3], v[0] - v[2], v[1] - v[3]}};
    FX_UNROLL
    for (int bit = 1; bit < FX_WARP; bit *= 2) {
        const T sign = plus_or_minus_one<T>(fx_lane() & bit);
        FOR_QUAD(j) v[j] = fmadd(v[j], sign, exchange(v[j], bit));
    }
    FOR_QUAD(j) v[j] = v[j] * T(FX_TCQ_R);
    apply_signs(v, after);
}

template <typename T> FX_INLINE void rotate(quad_of<T> &v) {
    transform(v, fx_tcq_signs_a, fx_tcq_signs_b);
}
FX_INLINE void unrotate(fx_quad &v) { transform(v, fx_tcq_signs_b, fx_tcq_signs_a); }

#endif
