/* Products of integer levels with one row of 8-bit activations.
 *
 * Over a group of 16 weights scale * level + offset, and activations x_scale * code,
 *
 *     product = scale * x_scale * dot(levels, codes) + offset * sum of activations
 *
 * Rows are taken end to end, so that short ones fill the tiles. The running sum stays in registers,
 * and is put by whenever a row ends. */
#include "formats/codes.h"
#include "formats/gguf.h"
#include "job.h"
#include "simd/dot_groups.h"
#include "simd/transpose.h"

enum {
    QUADS = FX_GROUP / 4,          /* in a group */
    VECTOR = 4 * FX_LANES,         /* values */
    SPARE_SUMS = FX_TILE / VECTOR, /* for rows that the last tile runs on into */
    MOST_ROWS = 64,                /* in one call */
};

/* Where the weights meet x, and where the sums go. */
typedef struct {
    fx_int8_row x;
    int64_t group, n_groups, step; /* FX_GROUPS = step, modulo n_groups */
    int64_t left;                  /* values until the row ends */
    vf32 sums[2];                  /* taking turns, to hide the latency of the additions */
    vf32 *totals;
} cursor;

/* FX_LANES groups, whose levels fill four vectors. */
typedef struct {
    fx_unpacked groups;
    vu32 levels[4];
} slab;

FX_INLINE vf32 dots_at(const cursor *at, const slab *w, int64_t group, int j) {
    const int64_t quad = QUADS * group + j * FX_LANES;
    return to_f32(dot_quads(w->levels[j], w->groups.is_signed, load_u32(at->x.codes + 4 * quad),
                            load_u32(at->x.excess + quad)));
}

/* For each quad of vector j, the number of its group. */
FX_INLINE vf32 for_quads(vf32 numbers, int j) {
    return permute(numbers, (j * FX_LANES + lane_numbers()) / QUADS);
}

FX_INLINE void end_row(cursor *at) {
    *at->totals++ = at->sums[0] + at->sums[1];
    at->sums[0] = at->sums[1] = splat(0);
}

/* These two take the slab that is g groups into the present tile. */

FX_INLINE void add_to_row(cursor *at, const slab *w, int g, bool has_six_bits) {
    const fx_unpacked u = w->groups;
    const int64_t group = at->group + g;
    const vf32 scale = u.scale * load_f32(at->x.scale + group);
    if (has_six_bits) {
        const vi32 dots = dot_groups(w->levels, at->x.codes + FX_GROUP * group);
        at->sums[1] = multiply_add(to_f32(dots), permute(scale, group_order()), at->sums[1]);
    } else {
        FX_UNROLL
        for (int j = 0; j < 4; j++)
            at->sums[j % 2] =
                multiply_add(dots_at(at, w, group, j), for_quads(scale, j), at->sums[j % 2]);
    }
    if (u.has_lift || u.has_offset)
        at->sums[0] = multiply_add(whole_offset(u), load_f32(at->x.sum + group), at->sums[0]);
}

/* A row may end after any vector. Its sum must not depend on where in a tile it began. */
FX_INLINE void add_to_rows(cursor *at, const slab *w, int g) {
    const fx_unpacked u = w->groups;
    const int64_t group = at->group + g;
    const vf32 x_scale = load_f32(at->x.scale + group);
    FX_UNROLL
    for (int j = 0; j < 4; j++) {
        const vf32 codes = load_f32(at->x.quad_sum + QUADS * group + j * FX_LANES);
        vf32 dots = dots_at(at, w, group, j);
        if (u.has_lift) dots = multiply_add(codes, for_quads(u.lift, j), dots);
        at->sums[0] = multiply_add(dots, for_quads(u.scale * x_scale, j), at->sums[0]);
        if (u.has_offset)
            at->sums[1] = multiply_add(codes, for_quads(u.offset * x_scale, j), at->sums[1]);
        if (__builtin_expect(!(at->left -= VECTOR), 0)) {
            end_row(at), at->left = FX_GROUP * at->n_groups;
        }
    }
}

FX_INLINE void next_tile(cursor *at, bool whole_tiles) {
    at->group += whole_tiles ? FX_GROUPS : at->step;
    if (!whole_tiles)
        at->group -= at->group < at->n_groups ? 0 : at->n_groups;
    else if (__builtin_expect(at->group == at->n_groups, 0))
        end_row(at), at->group = 0;
}

/* Takes n values from the reader's position, or from the panel. */
typedef void multiply_function(const fx_reader *reader, const fx_panel *panel, int64_t n,
                               cursor *at);

/* `multiply` is compiled for rows of whole tiles and, if it `can_split`, for any. */
#define MULTIPLY_FUNCTION(name, can_split, multiply, ...)                                  \
    static void multiply_##name(const fx_reader *reader, const fx_panel *panel, int64_t n, \
                                cursor *shared) {                                          \
        cursor at = *shared; /* in registers */                                            \
        if ((can_split) && at.n_groups % FX_GROUPS)                                        \
            multiply(reader, panel, n, &at, false, __VA_ARGS__);                           \
        else                                                                               \
            multiply(reader, panel, n, &at, true, __VA_ARGS__);                            \
        *shared = at;                                                                      \
    }

/* ---- From a panel ---- */

FX_INLINE void multiply_codes(const fx_reader *reader, const fx_panel *panel, int64_t n, cursor *at,
                              bool whole_tiles, int format, bool are_small) {
    const int bits = fx_value_bits(format), shift = reader->scale_shift;
    const uint8_t *codes = panel->codes;
    for (int first = 0; first * FX_GROUP < n; first += FX_GROUPS, codes += FX_TILE * bits / 8) {
        fx_prefetch(reader, codes, FX_TILE * bits / 8);
        FX_UNROLL_VECTORS
        for (int g = 0; g < FX_GROUPS; g += FX_LANES) {
            const vf32 scale = fx_of_groups(panel->scale, shift, first + g);
            slab w = {.groups = with_offset(signed_levels(scale, splat_u32(0)),
                                            fx_of_groups(panel->offset, shift, first + g))};
            FX_UNROLL
            for (int j = 0; j < 4; j++) {
                const uint8_t *p = codes + (FX_GROUP * g + VECTOR * j) * bits / 8;
                const fx_unpacked u = element_levels(format, load_code_quads(p, 0, bits));
                w.levels[j] = u.levels, w.groups.is_signed = u.is_signed && !are_small;
            }
            if (whole_tiles)
                add_to_row(at, &w, g, format == FX_uint4_x2);
            else
                add_to_rows(at, &w, g);
        }
        next_tile(at, whole_tiles);
    }
}

MULTIPLY_FUNCTION(small_levels, true, multiply_codes, FX_int8, true)
MULTIPLY_FUNCTION(int8, true, multiply_codes, FX_int8, false)
MULTIPLY_FUNCTION(uint8, false, multiply_codes, FX_uint8, false)
MULTIPLY_FUNCTION(uint4, false, multiply_codes, FX_uint4_x2, false)
MULTIPLY_FUNCTION(fp4, false, multiply_codes, FX_float4_e2m1fn_x2, false)

FX_INLINE multiply_function *function_for(const fx_panel *panel) {
    if (panel->format == FX_int8) return panel->is_signed ? multiply_int8 : multiply_small_levels;
    if (panel->format == FX_uint8) return multiply_uint8;
    return panel->format == FX_uint4_x2 ? multiply_uint4 : multiply_fp4;
}

/* ---- Straight from GGUF blocks ---- */

FX_INLINE void multiply_blocks(const fx_reader *reader, const fx_panel *panel, int64_t n,
                               cursor *at, bool whole_tiles, int id, fx_gguf_format format) {
    (void)panel;
    /* One lane gains nothing from a copy for each format. */
    if (FX_LANES == 1 || !fx_has_trait(id, FX_INTEGER_LEVELS)) return;
    const uint8_t *row = reader->row, *end = reader->end, *next = fx_next_blocks(reader, format);
    for (; n > 0; n -= FX_SPAN, next += fx_span_bytes(format), next_tile(at, whole_tiles)) {
        fx_prefetch(reader, next, fx_span_bytes(format));
        fx_padded_span room;
        const uint8_t *span = whole_tiles ? next : fx_whole_span(format, next, end, &room);
        FX_UNROLL_VECTORS
        for (int g = 0; g < FX_GROUPS; g += FX_LANES) {
            slab w = {.groups = fx_scales_at(format, row, span, FX_GROUP * g)};
            FX_UNROLL
            for (int j = 0; j < 4; j++)
                w.levels[j] = integer_levels(
                    fx_levels_at(format, row, span, FX_GROUP * g + VECTOR * j), w.groups.curve);
            if (whole_tiles)
                add_to_row(at, &w, g, !w.groups.is_signed);
            else
                add_to_rows(at, &w, g);
        }
    }
}

#define BLOCK_FUNCTION(name, family, values, ...)                         \
    MULTIPLY_FUNCTION(name, values < FX_TILE, multiply_blocks, FX_##name, \
                      FX_GGUF_FORMAT(name, family, values, __VA_ARGS__))
FX_GGUF_FORMATS(BLOCK_FUNCTION)

#define BLOCK_ENTRY(name, ...) [FX_##name] = FX_LANES > 1 ? multiply_##name : NULL,
static multiply_function *const block_functions[FX_FORMAT_COUNT] = {FX_GGUF_FORMATS(BLOCK_ENTRY)};

/* ---- Rows, up to MOST_ROWS at a time ---- */

typedef struct {
    fx_reader reader;
    multiply_function *multiply_blocks; /* or NULL, to go by way of the panel */
    fx_panel_function *unpack;
    cursor at;
    vf32 totals[MOST_ROWS + SPARE_SUMS];
    fx_panel panel;
} worker;

FX_INLINE void start_row(cursor *at, vf32 *totals) {
    at->group = 0, at->left = FX_GROUP * at->n_groups, at->totals = totals;
    at->sums[0] = at->sums[1] = splat(0);
}

/* Unpacks the next n values, and pads them to whole vectors. Returns how many groups that makes. */
FX_INLINE int unpack(worker *w, int n, int group) {
    const int n_groups = (int)fx_padded_groups(n, VECTOR);
    w->unpack(&w->reader, n, &w->panel, group);
    w->reader.col += n;
    fx_pad_panel(&w->reader, &w->panel, group, n, n_groups);
    return n_groups;
}

FX_INLINE void multiply_panel(worker *w, int n_groups) {
    function_for (&w->panel)(&w->reader, &w->panel, FX_GROUP *n_groups, &w->at);
}

static void multiply_runs(worker *w, int64_t first, int n) {
    fx_reader *reader = &w->reader;
    for (int r = 0, n_run; r < n; r += n_run) {
        n_run =
            (int)fx_seek_run(reader, NULL, first + r, reader->tensor->cols % VECTOR ? 1 : n - r);
        start_row(&w->at, w->totals + r);
        if (w->multiply_blocks)
            w->multiply_blocks(reader, NULL, reader->cols, &w->at);
        else
            for (int64_t left; (left = reader->cols - reader->col);)
                multiply_panel(w,
                               unpack(w, (int)FX_MIN(left, fx_panel_room(reader, &w->panel)), 0));
    }
}

/* For short rows that make no runs: a panel takes several. */
static void multiply_gathered(worker *w, int64_t first, int n) {
    for (int r = 0, n_groups = 0; r < n; n_groups = 0) {
        start_row(&w->at, w->totals + r);
        for (; r < n && n_groups + w->at.n_groups <= FX_PANEL_GROUPS; r++) {
            fx_seek(&w->reader, first + r, 0);
            n_groups += unpack(w, (int)w->reader.cols, n_groups);
        }
        multiply_panel(w, n_groups);
    }
}

void FX_DOT_KERNEL(fx_linear_int8_chunk)(void *context, int64_t chunk) {
    const fx_linear_job *job = context;
    const fx_tensor *weights = job->weights;
    const int64_t first = chunk * job->chunk_rows;
    const int64_t end = FX_MIN(first + job->chunk_rows, weights->rows);
    const int64_t cols = weights->cols, n_groups = fx_padded_groups(cols, VECTOR);

    worker w;
    fx_open_reader(&w.reader, weights, FX_float32);
    w.reader.lookahead *= 3; /* as no other verb takes bytes so fast */
    w.multiply_blocks = cols % VECTOR ? NULL : block_functions[weights->format];
    w.unpack = fx_panel_function_of(weights->format);
    if (!w.multiply_blocks) fx_open_panel(&w.panel, FX_LANES > 1 && cols % FX_TILE == 0);
    memset(w.totals, 0, sizeof w.totals);
    const bool gathers = !w.multiply_blocks && cols % FX_TILE && cols < FX_PANEL / 2 &&
                         (cols % VECTOR || !w.reader.rows_adjoin);

    for (int m = 0; m < job->n_x_rows; m++) {
        w.at = (cursor){.x = fx_int8_x(job, m), .n_groups = n_groups, .step = FX_GROUPS % n_groups};
        for (int64_t row = first; row < end; row += MOST_ROWS) {
            const int n = (int)FX_MIN(end - row, MOST_ROWS);
            (gathers ? multiply_gathered : multiply_runs)(&w, row, n);
            float sums[MOST_ROWS];
            FOR_VECTORS(r, n) store_f32(sums + r, sum_each(w.totals + r));
            memcpy(job->out + m * weights->rows + row, sums, n * sizeof *sums);
        }
    }
}
