/* Products of integer levels with many rows of 8-bit activations.
 *
 * A strip of weight rows is unpacked and turned, a few tiles at a time, so that a lane holds four
 * levels of one row. A step then multiplies a vector of those by four codes of x, which are the
 * same in every lane, and no sum ever crosses lanes. One kernel serves every format:
 *
 *     sum += x_scale * scale * dot(levels, codes) + offset * sum of activations
 *
 * for each block of 32, or for each half of one where the weights' scale changes that often. */
#include <stdlib.h>

#include "activations.h"
#include "simd/dot_chains.h"
#include "simd/dot_groups.h"
#include "simd/transpose.h"
#include "tiles/panel.h"

#include "floatx/formats/parts.h"

enum {
    X_ROWS = FX_BLOCK_ROWS, /* these by VECTORS of weight rows are summed in registers */
    VECTORS = 2,
    STRIP_VECTORS = FX_STRIP_ROWS / FX_LANES,
    BLOCKS = FX_TILE / FX_BLOCK, /* in a tile */
    QUADS = FX_BLOCK / 4,        /* in a block */
    PASS_TILES = 4,              /* unpacked at once, which shares the cost of seeking a row */
    PASS = PASS_TILES * FX_TILE,
    PANEL_ROWS = FX_PANEL / PASS,
};

#define FOR_SUMS(m, v)                         \
    FX_UNROLL                                  \
    for (int m = 0; m < X_ROWS; m++) FX_UNROLL \
    for (int v = 0; v < VECTORS; v++)

/* A tile of each of VECTORS * FX_LANES rows. */
typedef struct {
    vu32 levels[FX_TILE / 4][VECTORS];
    vf32 numbers[2 * FX_GROUPS]
                [VECTORS]; /* by turns, the scale and the offset of a block or half */
    fx_level_range range;
    bool has_offsets;
} turned_tile;

typedef struct {
    fx_reader reader;
    fx_panel panels[FX_CEIL_DIV(FX_LANES, PANEL_ROWS)];
    turned_tile tiles[PASS_TILES][STRIP_VECTORS / VECTORS];
    vf32 sums[][STRIP_VECTORS]; /* for each row of x */
} worker;

/* Whether a block's halves have scales of their own. */
FX_INLINE bool has_halves(const fx_tensor *t) {
    if (t->scale.data) return t->run % FX_BLOCK && t->run < t->cols;
    return fx_has_trait(t->format, FX_SCALES_OF_16);
}

/* ---- x ---- */

typedef fx_int8_block x_blocks[X_ROWS];

/* The sum of each group's codes, in a tile. */
FX_INLINE void sum_groups(const int8_t *codes, int32_t sums[FX_GROUPS]) {
    const vu32 one = splat_u32(0x01010101), ones[4] = {one, one, one, one};
    FOR_VECTORS(g, FX_GROUPS) {
        int32_t unordered[FX_LANES];
        store_u32(unordered, (vu32)dot_groups(ones, codes + FX_GROUP * g));
        FX_UNROLL
        for (int l = 0; l < FX_LANES; l++) sums[g + l % 4 * (FX_LANES / 4) + l / 4] = unordered[l];
    }
}

void FX_DOT_KERNEL(fx_lay_out_int8_blocks)(void *context, int64_t row) {
    const fx_linear_job *job = context;
    const bool halves = has_halves(job->weights), exists = row < job->n_x_rows;
    fx_reader reader;
    if (exists) fx_open_x_row(&reader, job, row);
    _Alignas(FX_LINE) float values[FX_TILE] = {0};
    _Alignas(FX_LINE) int8_t codes[FX_TILE] = {0};
    for (int64_t t = 0; t < job->tiles_per_row; t++) {
        const int n_blocks = (int)FX_MIN(FX_CEIL_DIV(job->x->cols, FX_BLOCK) - t * BLOCKS, BLOCKS);
        float scales[BLOCKS];
        int32_t sums[FX_GROUPS];
        if (exists) fx_read_padded(&reader, values);
        for (int b = 0; b < n_blocks; b++)
            scales[b] = fx_round_block(values + FX_BLOCK * b, codes + FX_BLOCK * b);
        sum_groups(codes, sums);
        x_blocks *blocks = fx_int8_blocks(job, t, row / X_ROWS);
        for (int b = 0; b < n_blocks; b++) {
            fx_int8_block *x = &blocks[b][row % X_ROWS];
            memcpy(x->codes, codes + FX_BLOCK * b, FX_BLOCK);
            x->scale = scales[b];
            for (int h = 0; h < 2; h++) {
                const int32_t sum = sums[2 * b + h] + (halves || h ? 0 : sums[2 * b + 1]);
                x->sum[h] = (float)sum * scales[b], x->excess[h] = -FX_RAISE * sum;
            }
        }
    }
}

/* ---- Weights ---- */

/* Puts n values of each of n_rows <= FX_LANES rows, from `col` on, into the panels. */
static void unpack_rows(worker *w, int64_t first, int n_rows, int64_t col, int n) {
    fx_panel_function *unpack = fx_panel_function_of(w->reader.tensor->format);
    for (int r = 0; r < n_rows; r++) {
        fx_panel *panel = &w->panels[r / PANEL_ROWS];
        const int group = r % PANEL_ROWS * PASS / FX_GROUP;
        fx_seek(&w->reader, first + r, col);
        unpack(&w->reader, n, panel, group);
        fx_pad_panel(&w->reader, panel, group, n, (int)fx_padded_groups(n, FX_BLOCK));
    }
}

/* Makes vector v of a tile from the t-th tile of the rows in the panels. */
static void turn_levels(const worker *w, int t, turned_tile *tile, int v) {
    for (int quad = 0; quad < FX_TILE / 4; quad += FX_LANES) {
        vf32 square[FX_LANES];
        FX_UNROLL
        for (int r = 0; r < FX_LANES; r++)
            square[r] = load_f32(w->panels[r / PANEL_ROWS].levels + r % PANEL_ROWS * PASS +
                                 t * FX_TILE + 4 * quad);
        transpose(square);
        FX_UNROLL
        for (int i = 0; i < FX_LANES; i++) tile->levels[quad + i][v] = as_u32(square[i]);
    }
}

FX_INLINE void turn_numbers(const worker *w, int t, turned_tile *tile, int v, bool halves) {
    const int shift = w->reader.scale_shift, step = halves ? 1 : 2; /* in groups */
    const vmask is_scale = equal_u32(lane_numbers() % 2, splat_u32(0));
    for (int first = 0; first < 2 * FX_GROUPS / step; first += FX_LANES) {
        vf32 square[FX_LANES];
        const int group = t * FX_GROUPS + first / 2 * step;
        const vu32 entries = (lane_numbers() / 2 * (uint32_t)step) >> (uint32_t)shift;
        FX_UNROLL
        for (int r = 0; r < FX_LANES; r++) {
            const fx_panel *panel = &w->panels[r / PANEL_ROWS];
            const int entry = (r % PANEL_ROWS * PASS / FX_GROUP + group) >> shift;
            const vf32 scale = load_f32(panel->scale + entry),
                       offset = load_f32(panel->offset + entry);
            square[r] = FX_LANES == 1
                            ? first % 2 ? offset : scale
                            : choose(is_scale, permute(scale, entries), permute(offset, entries));
        }
        transpose(square);
        FX_UNROLL
        for (int i = 0; i < FX_LANES; i++) tile->numbers[first + i][v] = square[i];
    }
}

/* Looks at what the first n_blocks hold, and so chooses the kernel. That changes no result. */
static void finish_tile(turned_tile *tile, int n_blocks, bool is_signed, bool halves) {
    tile->range = prepare_levels(tile->levels[0], n_blocks * QUADS * VECTORS, is_signed);
    vu32 bits = splat_u32(0);
    for (int i = 1; i < n_blocks * (halves ? 4 : 2); i += 2)
        for (int v = 0; v < VECTORS; v++) bits |= as_u32(tile->numbers[i][v]);
    tile->has_offsets = any_bits(bits, 0x7FFFFFFF);
}

/* ---- Products ---- */

/* The exact products of n quads of a block, from `first` on. `half` names their excess. */
FX_INLINE void dot_block(const vu32 (*levels)[VECTORS], const x_blocks x, int first, int n,
                         int half, fx_level_range range, vi32 dots[X_ROWS][VECTORS]) {
    const int depth = FX_MIN(partial_depth(range), n);
    FX_UNROLL
    for (int start = first; start < first + n; start += depth) {
        vi32 partial[X_ROWS][VECTORS];
        FX_UNROLL
        for (int q = start; q < start + depth; q++) {
            FOR_SUMS(m, v) {
                if (q == start) partial[m][v] = first_partial(range, x[m].excess[half]);
                const vu32 codes = splat_u32(fx_word_from(x[m].codes + 4 * q));
                partial[m][v] = add_to_partial(partial[m][v], levels[q][v], codes, range);
                if (q < start + depth - 1) {
                    FX_KEEP_IN_REGISTER(partial[m][v]);
                    continue;
                }
                const vi32 before =
                    start > first ? dots[m][v] : first_dots(range, x[m].excess[half]);
                dots[m][v] = before + widen_partial(partial[m][v]);
                FX_KEEP_IN_REGISTER(dots[m][v]);
            }
        }
    }
}

FX_INLINE void multiply_tile_as(const turned_tile *tile, const x_blocks *x, int n_blocks,
                                vf32 *restrict totals, fx_level_range range, int n_parts) {
    vf32 sums[X_ROWS][VECTORS];
    FOR_SUMS(m, v) sums[m][v] = totals[m * STRIP_VECTORS + v];
    for (int b = 0; b < n_blocks; b++) {
        vf32 block[X_ROWS][VECTORS];
        FX_UNROLL
        for (int h = 0; h < n_parts; h++) {
            vi32 dots[X_ROWS][VECTORS];
            dot_block(tile->levels + QUADS * b, x[b], h * QUADS / 2, QUADS / n_parts, h, range,
                      dots);
            const vf32 *scale = tile->numbers[2 * (n_parts * b + h)];
            FOR_SUMS(m, v) {
                const vf32 dot = to_f32(dots[m][v]);
                block[m][v] = h ? multiply_add(dot, scale[v], block[m][v]) : dot * scale[v];
            }
        }
        FOR_SUMS(m, v) sums[m][v] = multiply_add(block[m][v], splat(x[b][m].scale), sums[m][v]);
    }
    for (int b = 0; tile->has_offsets && b < n_blocks; b++) {
        FX_UNROLL
        for (int h = 0; h < n_parts; h++) {
            const vf32 *offset = tile->numbers[2 * (n_parts * b + h) + 1];
            FOR_SUMS(m, v) sums[m][v] = multiply_add(offset[v], splat(x[b][m].sum[h]), sums[m][v]);
        }
    }
    FOR_SUMS(m, v) totals[m * STRIP_VECTORS + v] = sums[m][v];
}

typedef void tile_function(const turned_tile *tile, const x_blocks *x, int n_blocks, vf32 *totals);

#define TILE_FUNCTIONS(range)                                                              \
    static void multiply_blocks_##range(const turned_tile *tile, const x_blocks *x, int n, \
                                        vf32 *totals) {                                    \
        multiply_tile_as(tile, x, n, totals, range, 1);                                    \
    }                                                                                      \
    static void multiply_halves_##range(const turned_tile *tile, const x_blocks *x, int n, \
                                        vf32 *totals) {                                    \
        multiply_tile_as(tile, x, n, totals, range, 2);                                    \
    }
FX_LEVEL_RANGES(TILE_FUNCTIONS)

#define TILE_ENTRY(range) [range] = {multiply_blocks_##range, multiply_halves_##range},
static tile_function *const tile_functions[][2] = {FX_LEVEL_RANGES(TILE_ENTRY)};

/* Takes n <= PASS columns of a strip. */
static void multiply_pass(const fx_linear_job *job, worker *w, int64_t first, int n_rows,
                          int64_t col, int n) {
    const bool halves = has_halves(job->weights);
    const int n_tiles = FX_CEIL_DIV(n, FX_TILE),
              n_columns = FX_CEIL_DIV(n_rows, VECTORS * FX_LANES);
    for (int v = 0; v * FX_LANES < n_rows; v++) {
        unpack_rows(w, first + v * FX_LANES, FX_MIN(n_rows - v * FX_LANES, FX_LANES), col, n);
        for (int t = 0; t < n_tiles; t++) {
            turned_tile *tile = &w->tiles[t][v / VECTORS];
            turn_levels(w, t, tile, v % VECTORS);
            if (halves)
                turn_numbers(w, t, tile, v % VECTORS, true);
            else
                turn_numbers(w, t, tile, v % VECTORS, false);
        }
    }
    for (int t = 0; t < n_tiles; t++) {
        const int n_blocks = FX_CEIL_DIV(FX_MIN(n - t * FX_TILE, FX_TILE), FX_BLOCK);
        for (int c = 0; c < n_columns; c++)
            finish_tile(&w->tiles[t][c], n_blocks, w->panels[0].is_signed, halves);
        for (int m = 0; m < job->n_x_rows; m += X_ROWS) {
            const x_blocks *x = fx_int8_blocks(job, col / FX_TILE + t, m / X_ROWS);
            for (int c = 0; c < n_columns; c++) {
                const turned_tile *tile = &w->tiles[t][c];
                tile_functions[tile->range][halves](tile, x, n_blocks, w->sums[m] + VECTORS * c);
            }
        }
    }
}

/* One thread's whole share. It takes strips until none is left, and so needs its room only once. */
void FX_DOT_KERNEL(fx_linear_int8_strips)(void *context, int64_t unused) {
    (void)unused;
    fx_linear_job *job = context;
    const fx_tensor *weights = job->weights;
    if (job->next_row >= weights->rows) return;
    const size_t sum_bytes =
        FX_CEIL_DIV(job->n_x_rows, X_ROWS) * X_ROWS * sizeof(float[FX_STRIP_ROWS]);
    uint8_t *room = calloc(1, sizeof(worker) + sum_bytes + FX_LINE);
    if (!room) return;
    worker *w = (worker *)(room + -(uintptr_t)room % FX_LINE);
    fx_open_reader(&w->reader, weights, FX_float32);
    w->reader.lookahead = (int)FX_MIN(FX_LANES * fx_row_bytes(weights), 1 << 20);

    for (int64_t first;
         (first = atomic_fetch_add(&job->next_row, FX_STRIP_ROWS)) < weights->rows;) {
        const int n_rows = (int)FX_MIN(weights->rows - first, FX_STRIP_ROWS);
        memset(w->sums, 0, sum_bytes);
        for (int64_t col = 0; col < weights->cols; col += PASS)
            multiply_pass(job, w, first, n_rows, col, (int)FX_MIN(weights->cols - col, PASS));
        for (int m = 0; m < job->n_x_rows; m++)
            memcpy(job->out + m * weights->rows + first, w->sums[m], n_rows * sizeof(float));
    }
    free(room);
}
