/* Products of integer levels with 8-bit activations.
 *
 * Over a group of 16 weights scale * level + offset, and activations x_scale * code,
 *
 *     product = scale * x_scale * dot(levels, codes) + offset * sum of activations
 *
 * The first step gives the product of each group of a panel, a lane to a group. It knows nothing of
 * rows, so any number of short ones share a vector. The second step adds up each row's groups. */
#include "formats/gguf.h"
#include "simd/dot.h"
#include "totals.h"

/* Where the weights' next group meets x. */
typedef struct {
    fx_int8_row x;
    int64_t group, n_groups, step; /* FX_GROUPS = step, modulo n_groups */
} x_cursor;

FX_INLINE void next_tile(x_cursor *at) {
    at->group += at->step;
    if (at->group >= at->n_groups) at->group -= at->n_groups;
}

/* Of the FX_LANES groups from g on, within the present tile. */
FX_INLINE vf32 group_products(const vu32 levels[4], bool is_signed, vf32 scale, const x_cursor *at,
                              int g) {
    const int64_t group = at->group + g;
    const vi32 dots =
        dot_groups(levels, is_signed, at->x.codes + FX_GROUP * group, at->x.excess + group);
    return to_f32(dots) * (scale * load_f32(at->x.scale + group));
}

FX_INLINE vf32 with_offsets(vf32 products, vf32 offset, const x_cursor *at, int g) {
    return multiply_add(offset, load_f32(at->x.sum + at->group + g), products);
}

/* ---- From a panel, which is unpacked once for all rows of x ---- */

FX_INLINE void multiply_panel_as(const fx_panel *panel, int n_groups, x_cursor at,
                                 float *restrict products, bool is_signed) {
    for (int first = 0; first < n_groups; first += FX_GROUPS, next_tile(&at)) {
        FX_UNROLL_VECTORS
        for (int g = 0; g < FX_GROUPS; g += FX_LANES) {
            vu32 levels[4];
            FX_UNROLL
            for (int j = 0; j < 4; j++)
                levels[j] = load_u32(panel->levels + FX_GROUP * (first + g) + 4 * FX_LANES * j);
            const vf32 y =
                group_products(levels, is_signed, load_f32(panel->scale + first + g), &at, g);
            store_f32(products + first + g,
                      with_offsets(y, load_f32(panel->offset + first + g), &at, g));
        }
    }
}

FX_INLINE void multiply_panel(const fx_panel *panel, int n_groups, x_cursor at, float *products) {
    if (panel->is_signed)
        multiply_panel_as(panel, n_groups, at, products, true);
    else
        multiply_panel_as(panel, n_groups, at, products, false);
}

/* ---- Straight from GGUF blocks, for one row of x. The weights never leave the registers. ---- */

/* Takes n values from the reader's position, as an fx_panel_function does. */
typedef void block_function(const fx_reader *reader, int n, const x_cursor *start, float *products);

FX_INLINE void multiply_blocks(const fx_reader *reader, int n, x_cursor at,
                               float *restrict products, fx_gguf_format format) {
    const uint8_t *row = reader->row, *end = reader->end, *next = fx_next_blocks(reader, format);
    for (; n > 0; n -= FX_SPAN, next += fx_span_bytes(format), products += FX_GROUPS) {
        fx_prefetch(reader, next, fx_span_bytes(format));
        fx_padded_span room;
        const uint8_t *span = fx_whole_span(format, next, end, &room);
        FX_UNROLL_VECTORS
        for (int g = 0; g < FX_GROUPS; g += FX_LANES) {
            const fx_unpacked u = fx_scales_at(format, row, span, FX_GROUP * g);
            vu32 levels[4];
            FX_UNROLL
            for (int j = 0; j < 4; j++)
                levels[j] = integer_levels(
                    fx_levels_at(format, row, span, FX_GROUP * g + 4 * FX_LANES * j), u.curve);
            const vf32 y = group_products(levels, u.is_signed, u.scale, &at, g);
            store_f32(products + g,
                      u.has_lift || u.has_offset ? with_offsets(y, whole_offset(u), &at, g) : y);
        }
        next_tile(&at);
    }
}

/* One lane gains nothing from a copy for each format. */
#define BLOCK_FUNCTION(name, ...)                                                            \
    static void multiply_##name(const fx_reader *reader, int n, const x_cursor *start,       \
                                float *products) {                                           \
        if (FX_LANES > 1 && fx_has_trait(FX_##name, FX_INTEGER_LEVELS))                      \
            multiply_blocks(reader, n, *start, products, FX_GGUF_FORMAT(name, __VA_ARGS__)); \
    }
FX_GGUF_FORMATS(BLOCK_FUNCTION)

#define BLOCK_ENTRY(name, ...) [FX_##name] = FX_LANES > 1 ? multiply_##name : NULL,
static block_function *const block_functions[FX_FORMAT_COUNT] = {FX_GGUF_FORMATS(BLOCK_ENTRY)};

/* ---- Rows ---- */

/* A panel's worth of the weights: some whole rows, or a part of one. */
typedef struct {
    int64_t row, col;
    int n_rows, width; /* in groups */
    bool ends_rows;
} piece;

FX_INLINE void add_up_rows(piece p, const float *products, fx_totals *totals, float *out) {
    const int last = (p.width - 1) / FX_LANES * FX_LANES;
    const vmask last_lanes = fx_last_lanes(p.width);
    for (int64_t row = p.row; row < p.row + p.n_rows; row++, products += p.width) {
        vf32 sum = choose(last_lanes, load_f32(products + last), splat(0));
        int g = 0;
        for (; g + 2 * FX_LANES <= last; g += 2 * FX_LANES)
            sum += load_f32(products + g) + load_f32(products + g + FX_LANES);
        if (g < last) sum += load_f32(products + g);
        *fx_total_of(totals, row) = p.col ? *fx_total_of(totals, row) + sum : sum;
        if (p.ends_rows) fx_finish_row(totals, row, out);
    }
}

#ifdef FX_DOT_PRODUCT
#define LINEAR_INT8_CHUNK fx_linear_int8_chunk_dot_product
#else
#define LINEAR_INT8_CHUNK FX_KERNEL(fx_linear_int8_chunk)
#endif

void LINEAR_INT8_CHUNK(void *context, int64_t chunk) {
    const fx_linear_job *job = context;
    const fx_tensor *weights = job->weights;
    const int64_t first = chunk * job->chunk_rows;
    const int64_t end = FX_MIN(first + job->chunk_rows, weights->rows);
    const int64_t n_groups = FX_CEIL_DIV(weights->cols, FX_GROUP);
    const int64_t panel_rows = FX_MAX(FX_PANEL_GROUPS / n_groups, 1);

    fx_reader reader;
    fx_open_reader(&reader, weights, FX_float32);
    fx_panel_function *unpack = fx_panel_function_of(weights->format);
    block_function *multiply = job->n_x_rows == 1 ? block_functions[weights->format] : NULL;
    x_cursor at = {fx_int8_x(job, 0), 0, n_groups, FX_GROUPS % n_groups};
    fx_panel panel;
    if (!multiply) memset(&panel, 0, sizeof panel);
    _Alignas(FX_LINE) float products[FX_PANEL_GROUPS + FX_GROUPS];
    fx_totals totals[FX_LINEAR_BATCH];

    for (piece p = {.row = first}; p.row < end; p.row += p.n_rows) {
        p.n_rows = (int)FX_MIN(end - p.row, panel_rows);
        for (p.col = 0; p.col < weights->cols; p.col += FX_PANEL) {
            at.group = p.col / FX_GROUP;
            p.width = (int)FX_MIN(n_groups - at.group, FX_PANEL_GROUPS);
            p.ends_rows = at.group + p.width == n_groups;
            for (int r = 0, n_run = 1; r < p.n_rows; r += n_run) {
                if (!p.col) n_run = (int)fx_seek_run(&reader, NULL, p.row + r, p.n_rows - r);
                const int n = (int)FX_MIN(reader.cols - reader.col, FX_PANEL);
                if (multiply)
                    multiply(&reader, n, &at, products + r * p.width);
                else
                    unpack(&reader, n, &panel, r * p.width);
                reader.col += n;
            }
            for (int m = 0; m < job->n_x_rows; m++) {
                if (!multiply) {
                    at.x = fx_int8_x(job, m);
                    multiply_panel(&panel, p.n_rows * p.width, at, products);
                }
                add_up_rows(p, products, &totals[m], job->out + m * weights->rows);
            }
        }
    }
    for (int m = 0; m < job->n_x_rows; m++)
        fx_finish_chunk(&totals[m], end, job->out + m * weights->rows);
}
