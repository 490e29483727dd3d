/* Products with float32 activations, for every format, through its reader. */
#include "linear.h"
#include "reader.h"

/* Weight rows that are decoded side by side, and share each load of x. */
#define ROWS 4

typedef float tile[FX_TILE];

/* A tile is summed on its own, which keeps rounding errors small in long rows. */
FX_INLINE void add_products(const float *x, tile weights[ROWS], vf32 sums[ROWS]) {
    vf32 partial[2][ROWS] = {0};
    FX_KEEP_IN_MEMORY(*(tile(*)[ROWS])weights); /* or GCC hoists all of it out of the caller's loop */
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

void FX_KERNEL(fx_linear_float32_chunk)(void *context, int64_t chunk) {
    const fx_linear_job *job = context;
    const int64_t n_rows = job->weights->rows, end = FX_MIN((chunk + 1) * job->chunk_rows, n_rows);
    tile *x = job->tiles;
    _Alignas(64) tile weights[ROWS] = {0};
    fx_reader readers[ROWS];
    for (int r = 0; r < ROWS; r++) fx_open_reader(&readers[r], job->weights, FX_float32);

    /* Each reader takes a run of rows, so that its prefetches lead to what it will read. */
    const int64_t first = chunk * job->chunk_rows, run = FX_CEIL_DIV(end - first, ROWS);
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
