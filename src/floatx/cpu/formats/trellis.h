/* A group of 128 values in vectors, and the steps of floatx/formats/trellis.h that work on it as a
 * whole. */
#ifndef FLOATX_TCQ_GROUP_H
#define FLOATX_TCQ_GROUP_H

#include "floatx/formats/trellis.h"
#include "simd/tcq_lanes.h"

enum { GROUP_VECTORS = FX_TCQ_GROUP / FX_LANES };

FX_INLINE void load_group(const void *from, vf32 *v) {
    FX_UNROLL
    for (int i = 0; i < GROUP_VECTORS; i++)
        v[i] = load_f32((const uint8_t *)from + i * sizeof(vf32));
}

FX_INLINE void store_group(void *to, const vf32 *v) {
    FX_UNROLL
    for (int i = 0; i < GROUP_VECTORS; i++) store_f32((uint8_t *)to + i * sizeof(vf32), v[i]);
}

FX_INLINE float first_lane(vf32 x) {
    float first;
    memcpy(&first, &x, sizeof first);
    return first;
}

/* C[s[t]] for the n <= 16 values from a constant number `later` on, counted from the `eight`th
 * eight values. They fill whole vectors, and their states lie within one word.
 *
 * Gathers are slow on most CPUs, and a codebook is too large for shuffles. But two neighbouring
 * states span only 2k + 6 bits, so one plain load from a table of pairs fetches both levels. */
FX_INLINE void load_levels(const uint8_t *block, int k, const double *pairs, int64_t eight,
                           int later, int n, vf32 *v) {
    /* With two bits, the word begins early, as the last one would otherwise end past the block. */
    const int n_bytes = n > 8 ? 8 : 4, early = k == 2 ? n_bytes / 4 : 0;
    const int first_bit = 8 * early + k * (later % 8);
    uint64_t word = 0;
    memcpy(&word, block + FX_TCQ_STRING - early + k * (eight + later / 8), n_bytes);
    size_t index[8];
    FX_UNROLL
    for (int i = 0; i < n / 2; i++)
        index[i] = word >> (first_bit + 2 * k * i) & ((FX_TCQ_STATES(k) << k) - 1);
#if FX_LANES == 1
    for (int i = 0; i < n / 2; i++) memcpy(v + 2 * i, pairs + index[i], 8);
#else
    FX_UNROLL
    for (int i = 0; i < n / FX_LANES; i++) v[i] = load_pairs(pairs, index + i * FX_LANES / 2);
#endif
}

/* x, negated in lane l if bit l of `bits` is set. */
FX_INLINE vf32 negate_lanes(vf32 x, uint32_t bits) {
    return as_f32(as_u32(x) ^ splat_u32(bits) >> lane_numbers() << 31);
}

FX_INLINE vf32 with_signs(vf32 x, const uint32_t signs[4], int i) {
    return negate_lanes(x, signs[i * FX_LANES / 32] >> i * FX_LANES % 32);
}

/* A pass of H within a vector. The product with 1 or -1 is exact, so only the sum is rounded. */
FX_INLINE vf32 butterfly(vf32 x, int h) {
    const vf32 sign = as_f32(as_u32(splat(1)) | lane_numbers() / h << 31);
    return h < FX_LANES ? fmadd(x, sign, exchange(x, h)) : x;
}

/* The passes of H between n vectors, within each `run` of them. */
FX_INLINE void mix_vectors(vf32 *v, int n, int run) {
    FX_UNROLL
    for (int pass = 0; pass < __builtin_ctz(n); pass++) {
        const int h = 1 << pass;
        if (h >= run) continue;
        FX_UNROLL
        for (int pair = 0; pair < n / 2; pair++) {
            const int i = pair + (pair & -h);
            const vf32 sum = v[i] + v[i + h], difference = v[i] - v[i + h];
            v[i] = sum, v[i + h] = difference;
        }
    }
}

/* Those passes within runs of that many values, then r and the signs. */
FX_INLINE void finish_hadamard(vf32 *v, int run, const uint32_t after[4]) {
    mix_vectors(v, GROUP_VECTORS, run / FX_LANES);
    FX_UNROLL
    for (int i = 0; i < GROUP_VECTORS; i++) v[i] *= with_signs(splat(FX_TCQ_R), after, i);
}

FX_INLINE void hadamard(vf32 *v, int run, const uint32_t before[4], const uint32_t after[4]) {
    FX_UNROLL
    for (int i = 0; i < GROUP_VECTORS; i++) {
        v[i] = with_signs(v[i], before, i);
        v[i] = butterfly(butterfly(butterfly(butterfly(v[i], 1), 2), 4), 8);
    }
    finish_hadamard(v, run, after);
}

FX_INLINE void rotate(vf32 *v) { hadamard(v, FX_TCQ_GROUP, fx_tcq_signs_a, fx_tcq_signs_b); }
FX_INLINE void unrotate(vf32 *v) { hadamard(v, FX_TCQ_GROUP, fx_tcq_signs_b, fx_tcq_signs_a); }

/* Vectors such as a cache's tokens may lie end to end across groups, and so fill runs of 32, 64 or
 * 128 values. The passes of H commute, so a reader can apply those between runs, after the signs by
 * which b differs from its first run. What remains of R^-1 keeps to each run: `unrotate_runs`. */
FX_INLINE int tcq_run(int64_t vector_size) {
    return 1 << __builtin_ctzll(vector_size | FX_TCQ_GROUP);
}

/* Vector i of x, with those signs. */
FX_INLINE vf32 with_signs_of_run(vf32 x, int run, int i) {
    return with_signs(with_signs(x, fx_tcq_signs_b, i), fx_tcq_signs_b, i % (run / FX_LANES));
}

FX_INLINE void transform_runs(float *group, int run, bool forwards) {
    uint32_t b[4];
    for (int i = 0; i < 4; i++) b[i] = fx_tcq_signs_b[i % (run / 32)];
    vf32 v[GROUP_VECTORS];
    load_group(group, v);
    hadamard(v, run, forwards ? fx_tcq_signs_a : b, forwards ? b : fx_tcq_signs_a);
    store_group(group, v);
}

FX_INLINE void rotate_runs(float *group, int run) { transform_runs(group, run, true); }
FX_INLINE void unrotate_runs(float *group, int run) { transform_runs(group, run, false); }

FX_INLINE float length(const vf32 *v) {
    enum { WARP = 32 / FX_LANES };
    vf32 w[WARP];
    FX_UNROLL
    for (int i = 0; i < WARP; i++) {
        const vf32 a = v[i], b = v[i + WARP], c = v[i + 2 * WARP], d = v[i + 3 * WARP];
        w[i] = a * a + b * b + c * c + d * d;
    }
    FX_UNROLL
    for (int pass = 0; pass < 5; pass++) {
        const int h = 16 >> pass;
        if (h < FX_LANES) w[0] += exchange(w[0], h);
        FX_UNROLL
        for (int i = 0; i < h / FX_LANES; i++) w[i] += w[i + h / FX_LANES];
    }
    return __builtin_sqrtf(first_lane(w[0]));
}

/* Turns x into y, and returns n. */
FX_INLINE float whiten(vf32 *v) {
    const float n = length(v), inverse = n > FX_TCQ_TINY ? 1 / n : 0;
    FX_UNROLL
    for (int i = 0; i < GROUP_VECTORS; i++) v[i] *= inverse;
    rotate(v);
    return n;
}

#endif
