/* The first step of trellis encoding (floatx/formats/trellis.h), in float32 or float64. A warp
 * takes a group.
 */
#ifndef FLOATX_CUDA_WHITEN_CUH
#define FLOATX_CUDA_WHITEN_CUH

#include "tiles/reader.cuh"

FX_INLINE bool less(double a, double b) { return a < b; }
FX_INLINE bool is_finite(double x) { return x - x == 0; }
FX_INLINE double square_root(double x) { return sqrt(x); }

/* The sum takes each lane's values 32 apart, so they pass through `room`, in shared memory. */
template <typename T> FX_INLINE T length(const quad_of<T> &v, T *room) {
    FOR_QUAD(j) room[4 * fx_lane() + j] = v[j];
    __syncwarp();
    const T *mine = room + fx_lane();
    T sum = mine[0] * mine[0];
    FX_UNROLL
    for (int i = FX_WARP; i < FX_TCQ_GROUP; i += FX_WARP) sum = sum + mine[i] * mine[i];
    return square_root(sum_over(sum, FX_WARP));
}

/* Turns x into y, and returns n. */
template <typename T> FX_INLINE T whiten(quad_of<T> &v, T *room) {
    const T n = length(v, room), inverse = less(T(FX_TCQ_TINY), n) ? T(1.0f) / n : T(0.0f);
    FOR_QUAD(j) v[j] = v[j] * inverse;
    rotate(v);
    return n;
}

struct fx_group {
    uint64_t number, row, in_row;
};

FX_INLINE fx_group group_of_warp(const fx_tensor &x) {
    const uint64_t number = fx_warp(), per_row = x.cols / FX_TCQ_GROUP;
    return {number, number / per_row, number % per_row};
}

FX_INLINE fx_quad read_group(const fx_tensor &x, fx_group group) {
    return fx_read_at(x, group.row, group.in_row * FX_TCQ_GROUP + 4 * fx_lane());
}

#endif
