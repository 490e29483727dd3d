/* The trellis encoder with the float64 option. Lanes are 32 bits wide, so these are plain loops,
 * shaped for the compiler to vectorise. As in tcq_encode.c, the search keeps costs, not decisions.
 */
#include "groups.h"

enum { GROUP = FX_TCQ_GROUP, SURVIVORS = FX_TCQ_SURVIVORS };

static double length(const double *v) {
    double w[32];
    for (int l = 0; l < 32; l++)
        w[l] = v[l] * v[l] + v[l + 32] * v[l + 32] + v[l + 64] * v[l + 64] + v[l + 96] * v[l + 96];
    for (int h = 16; h; h /= 2)
        for (int l = 0; l < h; l++) w[l] += w[l + h];
    return __builtin_sqrt(w[0]);
}

FX_INLINE double sign(const uint32_t signs[4], int i) {
    return signs[i / 32] >> i % 32 & 1 ? -1 : 1;
}

static double whiten(const float *x, double *y) {
    for (int i = 0; i < GROUP; i++) y[i] = x[i];
    const double n = length(y), inverse = n > FX_TCQ_TINY ? 1 / n : 0;
    for (int i = 0; i < GROUP; i++) y[i] *= inverse * sign(fx_tcq_signs_a, i);
    FX_UNROLL
    for (int pass = 0; pass < 7; pass++) {
        const int h = 1 << pass;
        for (double *v = y; v < y + GROUP; v += 2 * h)
            for (int j = 0; j < h; j++) {
                const double sum = v[j] + v[j + h], difference = v[j] - v[j + h];
                v[j] = sum, v[j + h] = difference;
            }
    }
    for (int i = 0; i < GROUP; i++) y[i] *= FX_TCQ_R * sign(fx_tcq_signs_b, i);
    return n;
}

FX_INLINE double extended(double cost, double y, double level) {
    return (y - level) * (y - level) + cost;
}

FX_INLINE void step_forward(const double *restrict costs, double *restrict next, double y,
                            const double *restrict by_branch, int k) {
    const int hand = SURVIVORS >> k;
    for (int first = 0; first < SURVIVORS; first += hand) {
        _Pragma("GCC unroll 1") /* so that this is the loop to be vectorised */
            for (int i = 0; i < hand; i++) {
            double least = extended(costs[i << k], y, by_branch[first + i]);
            FX_UNROLL
            for (int p = 1; p < 1 << k; p++) {
                const double level = by_branch[p * SURVIVORS + first + i];
                const double cost = extended(costs[(i << k) + p], y, level);
                least = cost < least ? cost : least;
            }
            next[first + i] = least;
        }
    }
}

/* Writes the bit string, and replaces y by the levels that it picks. */
FX_INLINE void search(double *y, const float *levels, const double *by_branch, uint8_t *string,
                      int k) {
    _Alignas(64) double costs[GROUP + 1][SURVIVORS];
    memset(costs[0], 0, sizeof costs[0]);
    for (int t = 0; t < GROUP; t++) step_forward(costs[t], costs[t + 1], y[t], by_branch, k);

    uint32_t bits = 0;
    for (int h = 1; h < SURVIVORS; h++)
        if (costs[GROUP][h] < costs[GROUP][bits]) bits = h;
    string[16 * k] = (uint8_t)bits, string[16 * k + 1] = 0;
    for (int t = GROUP - 1; t >= 0; t--) {
        const double wanted = costs[t + 1][bits % SURVIVORS];
        bits <<= k;
        const double *before = costs[t] + bits % SURVIVORS;
        const float *level = levels + bits % FX_TCQ_STATES(k);
        unsigned hits = 0;
        for (int p = 0; p < 1 << k; p++)
            hits |= (extended(before[p], y[t], level[p]) == wanted) << p;
        bits |= __builtin_ctz(hits);
        y[t] = level[__builtin_ctz(hits)];
        if (t % 8 == 0) memcpy(string + t / 8 * k, &bits, k);
    }
}

void FX_KERNEL(fx_tcq_encode_float64_chunk)(void *context, int64_t chunk) {
    fx_tcq_job *job = context;
    const int k = job->options.k;
    _Alignas(64) double by_branch[FX_TCQ_STATES(3)], y[GROUP];
    for (int i = 0; i < FX_TCQ_STATES(3); i++) by_branch[i] = job->by_branch[i];

    fx_group_source source;
    fx_open_groups(&source, job, chunk);
    for (const float *x; (x = fx_next_group(&source));) {
        const double n = whiten(x, y);
        if (!__builtin_isfinite(n)) {
            fx_refuse_group(job, source.group);
            return;
        }
        uint8_t *string = job->out + source.group * FX_TCQ_BYTES(k) + FX_TCQ_STRING;
        if (k == 3)
            search(y, job->levels, by_branch, string, 3);
        else
            search(y, job->levels, by_branch, string, 2);
        const double m = length(y), d = job->options.alpha * (m > FX_TCQ_TINY ? n / m : n);
        fx_store_group_scale(job, source.group, (float)d);
    }
}
