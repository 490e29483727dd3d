/* One side of a chunk's work: keys and the queries that meet them, or values and their sums.
 *
 * Rotated tokens are read as they are stored. So each row has a plain part, for other tokens and
 * for the tiles' means, and after it a rotated one. */
#ifndef FLOATX_ATTENTION_SIDE_H
#define FLOATX_ATTENTION_SIDE_H

#include "formats/trellis.h"
#include "products.h"

#include "floatx/formats/gguf/fields.h"

/* Beyond this many rows, tokens are decoded once for all. */
#define MOST_ROWS_UNDECODED 8

typedef struct {
    int64_t size, width; /* of a head; the second in whole vectors */
    row_set plain, rotated;
    int panel_tokens;

    /* In the present segment. */
    fx_reader reader;
    row_set rows;  /* one of the two above */
    int row_shift; /* a stored row has 2^row_shift tokens */
    int64_t first_row;
    const uint8_t *centres;
} side;

FX_INLINE bool is_rotated(fx_tokens tokens) {
    return fx_has_trait(tokens.tensor->format, FX_ROTATED) && !tokens.tensor->adjustments.any;
}

/* All but the place of the rows. */
FX_INLINE void size_side(side *s, int64_t size, int n_rows, bool has_rotated) {
    const int phases = has_rotated ? FX_TCQ_GROUP / tcq_run(size) : 0;
    s->size = size, s->width = FX_CEIL_DIV(size, FX_LANES) * FX_LANES;
    s->panel_tokens = size * PANEL_TOKENS <= FX_PANEL ? PANEL_TOKENS : PANEL_STEP;
    s->plain = (row_set){NULL, (1 + phases) * s->width, n_rows, 1};
    s->rotated = (row_set){NULL, (1 + phases) * s->width, n_rows, phases};
}

FX_INLINE void place_side(side *s, float *rows) {
    s->plain.first = rows, s->rotated.first = rows + s->width;
}

FX_INLINE float *plain_row(const side *s, int r) { return s->plain.first + r * s->plain.step; }

/* Sets a row's rotated part from its plain one. */
FX_INLINE void rotate_row(const side *s, int r) {
    float *plain = plain_row(s, r), *rotated = plain + s->width;
    for (int phase = 0; phase < s->rotated.phases; phase++)
        memcpy(rotated + phase * s->size, plain, s->size * sizeof *plain);
    for (int64_t i = 0; i < s->rotated.phases * s->size; i += FX_TCQ_GROUP)
        rotate_runs(rotated + i, tcq_run(s->size));
}

/* Adds a row's rotated part to its plain one. */
FX_INLINE void unrotate_row(const side *s, int r) {
    float *plain = plain_row(s, r), *rotated = plain + s->width;
    for (int64_t i = 0; i < s->rotated.phases * s->size; i += FX_TCQ_GROUP)
        unrotate_runs(rotated + i, tcq_run(s->size));
    for (int phase = 0; phase < s->rotated.phases; phase++, rotated += s->size)
        FOR_VECTORS(i, s->size) store_f32(plain + i, load_f32(plain + i) + load_f32(rotated + i));
}

FX_INLINE int64_t centre_bytes(const side *s) { return 2 * (s->size + 1); }

FX_INLINE void enter_segment(side *s, fx_tokens tokens, int64_t skip, int64_t head,
                             int64_t n_heads) {
    const int64_t head_rows = tokens.tensor->rows / n_heads;
    fx_open_reader(&s->reader, tokens.tensor, FX_float32);
    s->rows = is_rotated(tokens) ? s->rotated : s->plain;
    s->reader.rotated_run = is_rotated(tokens) ? tcq_run(s->size) : 0;
    s->row_shift = __builtin_ctzll(tokens.tensor->cols / s->size);
    s->first_row = head * head_rows + skip;
    const int64_t n_tiles = (head_rows << s->row_shift) / FX_TOKEN_TILE;
    s->centres = tokens.centres ? tokens.centres + head * n_tiles * centre_bytes(s) : NULL;
}

/* With n of the segment's tokens, from a multiple of PANEL_STEP on. */
FX_INLINE void fill_panel(side *s, int64_t token, int n, token_panel *panel) {
    const int64_t first = s->first_row + (token >> s->row_shift), n_rows = n >> s->row_shift;
    const bool may_stay = s->rows.n_rows <= MOST_ROWS_UNDECODED && n % PANEL_STEP == 0;
    panel->form = FLOATS, panel->width = s->width;
    for (int64_t row = 0, run; row < n_rows; row += run) {
        run = fx_seek_run(&s->reader, NULL, first + row, n_rows - row);
        if (may_stay && run == n_rows && take_undecoded(panel, &s->reader, n)) return;
        float *to = panel->floats + (row << s->row_shift) * s->width;
        fx_read_rest(&s->reader, to);
        /* Rows that end within a vector make no runs. */
        if (s->width > s->size) store_f32(to + s->size, splat(0));
    }
}

typedef struct {
    const uint8_t *mean; /* float16 */
    int64_t size;        /* 0 if there is none */
    float factor;
} tile_centre;

/* Of the tile that begins at that token. */
FX_INLINE tile_centre centre_at(const side *s, int64_t token) {
    if (!s->centres) return (tile_centre){.factor = 1};
    const uint8_t *mean = s->centres + token / FX_TOKEN_TILE * centre_bytes(s);
    const vi32 exponent = round_to_i32(splat_f16(mean + 2 * s->size));
    return (tile_centre){mean, s->size, first_lane(as_f32((vu32)(exponent + 127) << 23))};
}

#endif
