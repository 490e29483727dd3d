/* Each product keeps a few rows of sums in registers. The panel's form and the number of rows are
 * constants in its loops. */
#include "products.h"

#include "simd/transpose.h"

enum {
    ROWS = 4,      /* that share each load from the panel */
    MOST_SUMS = 4, /* vectors, for each of them */
};

/* AVX2 has half the registers of the others. */
FX_INLINE int sums_for(int rows) { return FX_LANES == 8 && rows > 2 ? 2 : MOST_SUMS; }

#define FOR_EACH(i, n) \
    FX_UNROLL          \
    for (int i = 0; i < (n); i++)
#define ROLLED _Pragma("GCC unroll 1")

FX_INLINE void add_product(vf32 *sum, vf32 a, vf32 b) { *sum = multiply_add(a, b, *sum); }

/* Of the items `item`, item + stride and so on, as many as there are sums for. */
FX_INLINE void score_items(const float *query, int64_t step, int rows, const token_panel *panel,
                           token_form form, int64_t item, int stride,
                           vf32 lanes[ROWS][PANEL_TOKENS]) {
    const int at_once = tokens_at_once(form), n_sums = sums_for(rows);
    const int64_t width = width_of(panel, form);
    vf32 sums[ROWS][MOST_SUMS] = {0};
    prefetch_next(panel, form, item * at_once * panel->token_bytes, n_sums * panel->token_bytes);
    ROLLED
    for (int64_t unit = 0; unit < width / unit_of(form); unit++) {
        FOR_EACH(v, unit_of(form) / FX_LANES) {
            vf32 keys[MOST_SUMS];
            FOR_EACH(j, n_sums / at_once)
                load_tokens(panel, form, item + j * stride, unit, v, keys + j * at_once);
            FOR_EACH(r, rows) {
                FOR_EACH(phase, at_once) {
                    vf32 q = load_f32(query + r * step + phase * width);
                    if (n_sums > at_once) FX_KEEP_IN_REGISTER(q);
                    FOR_EACH(j, n_sums / at_once)
                        add_product(&sums[r][j * at_once + phase], keys[j * at_once + phase], q);
                }
            }
            query += FX_LANES;
        }
    }
    FOR_EACH(r, rows)
        FOR_EACH(j, n_sums) lanes[r][item * at_once + j * stride] = sums[r][j];
}

FX_INLINE void score_rows(row_set queries, int rows, const token_panel *panel, token_form form,
                          int n, float *scores) {
    const int phases = form == FLOATS ? queries.phases : 1, at_once = tokens_at_once(form);
    vf32 lanes[ROWS][PANEL_TOKENS];
    for (int phase = 0; phase < phases; phase++)
        for (int item = phase; item < n / at_once; item += sums_for(rows) / at_once * phases)
            score_items(queries.first + phase * panel->width, queries.step, rows, panel, form, item,
                        phases, lanes);
    for (int r = 0; r < rows; r++) {
        FOR_VECTORS(t, n) {
            const vf32 scale = is_trellis(form) ? load_f32(panel->scales + t) : splat(1);
            store_f32(scores + r * FX_TOKEN_TILE + t, sum_each(lanes[r] + t) * scale);
        }
    }
}

/* For some vectors from that unit on, of the items `first`, first + stride and so on. */
FX_INLINE void add_items(float *to, int64_t step, int rows, const token_panel *panel,
                         token_form form, int64_t unit, int vectors, int first, int stride, int n,
                         const float *weights) {
    const int at_once = tokens_at_once(form), n_sums = vectors * at_once;
    vf32 sums[ROWS][MOST_SUMS];
    to += unit * unit_of(form);
#define PLACE(r, j) (to + r * step + j % at_once * width_of(panel, form) + j / at_once * FX_LANES)
    FOR_EACH(r, rows)
        FOR_EACH(j, n_sums) sums[r][j] = load_f32(PLACE(r, j));
    ROLLED
    for (int64_t item = first; item < n / at_once; item += stride) {
        vf32 values[MOST_SUMS];
        FOR_EACH(v, vectors) load_tokens(panel, form, item, unit, v, values + v * at_once);
        FOR_EACH(r, rows) {
            const float *weight = weights + r * FX_TOKEN_TILE + item * at_once;
            FOR_EACH(j, n_sums) add_product(&sums[r][j], splat(weight[j % at_once]), values[j]);
        }
    }
    FOR_EACH(r, rows)
        FOR_EACH(j, n_sums) store_f32(PLACE(r, j), sums[r][j]);
#undef PLACE
}

FX_INLINE void add_rows(row_set sums, int rows, const token_panel *panel, token_form form, int n,
                        float *weights) {
    const int phases = form == FLOATS ? sums.phases : 1;
    const int vectors = sums_for(rows) / tokens_at_once(form), fewest = unit_of(form) / FX_LANES;
    const int64_t n_units = width_of(panel, form) / unit_of(form);
    const int unit_bytes = form == FLOATS ? 0 : n * panel->token_bytes / (int)n_units;
    for (int r = 0; r < rows && is_trellis(form); r++) {
        float *row = weights + r * FX_TOKEN_TILE;
        FOR_VECTORS(t, n) store_f32(row + t, load_f32(row + t) * load_f32(panel->scales + t));
    }
    for (int phase = 0; phase < phases; phase++, sums.first += panel->width) {
        int64_t u = 0;
        for (; u + vectors / fewest <= n_units; u += vectors / fewest) {
            prefetch_next(panel, form, u * unit_bytes, vectors / fewest * unit_bytes);
            add_items(sums.first, sums.step, rows, panel, form, u, vectors, phase, phases, n,
                      weights);
        }
        for (; u < n_units && !is_trellis(form); u++)
            add_items(sums.first, sums.step, rows, panel, form, u, fewest, phase, phases, n,
                      weights);
    }
}

#define BY_ROWS(function, set, form, numbers)                                  \
    for (int r = 0; r < set.n_rows; r += ROWS, set.first += ROWS * set.step) { \
        switch (set.n_rows - r) {                                              \
        case 1: function(set, 1, panel, form, n, numbers[r] + first); break;   \
        case 2: function(set, 2, panel, form, n, numbers[r] + first); break;   \
        case 3: function(set, 3, panel, form, n, numbers[r] + first); break;   \
        default: function(set, ROWS, panel, form, n, numbers[r] + first);      \
        }                                                                      \
    }

/* One lane takes only floats. */
#define IS_FORM(name) ((name == FLOATS || FX_LANES > 1) && panel->form == name)

void fx_score_panel(row_set queries, const token_panel *panel, int n, tile_scores *scores,
                    int first) {
    n = FX_CEIL_DIV(n, PANEL_STEP) * PANEL_STEP;
#define SCORE(name) \
    if (IS_FORM(name)) BY_ROWS(score_rows, queries, name, scores)
    FOR_FORMS(SCORE)
}

void fx_add_panel(row_set sums, const token_panel *panel, int n, tile_scores *weights, int first) {
#define ADD(name) \
    if (IS_FORM(name)) BY_ROWS(add_rows, sums, name, weights)
    FOR_FORMS(ADD)
}
