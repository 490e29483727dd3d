/* Products with float32 activations, for every format, through its reader. */
#include "job.h"
#include "tiles/sink.h"
#include "totals.h"

/* Weight rows that are decoded side by side, and share each load of x. */
#define ROWS 4

/* Summed on their own, which keeps rounding errors small in long rows. */
#define TILES_PER_SUM 16

typedef float tile[FX_TILE];

FX_INLINE void add_products(const float *x, tile weights[ROWS], vf32 sums[ROWS]) {
    vf32 partial[2][ROWS] = {0};
    FX_KEEP_IN_MEMORY(
        *(tile(*)[ROWS])weights); /* or GCC hoists all of it out of the caller's loop */
    for (int i = 0; i < FX_TILE; i += 2 * FX_LANES) FX_UNROLL
    for (int half = 0; half < 2; half++) {
        const int at = i + half * FX_LANES;
        FX_UNROLL
        for (int r = 0; r < ROWS; r++)
            partial[half][r] =
                multiply_add(load_f32(x + at), load_f32(weights[r] + at), partial[half][r]);
    }
    for (int r = 0; r < ROWS; r++) sums[r] += partial[0][r] + partial[1][r];
}

__attribute__((noinline)) static void multiply_by_tiles(const fx_linear_job *job, int64_t first,
                                                        int64_t end) {
    const int64_t n_rows = job->weights->rows;
    tile *x = (tile *)fx_float32_x(job, 0);
    _Alignas(64) tile weights[ROWS] = {0};
    fx_reader readers[ROWS];
    for (int r = 0; r < ROWS; r++) fx_open_reader(&readers[r], job->weights, FX_float32);

    /* Each reader takes a run of rows, so that its prefetches lead to what it will read. */
    const int64_t run = FX_CEIL_DIV(end - first, ROWS);
    for (int64_t row = first; row < first + run; row++) {
        const int n_readers = (int)FX_CEIL_DIV(end - row, run);
        vf32 sums[FX_LINEAR_BATCH][ROWS];
        memset(sums, 0, job->n_x_rows * sizeof *sums);
        for (int r = 0; r < n_readers; r++) fx_seek(&readers[r], row + r * run, 0);
        for (int64_t t = 0; t < job->tiles_per_row; t++) {
            for (int r = 0; r < n_readers; r++) fx_read_padded(&readers[r], weights[r]);
            for (int m = 0; m < job->n_x_rows; m++)
                add_products(x[m * job->tiles_per_row + t], weights, sums[m]);
        }
        for (int m = 0; m < job->n_x_rows; m++)
            for (int r = 0; r < n_readers; r++)
                job->out[m * n_rows + row + r * run] = sum_of_lanes(sums[m][r]);
    }
}

/* For one row of x, where the format has a dot function. */
static void multiply_directly(const fx_linear_job *job, int64_t first, int64_t end,
                              fx_reader *reader, fx_dot_function *dot) {
    const int64_t cols = job->weights->cols;
    const float *x = fx_float32_x(job, 0);
    for (int64_t row = first; row < end; row++) {
        vf32 sum = splat(0);
        fx_seek(reader, row, 0);
        while (cols - reader->col >= FX_TILE)
            sum += dot(reader, x + reader->col,
                       (int)FX_MIN((cols - reader->col) / FX_TILE, TILES_PER_SUM));
        if (reader->col < cols) {
            const int64_t start = reader->col;
            _Alignas(64) tile rest;
            fx_read_padded(reader, rest);
            for (int i = 0; i < cols - start; i += FX_LANES)
                sum = multiply_add(load_f32(rest + i), load_f32(x + start + i), sum);
        }
        job->out[row] = sum_of_lanes(sum);
    }
}

/* Short rows are decoded many at a time, end to end, and not padded to whole tiles. */
enum { SHORT_ROW = 4 * FX_TILE, SHORT_PANEL = ROWS * SHORT_ROW };

FX_INLINE void dot_short_rows(const float *x, const float *weights, int cols, vf32 sums[ROWS]) {
    const int last = (cols - 1) / FX_LANES * FX_LANES;
    FX_UNROLL
    for (int r = 0; r < ROWS; r++)
        sums[r] = choose(fx_last_lanes(cols), load_f32(weights + r * cols + last), splat(0)) *
                  load_f32(x + last);
    for (int i = 0; i < last; i += FX_LANES) {
        FX_UNROLL
        for (int r = 0; r < ROWS; r++)
            sums[r] = multiply_add(load_f32(x + i), load_f32(weights + r * cols + i), sums[r]);
    }
}

__attribute__((noinline)) static void multiply_short_rows(const fx_linear_job *job, int64_t first,
                                                          int64_t end, fx_reader *reader) {
    const int cols = (int)job->weights->cols, panel_rows = SHORT_PANEL / cols / ROWS * ROWS;
    _Alignas(FX_LINE) float panel[SHORT_PANEL + FX_TILE];
    memset(panel, 0, (FX_MIN((end - first + ROWS) * cols, SHORT_PANEL) + FX_LANES) * sizeof *panel);
    fx_totals totals[FX_LINEAR_BATCH];
    for (int64_t row = first; row < end; row += panel_rows) {
        const int n_rows = (int)FX_MIN(end - row, panel_rows);
        for (int r = 0, n_run; r < n_rows; r += n_run) {
            n_run = (int)fx_seek_run(reader, NULL, row + r, n_rows - r);
            fx_read_rest(reader, panel + r * cols);
        }
        for (int m = 0; m < job->n_x_rows; m++) {
            for (int r = 0; r < n_rows; r += ROWS) {
                vf32 sums[ROWS];
                dot_short_rows(fx_float32_x(job, m), panel + r * cols, cols, sums);
                FX_UNROLL
                for (int i = 0; i < ROWS; i++) {
                    if (r + i == n_rows) break;
                    *fx_total_of(&totals[m], row + r + i) = sums[i];
                    fx_finish_row(&totals[m], row + r + i, job->out + m * job->weights->rows);
                }
            }
        }
    }
    for (int m = 0; m < job->n_x_rows; m++)
        fx_finish_chunk(&totals[m], end, job->out + m * job->weights->rows);
}

#define DOT_FUNCTION(name, ...) [FX_##name] = FX_KERNEL(fx_dot_##name),
static fx_dot_function *const dot_functions[FX_FORMAT_COUNT] = {
    FX_GGUF_FORMATS(DOT_FUNCTION) FX_ELEMENT_FORMATS(DOT_FUNCTION) DOT_FUNCTION(packed_int, )};

static fx_dot_function *dot_function(const fx_reader *reader) {
    const fx_tensor *weights = reader->tensor;
    const bool is_fused = weights->scale.data && reader->scales.fused;
    if (fx_formats[weights->format].scales == FX_SCALES_BESIDE && !is_fused) return NULL;
    return dot_functions[weights->format];
}

void FX_KERNEL(fx_linear_float32_chunk)(void *context, int64_t chunk) {
    const fx_linear_job *job = context;
    const int64_t first = chunk * job->chunk_rows, cols = job->weights->cols;
    const int64_t end = FX_MIN(first + job->chunk_rows, job->weights->rows);
    fx_reader reader;
    fx_open_reader(&reader, job->weights, FX_float32);
    fx_dot_function *dot = job->n_x_rows == 1 ? dot_function(&reader) : NULL;
    if (cols < SHORT_ROW && (cols % FX_TILE || !dot))
        multiply_short_rows(job, first, end, &reader);
    else if (dot)
        multiply_directly(job, first, end, &reader, dot);
    else
        multiply_by_tiles(job, first, end);
}
