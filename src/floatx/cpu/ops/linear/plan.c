/* Plans a product: lays x out in tiles, a batch at a time, and shares the weight rows. */
#include <stdlib.h>

#include "job.h"
#include "runtime/dispatch.h"
#include "runtime/pool.h"

FX_DISPATCH(fx_chunk_function, fx_lay_out_float32_row);
FX_DISPATCH(fx_chunk_function, fx_lay_out_int8_row);
FX_DISPATCH(fx_chunk_function, fx_linear_float32_chunk);
FX_DISPATCH_DOT(fx_chunk_function, fx_lay_out_int8_blocks);
FX_DISPATCH_DOT(fx_chunk_function, fx_linear_int8_chunk);
FX_DISPATCH_DOT(fx_chunk_function, fx_linear_int8_strips);

enum {
    PRODUCTS_PER_CHUNK = 1 << 19,
    CHUNK_ROW_MULTIPLE = 16,
    /* From this many rows of x, it pays to turn the weights. */
    FEWEST_FOR_STRIPS = 3,
    MOST_FOR_STRIPS = 512,
    MOST_LAID_OUT_BYTES = 8 << 20,
    SMALLEST_SHARED_LAYOUT = 1 << 16, /* values */
};

static bool multiply_in_chunks(fx_linear_job *job, bool int8, int threads) {
    const fx_isa isa = fx_active_isa();
    const int64_t row_products = job->n_x_rows * job->x->cols;
    job->chunk_rows =
        CHUNK_ROW_MULTIPLE * FX_CEIL_DIV(PRODUCTS_PER_CHUNK, CHUNK_ROW_MULTIPLE * row_products);
    fx_parallel_for((int8 ? fx_lay_out_int8_row : fx_lay_out_float32_row)[isa], job, job->n_x_rows,
                    1);
    fx_parallel_for(int8 ? fx_linear_int8_chunk[isa][fx_has_dot_product(isa)]
                         : fx_linear_float32_chunk[isa],
                    job, FX_CEIL_DIV(job->weights->rows, job->chunk_rows), threads);
    return true;
}

static bool multiply_in_strips(fx_linear_job *job, int threads) {
    const fx_isa isa = fx_active_isa();
    const bool dot = fx_has_dot_product(isa);
    const int64_t n_rows = job->weights->rows, n_values = job->n_x_rows * job->x->cols;
    fx_parallel_for(fx_lay_out_int8_blocks[isa][dot], job,
                    FX_CEIL_DIV(job->n_x_rows, FX_BLOCK_ROWS) * FX_BLOCK_ROWS,
                    n_values < SMALLEST_SHARED_LAYOUT ? 1 : threads);
    const int64_t n_shares =
        FX_CEIL_DIV(n_rows, FX_MAX(FX_STRIP_ROWS, 4 * PRODUCTS_PER_CHUNK / n_values));
    job->next_row = 0;
    fx_parallel_for(fx_linear_int8_strips[isa][dot], job, FX_MIN(n_shares, threads), threads);
    return job->next_row >= n_rows;
}

bool fx_linear(const fx_tensor *x, const fx_tensor *weights, float *out, bool int8, int threads) {
    const int64_t n_tiles = FX_CEIL_DIV(x->cols, FX_TILE);
    const bool in_strips = int8 && x->rows >= FEWEST_FOR_STRIPS;
    const int64_t row_bytes = in_strips
                                  ? n_tiles * (int64_t)sizeof(fx_int8_block[FX_TILE / FX_BLOCK])
                              : int8 ? (n_tiles + 1) * FX_INT8_TILE_BYTES
                                     : n_tiles * (int64_t)sizeof(float[FX_TILE]);
    int64_t batch = FX_MIN(x->rows, FX_LINEAR_BATCH);
    if (in_strips) { /* in batches of equal size, as each unpacks the weights anew */
        const int64_t most = FX_MIN(MOST_LAID_OUT_BYTES / row_bytes + 1, MOST_FOR_STRIPS);
        batch = FX_CEIL_DIV(x->rows, FX_CEIL_DIV(x->rows, most) * FX_BLOCK_ROWS) * FX_BLOCK_ROWS;
    }
    uint8_t *room = malloc(batch * row_bytes + FX_LINE);
    if (!room) return false;

    fx_linear_job job = {.x = x,
                         .weights = weights,
                         .laid_out = room + -(uintptr_t)room % FX_LINE,
                         .tiles_per_row = n_tiles,
                         .laid_out_row_bytes = row_bytes};
    bool done = true;
    for (; done && job.first_x_row < x->rows; job.first_x_row += batch) {
        job.n_x_rows = (int)FX_MIN(x->rows - job.first_x_row, batch);
        job.out = out + job.first_x_row * weights->rows;
        done =
            in_strips ? multiply_in_strips(&job, threads) : multiply_in_chunks(&job, int8, threads);
    }
    free(room);
    return done;
}
