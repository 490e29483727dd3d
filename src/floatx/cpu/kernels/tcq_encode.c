/* The trellis encoder in float32, with lanes across the survivors.
 *
 * The forward pass keeps each step's 64 costs and no decisions, so a state takes three operations.
 * The walk back recomputes the 2^k candidates of each step along the one winning path. That is a
 * long chain of dependent instructions, so it runs inside the next group's forward pass, where it
 * is nearly free. Each row of costs that the walk has read is at once overwritten by that pass: the
 * history is filled upwards and downwards in turn, and its 32 KiB stay in the first-level cache. */
#include "tcq_group.h"
#include "tcq_source.h"

enum { COST_VECTORS = FX_TCQ_SURVIVORS / FX_LANES, LAST = FX_TCQ_GROUP - 1 };

typedef struct {
    _Alignas(64) float y[FX_TCQ_GROUP];
    float n;
    int64_t number;
} group;

/* Where a walk back stands. */
typedef struct {
    uint32_t bits; /* the string from the present state on; its low six bits are the survivor */
    float cost;    /* of that survivor */
} path;

/* From M_t to M_{t+1}. */
FX_INLINE void step_forward(vf32 *costs, float y, const float *by_branch, int k) {
    vf32 hands[FX_MAX(COST_VECTORS, 8)];
    deal(costs, k, hands);
    FOR_VECTORS(i, COST_VECTORS) {
        vf32 candidates[8];
        FX_UNROLL
        for (int p = 0; p < 1 << k; p++) {
            const vf32 e = splat(y) - load_f32(by_branch + p * FX_TCQ_SURVIVORS + i * FX_LANES);
            candidates[p] = fmadd(e, e, hands[p * FX_HAND(k) + i % FX_HAND(k)]);
        }
        FX_UNROLL
        for (int p = (1 << k) - 1; p > 0; p--)
            candidates[(p - 1) / 2] = minimum(candidates[p], candidates[(p - 1) / 2]);
        costs[i] = candidates[0];
    }
}

FX_INLINE path cheapest_end(const vf32 *costs) {
    vf32 least = costs[0];
    FOR_VECTORS(i, COST_VECTORS) least = minimum(least, costs[i]);
    const float cost = least_of_lanes(least);
    uint64_t hits = 0;
    FOR_VECTORS(i, COST_VECTORS)
        hits |= (uint64_t)mask_bits(equal_u32(as_u32(costs[i]), as_u32(splat(cost))))
                << i * FX_LANES;
    return (path){__builtin_ctzll(hits), cost};
}

/* Finds the lowest state that gave the path its cost, given y[t] and M_t, and returns its level.
 * One of the first 2^k lanes always matches, so any further ones do not matter. */
FX_INLINE float step_back(path *walk, float y, const float *costs, const float *levels, int k) {
    const uint32_t first = walk->bits << k;
    levels += first % FX_TCQ_STATES(k), costs += first % FX_TCQ_SURVIVORS;
    unsigned hits = 0;
    FOR_VECTORS(i, FX_CEIL_DIV(1 << k, FX_LANES)) {
        const vf32 e = splat(y) - load_f32(levels + i * FX_LANES);
        const vf32 cost = fmadd(e, e, load_f32(costs + i * FX_LANES));
        hits |= mask_bits(equal_u32(as_u32(cost), as_u32(splat(walk->cost)))) << i * FX_LANES;
    }
    const int p = __builtin_ctz(hits);
    *walk = (path){first | p, costs[p]};
    return levels[p];
}

/* Whitens the next group into `g`, if there is one that can be searched. */
static bool take_group(fx_group_source *source, group *g) {
    const float *x = fx_next_group(source);
    if (!x) return false;
    vf32 v[GROUP_VECTORS];
    load_group(x, v);
    g->n = whiten(v), g->number = source->group;
    store_group(g->y, v);
    if (__builtin_isfinite(g->n)) return true;
    fx_refuse_group(source->job, g->number);
    return false;
}

static void finish_group(fx_tcq_job *job, const group *g, const float *chosen) {
    vf32 v[GROUP_VECTORS];
    load_group(chosen, v);
    const float m = length(v);
    fx_store_group_scale(job, g->number, job->options.alpha * (m > FX_TCQ_TINY ? g->n / m : g->n));
}

FX_INLINE void encode_groups(fx_tcq_job *job, fx_group_source *source, int k) {
    _Alignas(64) float history[FX_TCQ_GROUP * FX_TCQ_SURVIVORS + FX_LANES], chosen[FX_TCQ_GROUP];
    store_f32(history + FX_TCQ_GROUP * FX_TCQ_SURVIVORS, splat(0));
    group groups[2];
    path walk = {0};
    bool walking = false;
    for (int turn = 0;; turn ^= 1) {
        const group *ahead = &groups[turn], *behind = &groups[!turn];
        const bool searching = take_group(source, &groups[turn]);
        if (!searching && !walking) return;

        uint8_t *string = NULL;
        if (walking) {
            string = job->out + behind->number * FX_TCQ_BYTES(k) + FX_TCQ_STRING;
            string[16 * k] = (uint8_t)walk.bits, string[16 * k + 1] = 0;
        }
        vf32 costs[COST_VECTORS] = {0};
        for (int t = 0; t < FX_TCQ_GROUP; t++) {
            float *row = history + (turn ? LAST - t : t) * FX_TCQ_SURVIVORS;
            if (walking) {
                const int back = LAST - t;
                chosen[back] = step_back(&walk, behind->y[back], row, job->levels, k);
                if (back % 8 == 0) memcpy(string + back / 8 * k, &(uint32_t){walk.bits}, k);
            }
            if (searching) {
                FOR_VECTORS(i, COST_VECTORS) store_f32(row + i * FX_LANES, costs[i]);
                step_forward(costs, ahead->y[t], job->by_branch, k);
            }
        }
        if (walking) finish_group(job, behind, chosen);
        if (!searching) return;
        walk = cheapest_end(costs), walking = true;
    }
}

void FX_KERNEL(fx_tcq_encode_chunk)(void *context, int64_t chunk) {
    fx_tcq_job *job = context;
    fx_group_source source;
    fx_open_groups(&source, job, chunk);
    if (job->options.k == 3)
        encode_groups(job, &source, 3);
    else
        encode_groups(job, &source, 2);
}
