/* The alphabets of IQ2_XXS and IQ3_XXS. Eight values take their magnitudes from one or two entries
 * of a grid, and an even number of them is negative.
 *
 * Every entry is tried, so the result is the best that there is for the scale. An entry's cost is
 * the sum of the costs of its two halves, and there are few enough halves to tabulate. Where an
 * odd number of values is negative, one must take the wrong sign, in whichever half that is
 * cheaper.
 *
 * A value's code is its entry's index, and below that its sign. */
#include "encoder.h"

#include "floatx/formats/gguf/grids.h"

enum { ENTRIES = 256, MAX_HALVES = 81 };

typedef struct {
    const uint32_t *words;
    int entry_values, n_magnitudes;
    uint64_t magnitudes; /* one to a byte */
    const uint8_t (*halves)[2];
} grid;

/* The cost of some values with their own signs, and what the cheapest wrong sign adds to it. */
typedef struct {
    vf32 plain, flip;
} cost;

/* The costs of all choices of magnitudes for two runs of values; the first is the high digit. */
FX_INLINE void combine(const cost *first, const cost *second, int n, cost *out) {
    for (int a = 0; a < n; a++) {
        FX_UNROLL
        for (int b = 0; b < n; b++)
            out[a * n + b] =
                (cost){first[a].plain + second[b].plain, minimum(first[a].flip, second[b].flip)};
    }
}

FX_INLINE void tabulate_pair(grid g, const vf32 *x, const vf32 *w, vf32 scale, cost *out) {
    cost single[2][8];
    for (int i = 0; i < 2; i++) {
        const vf32 magnitude = absolute(x[i]), flip = 4 * w[i] * magnitude;
        FX_UNROLL
        for (int k = 0; k < g.n_magnitudes; k++) {
            const vf32 y = scale * (float)FX_MAGNITUDE(g.magnitudes, k), r = magnitude - y;
            single[i][k] = (cost){w[i] * r * r, flip * y};
        }
    }
    combine(single[0], single[1], g.n_magnitudes, out);
}

FX_INLINE void tabulate_half(grid g, const vf32 *x, const vf32 *w, vf32 scale, cost *out) {
    if (g.entry_values == 4) return tabulate_pair(g, x, w, scale, out);
    cost pairs[2][9];
    for (int i = 0; i < 2; i++) tabulate_pair(g, x + 2 * i, w + 2 * i, scale, pairs[i]);
    combine(pairs[0], pairs[1], 9, out);
}

/* Costs are not negative, so they order as integers. An index rides in the lowest byte. */
FX_INLINE vi32 cheaper(vi32 best, vf32 candidate, vu32 index) {
    return minimum_i32(best, (vi32)((as_u32(candidate) & ~255u) | index));
}

/* The best entry with the values' own signs, and the best with one wrong sign. */
FX_INLINE cost best_entries(grid g, const vf32 *x, const vf32 *w, vf32 scale) {
    cost table[2][MAX_HALVES];
    for (int h = 0, i = 0; h < 2; h++, i += g.entry_values / 2)
        tabulate_half(g, x + i, w + i, scale, table[h]);

    vi32 plain = (vi32)splat_u32(INT32_MAX), flipped = plain;
    vu32 index = splat_u32(0);
    for (int e = 0; e < ENTRIES; e++, index += 1) {
        const cost a = table[0][g.halves[e][0]], b = table[1][g.halves[e][1]];
        const vf32 sum = a.plain + b.plain;
        plain = cheaper(plain, sum, index);
        flipped = cheaper(flipped, sum + minimum(a.flip, b.flip), index);
    }
    return (cost){as_f32((vu32)plain), as_f32((vu32)flipped)};
}

/* The indices of the entries that hold the first four values and the last four. */
FX_INLINE void best_indices(grid g, const vf32 *x, const vf32 *w, vf32 scale, vmask odd,
                            vu32 index[2]) {
    const cost a = best_entries(g, x, w, scale);
    if (g.entry_values == 8) {
        index[0] = index[1] = as_u32(choose(odd, a.flip, a.plain)) & 255;
        return;
    }
    const cost b = best_entries(g, x + 4, w + 4, scale);
    const vmask flip_first = less(a.flip + b.plain, a.plain + b.flip);
    index[0] = as_u32(choose(odd, choose(flip_first, a.flip, a.plain), a.plain)) & 255;
    index[1] = as_u32(choose(odd, choose(flip_first, b.plain, b.flip), b.plain)) & 255;
}

FX_INLINE void round_eight(grid g, const vf32 *x, const vf32 *w, vf32 scale, fx_sums *sums,
                           vu32 *codes) {
    vu32 signs = splat_u32(0), index[2], quads[2];
    for (int i = 0; i < 8; i++) signs ^= as_u32(x[i]);
    const vmask odd = less_i32((vi32)signs, (vi32)splat_u32(0));
    best_indices(g, x, w, scale, odd, index);
    for (uint32_t h = 0; h < 2; h++)
        quads[h] = gather_u32(g.words, g.entry_values == 8 ? 2 * index[h] + h : index[h]);

    vf32 magnitudes[8];
    vi32 cheapest = (vi32)splat_u32(INT32_MAX);
    for (uint32_t i = 0; i < 8; i++) {
        magnitudes[i] = to_f32((vi32)(quads[i / 4] >> i % 4 * 8 & 255));
        cheapest = cheaper(cheapest, w[i] * absolute(x[i]) * magnitudes[i], splat_u32(i));
    }
    const vu32 wrong = choose_u32(odd, 1u << ((vu32)cheapest & 7), splat_u32(0));

    for (int i = 0; i < 8; i++) {
        const vu32 negative = as_u32(x[i]) >> 31 ^ (wrong >> i & 1);
        const vf32 v = as_f32(as_u32(magnitudes[i]) | negative << 31);
        fx_add_value(sums, w[i], v, fmadd(-scale, v, x[i]));
        if (codes) codes[i] = index[i / 4] << 1 | negative;
    }
}

/* Levels are the grid's bytes times `unit`. The scale is not negative. */
FX_INLINE fx_sums round_to_grid(grid g, float unit, fx_sub_block sub, vf32 scale, vu32 *codes) {
    fx_sums sums = {0};
    for (int i = 0; i < sub.n; i += 8)
        round_eight(g, sub.x + i, sub.w + i, scale * unit, &sums, codes ? codes + i : NULL);
    return (fx_sums){sums.rr, sums.rv * unit, sums.vv * (unit * unit), sums.v * unit};
}

#define BASE_3(octal) \
    (((octal) >> 9 & 7) * 27 + ((octal) >> 6 & 7) * 9 + ((octal) >> 3 & 7) * 3 + ((octal) & 7))
#define IQ2_HALVES(digits) {BASE_3(0##digits >> 12), BASE_3(0##digits)},
#define IQ3_HALVES(digits) {0##digits >> 6, 0##digits & 63},
static const uint8_t iq2_halves[ENTRIES][2] = {FX_IQ2_XXS_ENTRIES(IQ2_HALVES)};
static const uint8_t iq3_halves[ENTRIES][2] = {FX_IQ3_XXS_ENTRIES(IQ3_HALVES)};

static fx_sums round_to_iq2_xxs(const fx_alphabet *alphabet, fx_sub_block sub, const fx_line *line,
                                vu32 *codes) {
    (void)alphabet;
    const grid g = {fx_iq2_xxs_grid, 8, 3, FX_IQ2_MAGNITUDES, iq2_halves};
    return round_to_grid(g, 0.125f, sub, line->scale, codes);
}

static fx_sums round_to_iq3_xxs(const fx_alphabet *alphabet, fx_sub_block sub, const fx_line *line,
                                vu32 *codes) {
    (void)alphabet;
    const grid g = {fx_iq3_xxs_grid, 4, 8, FX_IQ3_XXS_MAGNITUDES, iq3_halves};
    return round_to_grid(g, 0.25f, sub, line->scale, codes);
}

const fx_alphabet FX_ALPHABET(iq2_xxs) = {round_to_iq2_xxs, -43 * 0.125f, 43 * 0.125f, 0, NULL};
const fx_alphabet FX_ALPHABET(iq3_xxs) = {round_to_iq3_xxs, -62 * 0.25f, 62 * 0.25f, 0, NULL};
