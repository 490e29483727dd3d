/* Plans a product: lays x out in tiles, a batch at a time, and shares the weight rows. */
#include <stdlib.h>

#include "runtime/dispatch.h"
#include "job.h"
#include "runtime/pool.h"

FX_DISPATCH(fx_chunk_function, fx_lay_out_float32_row);
FX_DISPATCH(fx_chunk_function, fx_lay_out_int8_row);
FX_DISPATCH(fx_chunk_function, fx_linear_float32_chunk);
FX_DISPATCH(fx_chunk_function, fx_linear_int8_chunk);

enum { PRODUCTS_PER_CHUNK = 1 << 19, CHUNK_ROW_MULTIPLE = 16 };

static fx_chunk_function *int8_kernel(fx_isa isa) {
#if defined(__x86_64__) || defined(__aarch64__)
    extern fx_chunk_function fx_linear_int8_chunk_dot_product;
    if (fx_host.dot_product && isa == fx_best_isa(&fx_host))
        return fx_linear_int8_chunk_dot_product;
#endif
    return fx_linear_int8_chunk[isa];
}

bool fx_linear(const fx_tensor *x, const fx_tensor *weights, float *out, bool int8, int threads) {
    const fx_isa isa = fx_active_isa();
    fx_linear_job job = {
        .x = x, .weights = weights, .tiles_per_row = FX_CEIL_DIV(x->cols, FX_TILE)};

    job.laid_out_row_bytes = int8 ? (job.tiles_per_row + 1) * FX_INT8_TILE_BYTES
                                  : job.tiles_per_row * (int64_t)sizeof(float[FX_TILE]);
    uint8_t *room = malloc(FX_MIN(x->rows, FX_LINEAR_BATCH) * job.laid_out_row_bytes + FX_LINE);
    if (!room) return false;
    job.laid_out = room + -(uintptr_t)room % FX_LINE;

    for (; job.first_x_row < x->rows; job.first_x_row += FX_LINEAR_BATCH) {
        job.n_x_rows = (int)FX_MIN(x->rows - job.first_x_row, FX_LINEAR_BATCH);
        job.out = out + job.first_x_row * weights->rows;
        job.chunk_rows =
            CHUNK_ROW_MULTIPLE *
            FX_CEIL_DIV(PRODUCTS_PER_CHUNK, CHUNK_ROW_MULTIPLE * job.n_x_rows * x->cols);
        fx_parallel_for((int8 ? fx_lay_out_int8_row : fx_lay_out_float32_row)[isa], &job,
                        job.n_x_rows, 1);
        fx_parallel_for(int8 ? int8_kernel(isa) : fx_linear_float32_chunk[isa], &job,
                        FX_CEIL_DIV(weights->rows, job.chunk_rows), threads);
    }
    free(room);
    return true;
}
