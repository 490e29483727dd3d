/* The two small matrix products of attention, between rows of queries and a panel of tokens.
 *
 * A row has `phases` parts of `width` numbers, and token t of the panel meets part t % phases. Only
 * trellis groups that hold several tokens need more than one (formats/trellis.h). */
#ifndef FLOATX_ATTENTION_PRODUCTS_H
#define FLOATX_ATTENTION_PRODUCTS_H

#include "job.h"
#include "simd/transpose.h"
#include "tiles/reader.h"

/* Panels come in multiples of this many tokens, and have at most twice as many. */
#define PANEL_STEP 16

/* Rows that share each load of the panel. */
#define ROWS 4

/* Vectors that each of so many rows sums in, as registers allow. */
#define MOST_SUMS 4
#define SUMS(rows) (FX_LANES == 8 && (rows) > 2 ? (rows) == 3 ? 4 : 2 : MOST_SUMS)

typedef float tile_scores[FX_TOKEN_TILE];

typedef struct {
    float *first;
    int64_t step;  /* to the next row */
    int64_t width; /* whole vectors */
    int phases;
} row_set;

FX_INLINE void score_rows(row_set queries, const int rows, const float *panel, int n,
                          float *scores) {
    const int tokens = SUMS(rows), phases = queries.phases;
    const int64_t width = queries.width;
    vf32 lanes[ROWS][2 * PANEL_STEP];
    for (int phase = 0; phase < phases; phase++) {
        const float *query = queries.first + phase * width;
        for (int t = phase; t < n; t += tokens * phases) {
            vf32 sums[ROWS][MOST_SUMS] = {0};
            for (int64_t i = 0; i < width; i += FX_LANES) {
                FX_UNROLL
                for (int j = 0; j < tokens; j++) {
                    const vf32 key = load_f32(panel + (t + j * phases) * width + i);
                    FX_UNROLL
                    for (int r = 0; r < rows; r++)
                        sums[r][j] =
                            multiply_add(key, load_f32(query + r * queries.step + i), sums[r][j]);
                }
            }
            FX_UNROLL
            for (int r = 0; r < rows; r++) {
                FX_UNROLL
                for (int j = 0; j < tokens; j++) lanes[r][t + j * phases] = sums[r][j];
            }
        }
    }
    for (int r = 0; r < rows; r++)
        FOR_VECTORS(t, n) store_f32(scores + r * FX_TOKEN_TILE + t, sum_each(lanes[r] + t));
}

/* Sets the scores from number `first` on. It takes the panel to the next PANEL_STEP past n. */
FX_INLINE void score_panel(row_set queries, int n_rows, const float *panel, int n,
                           tile_scores *scores, int first) {
    n = FX_CEIL_DIV(n, PANEL_STEP) * PANEL_STEP;
    for (int r = 0; r < n_rows; r += ROWS, queries.first += ROWS * queries.step) {
        switch (n_rows - r) {
        case 1: score_rows(queries, 1, panel, n, scores[r] + first); break;
        case 2: score_rows(queries, 2, panel, n, scores[r] + first); break;
        case 3: score_rows(queries, 3, panel, n, scores[r] + first); break;
        default: score_rows(queries, ROWS, panel, n, scores[r] + first);
        }
    }
}

/* For some vectors of channels, in one phase. */
FX_INLINE void add_columns(row_set to, const int rows, const int vectors, const float *panel, int n,
                           const float *weights) {
    vf32 sums[ROWS][MOST_SUMS];
    FX_UNROLL
    for (int r = 0; r < rows; r++) {
        FX_UNROLL
        for (int j = 0; j < vectors; j++)
            sums[r][j] = load_f32(to.first + r * to.step + j * FX_LANES);
    }
    for (int t = 0; t < n; t += to.phases) {
        FX_UNROLL
        for (int r = 0; r < rows; r++) {
            const vf32 weight = splat(weights[r * FX_TOKEN_TILE + t]);
            FX_UNROLL
            for (int j = 0; j < vectors; j++)
                sums[r][j] =
                    multiply_add(weight, load_f32(panel + t * to.width + j * FX_LANES), sums[r][j]);
        }
    }
    FX_UNROLL
    for (int r = 0; r < rows; r++) {
        FX_UNROLL
        for (int j = 0; j < vectors; j++)
            store_f32(to.first + r * to.step + j * FX_LANES, sums[r][j]);
    }
}

FX_INLINE void add_rows(row_set to, const int rows, const float *panel, int n,
                        const float *weights) {
    const int wide = SUMS(rows) * FX_LANES;
    for (int phase = 0; phase < to.phases; phase++, n--, weights++) {
        int64_t left = to.width;
        for (; left >= wide; left -= wide, to.first += wide, panel += wide)
            add_columns(to, rows, SUMS(rows), panel, n, weights);
        for (; left; left -= FX_LANES, to.first += FX_LANES, panel += FX_LANES)
            add_columns(to, rows, 1, panel, n, weights);
    }
}

/* Adds the panel's n tokens to the sums, with the weights from number `first` on. */
FX_INLINE void add_panel(row_set sums, int n_rows, const float *panel, int n, tile_scores *weights,
                         int first) {
    for (int r = 0; r < n_rows; r += ROWS, sums.first += ROWS * sums.step) {
        switch (n_rows - r) {
        case 1: add_rows(sums, 1, panel, n, weights[r] + first); break;
        case 2: add_rows(sums, 2, panel, n, weights[r] + first); break;
        case 3: add_rows(sums, 3, panel, n, weights[r] + first); break;
        default: add_rows(sums, ROWS, panel, n, weights[r] + first);
        }
    }
}

#endif
