/* The shuffles that the trellis kernels need beyond the lane vocabulary. Every int argument must be
 * known at compile time.
 *
 *     exchange(x, h)            lane l gets x[l ^ h], for a power of two h below FX_LANES
 *     load_pairs(table, index)  the 8-byte entries that FX_LANES / 2 indices name; vectors only
 *     deal(costs, k, hands)     deals 64 costs into 2^k hands of FX_HAND(k) vectors each: entry i
 *                               of hand p is costs[(i * 2^k + p) % 64]
 */
#ifndef FLOATX_TCQ_LANES_H
#define FLOATX_TCQ_LANES_H

#include "simd.h"

/* Unrolling keeps a group in registers and makes its signs constants. Single lanes are too many. */
#if FX_LANES == 1
#undef FX_UNROLL
#define FX_UNROLL
#endif

#define FX_HAND(k) FX_CEIL_DIV(64 >> (k), FX_LANES)

#if FX_LANES == 16

FX_INLINE vf32 exchange(vf32 x, int h) {
    if (h == 1) return _mm512_permute_ps(x, 0xB1);
    if (h == 2) return _mm512_permute_ps(x, 0x4E);
    return h == 4 ? _mm512_shuffle_f32x4(x, x, 0xB1) : _mm512_shuffle_f32x4(x, x, 0x4E);
}
/* In halves, as Zen 4 loads and merges those at twice the rate. */
FX_INLINE vf32 load_pairs(const double *table, const size_t *index) {
    __m256d halves[2];
    FX_UNROLL
    for (int h = 0; h < 2; h++, index += 4) {
        halves[h] = _mm256_broadcast_sd(table + index[0]);
        FX_UNROLL
        for (int i = 1; i < 4; i++)
            halves[h] =
                _mm256_mask_broadcastsd_pd(halves[h], 1 << i, _mm_load_sd(table + index[i]));
    }
    return (vf32)_mm512_insertf64x4(_mm512_castpd256_pd512(halves[0]), halves[1], 1);
}
FX_INLINE vf32 every_nth(vf32 a, vf32 b, int n, int first) {
    return _mm512_permutex2var_ps(a, raw(lane_numbers() * n + first), b);
}
FX_INLINE void deal(const vf32 *costs, int k, vf32 *hands) {
    FX_UNROLL
    for (int odd = 0; odd < 2; odd++) {
        const vf32 low = every_nth(costs[0], costs[1], 2, odd);
        const vf32 high = every_nth(costs[2], costs[3], 2, odd);
        FX_UNROLL
        for (int p = odd; p < 1 << k; p += 2) hands[p] = every_nth(low, high, 1 << (k - 1), p / 2);
    }
}

#elif FX_LANES > 1

#if FX_LANES == 8
FX_INLINE vf32 exchange(vf32 x, int h) {
    if (h == 1) return _mm256_permute_ps(x, 0xB1);
    return h == 2 ? _mm256_permute_ps(x, 0x4E) : _mm256_permute2f128_ps(x, x, 1);
}
FX_INLINE vf32 load_pairs(const double *table, const size_t *index) {
    __m256d pairs = _mm256_broadcast_sd(table + index[0]);
    pairs = _mm256_blend_pd(pairs, _mm256_broadcast_sd(table + index[1]), 2);
    pairs = _mm256_blend_pd(pairs, _mm256_broadcast_sd(table + index[2]), 4);
    return (vf32)_mm256_blend_pd(pairs, _mm256_broadcast_sd(table + index[3]), 8);
}
FX_INLINE vf32 even_in_windows(vf32 a, vf32 b) { return _mm256_shuffle_ps(a, b, 0x88); }
FX_INLINE vf32 odd_in_windows(vf32 a, vf32 b) { return _mm256_shuffle_ps(a, b, 0xDD); }
/* Window w of `a` and `b`, side by side. */
FX_INLINE vf32 join_windows(vf32 a, vf32 b, int w) {
    return w ? _mm256_permute2f128_ps(a, b, 0x31) : _mm256_permute2f128_ps(a, b, 0x20);
}
#else
FX_INLINE vf32 exchange(vf32 x, int h) { return h == 1 ? vrev64q_f32(x) : vextq_f32(x, x, 2); }
FX_INLINE vf32 load_pairs(const double *table, const size_t *index) {
    return (vf32)(float64x2_t){table[index[0]], table[index[1]]};
}
FX_INLINE vf32 even_in_windows(vf32 a, vf32 b) { return vuzp1q_f32(a, b); }
FX_INLINE vf32 odd_in_windows(vf32 a, vf32 b) { return vuzp2q_f32(a, b); }
#endif

/* k rounds of unzipping, within windows of four lanes. With two windows, the second is first given
 * the costs that lie four entries further on in each hand. */
FX_INLINE void deal(const vf32 *costs, int k, vf32 *hands) {
    const int n = 1 << k;
    FX_UNROLL
    for (int part = 0; part < FX_HAND(k); part++, costs += n) {
        vf32 v[8], next[8];
        FX_UNROLL
        for (int i = 0; i < n; i++) {
#if FX_LANES == 8
            v[i] = join_windows(costs[i / 2], costs[(n + i) / 2], i % 2);
#else
            v[i] = costs[i];
#endif
        }
        FX_UNROLL
        for (int round = 0; round < k; round++) {
            FX_UNROLL
            for (int i = 0; i < n / 2; i++) {
                next[i] = even_in_windows(v[2 * i], v[2 * i + 1]);
                next[n / 2 + i] = odd_in_windows(v[2 * i], v[2 * i + 1]);
            }
            FX_UNROLL
            for (int i = 0; i < n; i++) v[i] = next[i];
        }
        FX_UNROLL
        for (int p = 0; p < n; p++) hands[p * FX_HAND(k) + part] = v[p];
    }
}

#else

FX_INLINE vf32 exchange(vf32 x, int h) { return (void)h, x; }
FX_INLINE void deal(const vf32 *costs, int k, vf32 *hands) {
    for (int g = 0; g < 64; g++) hands[g % (1 << k) * FX_HAND(k) + (g >> k)] = costs[g];
}

#endif

/* Bit p < 2^k is set where costs[p] + (y - levels[p])^2, fused, is `cost`. On x86 the vectors are
 * no wider than that, as latency matters here and wider ones would straddle cache lines. */
FX_INLINE unsigned branches_costing(float cost, float y, const float *levels, const float *costs,
                                    int k) {
#if FX_LANES >= 8
    if (k == 2) {
        const __m128 e = _mm_set1_ps(y) - _mm_loadu_ps(levels);
        const __m128 sum = _mm_fmadd_ps(e, e, _mm_loadu_ps(costs));
        return _mm_movemask_ps((__m128)_mm_cmpeq_epi32((__m128i)sum, (__m128i)_mm_set1_ps(cost)));
    }
    const __m256 e = _mm256_set1_ps(y) - _mm256_loadu_ps(levels);
    const __m256 sum = _mm256_fmadd_ps(e, e, _mm256_loadu_ps(costs));
    return _mm256_movemask_ps(
        (__m256)_mm256_cmpeq_epi32((__m256i)sum, (__m256i)_mm256_set1_ps(cost)));
#else
    unsigned hits = 0;
    for (int p = 0; p < 1 << k; p += FX_LANES) {
        const vf32 e = splat(y) - load_f32(levels + p), sum = fmadd(e, e, load_f32(costs + p));
        hits |= mask_bits(equal_u32(as_u32(sum), as_u32(splat(cost)))) << p;
    }
    return hits;
#endif
}

#endif
