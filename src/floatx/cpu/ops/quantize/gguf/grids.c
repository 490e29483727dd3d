/* The alphabets of IQ1_S to IQ3_S, in which eight values take their levels from one or two entries
 * of a grid (nearest.h). They differ in the grid, and in what is stored beside its indices.
 *
 * A value's code is its entry's index, and below that its sign. */
#include "nearest.h"

/* ---- The grids ---- */

#define PAIR(base, octal) (((octal) >> 3 & 7) + ((octal) & 7) * base)
#define FOUR(octal) (PAIR(3, (octal) >> 6) + 9 * PAIR(3, octal))
#define OF_EIGHT(digits) FOUR(0##digits >> 12) + 256 * FOUR(0##digits),
#define OF_FOUR(digits) PAIR(8, 0##digits >> 6) + 256 * PAIR(8, 0##digits),
#define OF_LOW(low, high) OF_FOUR(low)
#define OF_HIGH(low, high) OF_FOUR(high)

#define GRID(name, entry_values, n_levels, levels, origin, ...) \
    static const uint32_t name##_entries[] = {__VA_ARGS__};     \
    static const grid name = {                                  \
        name##_entries, sizeof name##_entries / 4, entry_values, n_levels, levels, origin};

// clang-format off
GRID(iq1,     8, 3, FX_IQ1_MAGNITUDES,     9, FX_IQ1_ENTRIES(OF_EIGHT))
GRID(iq2_xxs, 8, 3, FX_IQ2_MAGNITUDES,     0, FX_IQ2_XXS_ENTRIES(OF_EIGHT))
GRID(iq2_xs,  8, 3, FX_IQ2_MAGNITUDES,     0, FX_IQ2_XS_ENTRIES(OF_EIGHT))
GRID(iq2_s,   8, 3, FX_IQ2_MAGNITUDES,     0, FX_IQ2_S_ENTRIES(OF_EIGHT))
GRID(iq3_xxs, 4, 8, FX_IQ3_XXS_MAGNITUDES, 0, FX_IQ3_XXS_ENTRIES(OF_FOUR))
GRID(iq3_s,   4, 8, FX_IQ3_S_MAGNITUDES,   0, FX_IQ3_S_ENTRIES(OF_LOW) FX_IQ3_S_ENTRIES(OF_HIGH))
// clang-format on

/* ---- Rules for eight values ---- */

typedef struct {
    const vf32 *x, *w;
    vf32 scale, lift;
} eight;

typedef struct {
    vu32 entries[2];
    vu32 signs; /* a bit for each value */
    vf32 v[8];  /* levels, with their signs and lift */
} rounded;

FX_INLINE void magnitudes_of(eight e, vf32 *out) {
    for (int i = 0; i < 8; i++) out[i] = absolute(e.x[i]);
}

/* Gives levels the signs of their values, but for those that have a bit in `wrong`. */
FX_INLINE void take_signs(eight e, vu32 wrong, rounded *out) {
    out->signs = wrong;
    for (int i = 0; i < 8; i++) {
        out->signs ^= as_u32(e.x[i]) >> 31 << i;
        out->v[i] = as_f32(as_u32(out->v[i]) | out->signs >> i << 31);
    }
}

/* Each value has a sign. */
FX_INLINE void free_signs(grid g, eight e, rounded *out) {
    vf32 x[8];
    magnitudes_of(e, x);
    for (int i = 0; i < 8; i += g.entry_values) {
        const target t = {.x = x + i, .w = e.w + i, .scale = e.scale};
        out->entries[i / 4] = nearest_entry(g, t, false).entry;
        levels_of(g, out->entries[i / 4], out->v + i);
    }
    take_signs(e, splat_u32(0), out);
}

/* The entries for eight magnitudes, where a flip goes to whichever it costs less. */
FX_INLINE void entries_with_flip(grid g, target t, vu32 *out) {
    if (g.n_entries > 256) {
        out[0] = nearest_entry(g, t, true).entry;
    } else if (g.entry_values == 8) {
        out[0] = gather_u32(g.entries, tag_of(nearest_indices(g, t).flip));
    } else {
        const cost a = nearest_indices(g, t);
        const cost b = nearest_indices(g, (target){t.x + 4, t.w + 4, t.scale, t.flips});
        const vmask flip_first = less(a.flip + b.plain, a.plain + b.flip);
        out[0] = gather_u32(g.entries, tag_of(choose(flip_first, a.flip, a.plain)));
        out[1] = gather_u32(g.entries, tag_of(choose(flip_first, b.plain, b.flip)));
    }
}

/* An even number of signs is negative. Where that is not so of the values, one has to flip. */
FX_INLINE void even_signs(grid g, eight e, rounded *out) {
    vf32 x[8];
    magnitudes_of(e, x);
    vu32 odd = splat_u32(0);
    for (int i = 0; i < 8; i++) odd ^= as_u32(e.x[i]) >> 31;
    entries_with_flip(g, (target){x, e.w, e.scale, to_f32((vi32)odd)}, out->entries);
    for (int i = 0; i < 8; i += g.entry_values) levels_of(g, out->entries[i / 4], out->v + i);

    vi32 cheapest = dearest();
    for (uint32_t i = 0; i < 8; i++)
        cheapest = minimum_i32(cheapest, tagged(e.w[i] * x[i] * out->v[i], splat_u32(i)));
    take_signs(e, odd << ((vu32)cheapest & 7), out);
}

/* IQ1's levels have signs of their own. They are -9, -1 and 7, or those with this lift. */
#define IQ1_LIFT 2

/* Not inlined, as it is long and has three callers. */
static match nearest_to_iq1(const eight *e, vf32 lift) {
    vf32 x[8];
    for (int i = 0; i < 8; i++) x[i] = fmadd(-e->scale, lift, e->x[i]);
    return nearest_entry(iq1, (target){.x = x, .w = e->w, .scale = e->scale}, false);
}

/* All eight signs say the same: they are set where there is no lift. */
FX_INLINE void take_lift(grid g, vu32 entry, vf32 lift, rounded *out) {
    out->entries[0] = entry;
    out->signs = choose_u32(less(splat(0), lift), splat_u32(0), splat_u32(255));
    levels_of(g, entry, out->v);
    for (int i = 0; i < 8; i++) out->v[i] += lift;
}

/* The lift is the sub-block's. */
FX_INLINE void shared_lift(grid g, eight e, rounded *out) {
    take_lift(g, nearest_to_iq1(&e, e.lift).entry, e.lift, out);
}

/* The eight choose their lift. */
FX_INLINE void own_lift(grid g, eight e, rounded *out) {
    const match low = nearest_to_iq1(&e, splat(0)), high = nearest_to_iq1(&e, splat(IQ1_LIFT));
    const vmask lifted = less(high.cost, low.cost);
    take_lift(g, choose_u32(lifted, high.entry, low.entry),
              choose(lifted, splat(IQ1_LIFT), splat(0)), out);
}

/* ---- Alphabets. Their levels are a grid's times `unit`. With signs, no scale is negative. ---- */

FX_INLINE void add_eight(eight e, const rounded *r, fx_sums *sums) {
    for (int i = 0; i < 8; i++)
        fx_add_value(sums, e.w[i], r->v[i], fmadd(-e.scale, r->v[i], e.x[i]));
}

FX_INLINE void store_codes(grid g, const rounded *r, vu32 *codes) {
    for (int first = 0; first < 8; first += g.entry_values) {
        const vu32 index = index_of(g, r->entries[first / 4]);
        for (int i = first; i < first + g.entry_values; i++)
            codes[i] = index << 1 | (r->signs >> i & 1);
    }
}

/* The eight from `first`, as earlier errors would have them if they needed no rounding. */
static const vf32 *aim_eight(fx_sub_block sub, int first, vf32 *out) {
    for (int i = first; i < first + 8; i++) {
        out[i - first] = fx_aim(sub.coupling, i, sub.x[i]);
        sub.coupling->errors[i] = sub.x[i] - out[i - first];
    }
    return out;
}

FX_INLINE void add_errors(eight e, const rounded *r, vf32 *errors) {
    for (int i = 0; i < 8; i++) errors[i] += fmadd(-e.scale, r->v[i], e.x[i]);
}

#define ALPHABET(name, g, rule, unit, lowest, highest, lift_)                                   \
    static fx_sums round_to_##name(const fx_alphabet *alphabet, fx_sub_block sub,               \
                                   const fx_line *line, vu32 *codes) {                          \
        (void)alphabet;                                                                         \
        fx_sums sums = {0};                                                                     \
        for (int i = 0; i < sub.n; i += 8) {                                                    \
            vf32 aimed[8];                                                                      \
            const vf32 *x = sub.coupling ? aim_eight(sub, i, aimed) : sub.x + i;                \
            const eight e = {x, sub.w + i, line->scale * unit, line->lift / unit};              \
            rounded r;                                                                          \
            rule(g, e, &r);                                                                     \
            if (sub.coupling) add_errors(e, &r, sub.coupling->errors + i);                      \
            if (codes)                                                                          \
                store_codes(g, &r, codes + i);                                                  \
            else                                                                                \
                add_eight(e, &r, &sums);                                                        \
        }                                                                                       \
        return (fx_sums){sums.rr, sums.rv * unit, sums.vv * (unit * unit), sums.v * unit};      \
    }                                                                                           \
    const fx_alphabet FX_ALPHABET(name) = {round_to_##name, 8,   lowest * unit, highest * unit, \
                                           lift_ * unit,    NULL};

// clang-format off
/*       name     grid     rule         unit    levels   lift */
ALPHABET(iq1_s,   iq1,     shared_lift, 0.125f, -9,  7,  IQ1_LIFT)
ALPHABET(iq1_m,   iq1,     own_lift,    0.125f, -9,  9,  0)
ALPHABET(iq2_xxs, iq2_xxs, even_signs,  0.125f, -43, 43, 0)
ALPHABET(iq2_xs,  iq2_xs,  even_signs,  0.125f, -43, 43, 0)
ALPHABET(iq2_s,   iq2_s,   free_signs,  0.125f, -43, 43, 0)
ALPHABET(iq3_xxs, iq3_xxs, even_signs,  0.25f,  -62, 62, 0)
ALPHABET(iq3_s,   iq3_s,   free_signs,  1.0f,   -15, 15, 0)
// clang-format on
