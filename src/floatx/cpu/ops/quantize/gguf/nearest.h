/* Finds the entry of a grid that lies nearest to some values.
 *
 * Every entry is tried, so the result is the best that there is for the scale. An entry's cost is
 * the sum of the costs of its two halves, and there are few enough halves to tabulate. */
#ifndef FLOATX_GGUF_NEAREST_H
#define FLOATX_GGUF_NEAREST_H

#include "encoder.h"

#include "floatx/formats/gguf/grids.h"

enum { MAX_QUARTERS = 9, MAX_HALVES = 81 };

#ifdef __SANITIZE_ADDRESS__
#define UNROLL_WHOLE
#else
#define UNROLL_WHOLE _Pragma("GCC unroll 2048")
#endif

/* An entry has a digit for each value, which selects a level. The digits of each half make a
 * number, the first digit lowest, and the entry is first half + 256 * second half. */
typedef struct {
    const uint32_t *entries; /* rising */
    uint32_t n_entries;
    int entry_values, n_levels;
    uint64_t levels; /* one to a byte */
    float origin;    /* the byte that stands for zero */
} grid;

FX_INLINE float level(grid g, int digit) { return FX_MAGNITUDE(g.levels, digit) - g.origin; }

FX_INLINE void levels_of(grid g, vu32 entry, vf32 *out) {
    float levels[16] = {0};
    FX_UNROLL
    for (int k = 0; k < g.n_levels; k++) levels[k] = level(g, k);
    FX_UNROLL
    for (int h = 0; h < 2; h++) {
        vu32 digits = entry >> 8 * h & 255;
        FX_UNROLL
        for (int i = 0; i < g.entry_values / 2; i++, digits /= (uint32_t)g.n_levels)
            *out++ = lookup_f32(levels, digits % (uint32_t)g.n_levels);
    }
}

FX_INLINE vu32 index_of(grid g, vu32 entry) {
    vu32 index = splat_u32(0);
    for (uint32_t step = g.n_entries / 2; step; step /= 2) {
        const vmask past = less_i32((vi32)entry, (vi32)gather_u32(g.entries + step, index));
        index = choose_u32(past, index, index + step);
    }
    return index;
}

/* ---- The costs of halves ---- */

/* The values that an entry times `scale` is to match. */
typedef struct {
    const vf32 *x, *w;
    vf32 scale;
    vf32 flips; /* 1 where one of them has to take the wrong sign, and else 0 */
} target;

/* The cost of some values with their own signs, and what the cheapest wrong sign adds to it. */
typedef struct {
    vf32 plain, flip;
} cost;

FX_INLINE cost joined(cost a, cost b) { return (cost){a.plain + b.plain, minimum(a.flip, b.flip)}; }

FX_INLINE cost cost_of_digit(grid g, target t, int i, int digit) {
    const vf32 y = t.scale * level(g, digit), r = t.x[i] - y;
    return (cost){t.w[i] * r * r, 4 * t.flips * t.w[i] * t.x[i] * y};
}

/* A quarter of an entry is one digit of eight levels, or two of three. */
typedef struct {
    cost of[4][MAX_QUARTERS];
} quarters;

FX_INLINE uint32_t n_quarters(grid g) { return g.entry_values == 4 ? 8 : 9; }

FX_INLINE void tabulate_quarters(grid g, target t, quarters *out) {
    const int n = n_quarters(g);
    FX_UNROLL
    for (int q = 0; q < 4; q++) {
        FX_UNROLL
        for (int k = 0; k < n; k++)
            out->of[q][k] = g.entry_values == 4 ? cost_of_digit(g, t, q, k)
                                                : joined(cost_of_digit(g, t, 2 * q, k % 3),
                                                         cost_of_digit(g, t, 2 * q + 1, k / 3));
    }
}

FX_INLINE cost cost_of_half(grid g, const quarters *q, int h, uint32_t half) {
    return joined(q->of[2 * h][half % n_quarters(g)], q->of[2 * h + 1][half / n_quarters(g)]);
}

/* Costs are not negative, so they order as integers. A tag can ride in the lowest byte. */
FX_INLINE vi32 tagged(vf32 x, vu32 tag) { return (vi32)((as_u32(x) & ~255u) | tag); }
FX_INLINE vu32 tag_of(vf32 x) { return as_u32(x) & 255; }
FX_INLINE vi32 dearest(void) { return (vi32)splat_u32(INT32_MAX); }

/* ---- Grids of 256 entries: one at a time ---- */

/* The least cost with the values' own signs, and the least with `flips`, tagged with indices. */
FX_INLINE cost nearest_indices(grid g, target t) {
    const uint32_t n = n_quarters(g);
    quarters q;
    tabulate_quarters(g, t, &q);
    cost table[2][MAX_HALVES];
    for (int h = 0; h < 2; h++) {
        UNROLL_WHOLE
        for (uint32_t k = 0; k < n * n; k++) table[h][k] = cost_of_half(g, &q, h, k);
    }

    vi32 plain = dearest(), flipped = plain;
    vu32 index = splat_u32(0);
    for (uint32_t e = 0; e < g.n_entries; e++, index += 1) {
        const cost a = table[0][g.entries[e] % 256], b = table[1][g.entries[e] / 256];
        const vf32 sum = a.plain + b.plain;
        plain = minimum_i32(plain, tagged(sum, index));
        flipped = minimum_i32(flipped, tagged(sum + minimum(a.flip, b.flip), index));
    }
    return (cost){as_f32((vu32)plain), as_f32((vu32)flipped)};
}

/* ---- Larger grids: a run at a time ----
 *
 * Entries with the same second half form a run, of whose first halves only the cheapest matters.
 * The loop over entries is unrolled whole, which leaves of the grid just a `minimum` for each. Runs
 * are cut into pieces, so that the compiler can share the minima of pieces that recur.
 *
 * The loop selects and never branches, or Clang would take minutes to compile it. */

/* The least costs so far in a run, tagged with their first halves. */
typedef struct {
    vi32 piece, earlier_pieces, run;
    bool in_first_piece;
} least;

FX_INLINE void extend(least *l, vi32 half, bool same_run, bool same_piece) {
    const vi32 longer = minimum_i32(l->piece, half), earlier = l->earlier_pieces, run = l->run;
    l->in_first_piece = same_piece ? l->in_first_piece : !same_run;
    const vi32 piece = l->piece = same_piece ? longer : half;
    l->earlier_pieces = same_piece ? earlier : run;
    const vi32 all = minimum_i32(l->earlier_pieces, piece);
    l->run = l->in_first_piece ? piece : all;
}

/* A cost, and the halves that have it. The first is in its tag. */
typedef struct {
    vi32 cost;
    vf32 first;
    vu32 second;
} candidate;

FX_INLINE void keep_cheaper(candidate *best, candidate c, bool counts) {
    const candidate old = *best;
    const vmask better = less_i32(c.cost, old.cost);
    const candidate kept = {minimum_i32(c.cost, old.cost), choose(better, c.first, old.first),
                            choose_u32(better, c.second, old.second)};
    best->cost = counts ? kept.cost : old.cost;
    best->first = counts ? kept.first : old.first;
    best->second = counts ? kept.second : old.second;
}

typedef struct {
    vu32 entry;
    vf32 cost;
} match;

/* `may_flip` says whether to heed `t.flips`. */
FX_INLINE match nearest_entry(grid g, target t, bool may_flip) {
    const uint32_t n = n_quarters(g);
    quarters q;
    tabulate_quarters(g, t, &q);
    vi32 plain[MAX_HALVES], flipped[MAX_HALVES];
    UNROLL_WHOLE
    for (uint32_t a = 0; a < n * n; a++) {
        const cost half = cost_of_half(g, &q, 0, a);
        plain[a] = tagged(half.plain, splat_u32(a));
        if (may_flip) flipped[a] = tagged(half.plain + half.flip, splat_u32(a));
    }
    FX_KEEP_IN_MEMORY(plain);

    least without = {0}, with = {0};
    candidate best = {.cost = dearest()};
    UNROLL_WHOLE
    for (uint32_t e = 0; e < g.n_entries; e++) {
        const uint32_t last = g.entries[(e - 1) % g.n_entries],
                       next = g.entries[(e + 1) % g.n_entries];
        const uint32_t a = g.entries[e] % 256, b = g.entries[e] / 256;
        const bool same_run = b == last / 256, same_piece = same_run & (a / n == last % 256 / n);
        extend(&without, plain[a], same_run, same_piece);
        const cost second = cost_of_half(g, &q, 1, b);
        vf32 first = as_f32((vu32)without.run), sum = first;
        if (may_flip) { /* in the first half, or in the second */
            extend(&with, flipped[a], same_run, same_piece);
            const vf32 here = as_f32((vu32)with.run), there = first + second.flip;
            first = choose(less(here, there), here, first), sum = minimum(here, there);
        }
        const candidate c = {(vi32)as_u32(sum + second.plain), first, splat_u32(b)};
        keep_cheaper(&best, c, b != next / 256);
    }
    return (match){tag_of(best.first) + 256 * best.second, as_f32((vu32)best.cost)};
}

#endif
