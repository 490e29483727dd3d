/* The trellis encoder in float32, with lanes across the survivors.
 *
 * The forward pass keeps each step's 64 costs and no decisions, so a state takes three operations.
 * The walk back recomputes the 2^k candidates of each step along the one winning path. That is a
 * long chain of dependent instructions, so it runs inside the next group's forward pass, where it
 * is nearly free. Each row of costs that the walk has read is at once overwritten by that pass: the
 * history is filled upwards and downwards in turn, and its 32 KiB stay in the first-level cache. */
#include "formats/trellis.h"
#include "groups.h"

enum { COST_VECTORS = FX_TCQ_SURVIVORS / FX_LANES, LAST = FX_TCQ_GROUP - 1 };

/* Where a walk back stands. */
typedef struct {
    uint32_t bits; /* the string from the present state on; its low six bits are the survivor */
    float cost;    /* of that survivor */
} path;

typedef struct {
    _Alignas(64) float y[FX_TCQ_GROUP];
    float n;
    int64_t number;
    path end;
} group;

/* From M_t to M_{t+1}. */
FX_INLINE void step_forward(vf32 *costs, float y, const float *by_branch, int k) {
    vf32 hands[FX_MAX(COST_VECTORS, 8)];
    deal(costs, k, hands);
    FX_UNROLL
    for (int i = 0; i < COST_VECTORS; i++) {
        vf32 candidates[8];
        FX_UNROLL
        for (int p = 0; p < 1 << k; p++) {
            const vf32 e = splat(y) - load_f32(by_branch + p * FX_TCQ_SURVIVORS + i * FX_LANES);
            candidates[p] = fmadd(e, e, hands[p * FX_HAND(k) + i % FX_HAND(k)]);
        }
        FX_UNROLL
        for (int round = k - 1; round >= 0; round--) {
            FX_UNROLL
            for (int p = 0; p < 1 << round; p++)
                candidates[p] = minimum(candidates[p], candidates[p + (1 << round)]);
        }
        costs[i] = candidates[0];
    }
}

FX_INLINE path cheapest_end(const vf32 *costs) {
    vf32 least = costs[0];
    FX_UNROLL
    for (int i = 0; i < COST_VECTORS; i++) least = minimum(least, costs[i]);
    const float cost = least_of_lanes(least);
    uint64_t hits = 0;
    FX_UNROLL
    for (int i = 0; i < COST_VECTORS; i++)
        hits |= (uint64_t)mask_bits(equal_u32(as_u32(costs[i]), as_u32(splat(cost))))
                << i * FX_LANES;
    return (path){__builtin_ctzll(hits), cost};
}

/* Finds the lowest state that gave the path its cost, given y[t] and M_t, and returns its level. */
FX_INLINE float step_back(path *walk, float y, const float *costs, const float *levels, int k) {
    const uint32_t first = walk->bits << k;
    levels += first % FX_TCQ_STATES(k), costs += first % FX_TCQ_SURVIVORS;
    const unsigned p = __builtin_ctz(branches_costing(walk->cost, y, levels, costs, k));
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

FX_INLINE void finish_group(fx_tcq_job *job, const group *g, const float *chosen,
                            const uint8_t *string, int k) {
    memcpy(job->out + g->number * FX_TCQ_BYTES(k) + FX_TCQ_STRING, string,
           FX_TCQ_BYTES(k) - FX_TCQ_STRING);
    vf32 v[GROUP_VECTORS];
    load_group(chosen, v);
    const float m = length(v);
    fx_store_group_scale(job, g->number, job->options.alpha * (m > FX_TCQ_TINY ? g->n / m : g->n));
}

/* Walks back through `behind` and forward through `ahead`, over rows of the history that lie
 * `stride` floats apart. Either group may be NULL. */
FX_INLINE void sweep(fx_tcq_job *job, const group *behind, group *ahead, float *row,
                     ptrdiff_t stride, int k) {
    _Alignas(64) float chosen[FX_TCQ_GROUP];
    vf32 costs[COST_VECTORS] = {0};
    path walk = behind ? behind->end : (path){0};
    uint8_t string[16 * 3 + 2];
    string[16 * k] = (uint8_t)walk.bits, string[16 * k + 1] = 0;
    for (int t = 0; t < FX_TCQ_GROUP;) {
        for (const int end = t + 8; t < end; t++, row += stride) {
            if (behind)
                chosen[LAST - t] = step_back(&walk, behind->y[LAST - t], row, job->levels, k);
            if (!ahead) continue;
            FX_UNROLL
            for (int i = 0; i < COST_VECTORS; i++) store_f32(row + i * FX_LANES, costs[i]);
            step_forward(costs, ahead->y[t], job->by_branch, k);
        }
        memcpy(string + (FX_TCQ_GROUP - t) / 8 * k, &(uint32_t){walk.bits}, k);
    }
    if (ahead) ahead->end = cheapest_end(costs);
    if (behind) finish_group(job, behind, chosen, string, k);
}

FX_INLINE void encode_groups(fx_tcq_job *job, fx_group_source *source, int k) {
    _Alignas(64) float history[FX_TCQ_GROUP][FX_TCQ_SURVIVORS];
    float *const first_row[2] = {history[0], history[LAST]};
    const ptrdiff_t stride[2] = {FX_TCQ_SURVIVORS, -FX_TCQ_SURVIVORS};
    group groups[2];
    if (!take_group(source, &groups[0])) return;
    sweep(job, NULL, &groups[0], first_row[0], stride[0], k);
    int turn = 1;
    for (; take_group(source, &groups[turn]); turn ^= 1)
        sweep(job, &groups[!turn], &groups[turn], first_row[turn], stride[turn], k);
    sweep(job, &groups[!turn], NULL, first_row[turn], stride[turn], k);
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
