/* The two small matrix products of attention, between rows of queries and a panel of tokens. */
#ifndef FLOATX_ATTENTION_PRODUCTS_H
#define FLOATX_ATTENTION_PRODUCTS_H

#include "job.h"
#include "tokens.h"

typedef float tile_scores[FX_TOKEN_TILE];

/* A row has `phases` parts of a token's width, and token t of a panel meets part t % phases. Only
 * trellis groups that hold several tokens need more than one (formats/trellis.h). */
typedef struct {
    float *first;
    int64_t step; /* to the next row */
    int n_rows, phases;
} row_set;

/* Sets the scores from number `first` on, up to the next PANEL_STEP past n. */
#define fx_score_panel FX_KERNEL(fx_score_panel)
void fx_score_panel(row_set queries, const token_panel *panel, int n, tile_scores *scores,
                    int first);

/* Adds the panel's n tokens to the sums, with the weights from number `first` on. */
#define fx_add_panel FX_KERNEL(fx_add_panel)
void fx_add_panel(row_set sums, const token_panel *panel, int n, tile_scores *weights, int first);

#endif
