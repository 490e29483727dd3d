/* Plans the encoding or rotation of trellis groups: cuts it into chunks and picks the kernel. */
#include "job.h"

#include "runtime/dispatch.h"
#include "runtime/pool.h"

FX_DISPATCH(fx_chunk_function, fx_tcq_encode_chunk);
FX_DISPATCH(fx_chunk_function, fx_tcq_encode_float64_chunk);
FX_DISPATCH(fx_chunk_function, fx_tcq_transform_chunk);

/* In tiles: about as long as it takes to wake a thread. */
enum { SMALLEST_ENCODED_CHUNK = 12, SMALLEST_TRANSFORMED_CHUNK = 1024 };

/* Ctrl-C is noticed between chunks. */
enum { LARGEST_CHUNK = 4096 };

static int64_t run(fx_tcq_job *job, fx_chunk_function *kernel, int smallest_chunk, int threads) {
    job->tiles_per_row = FX_CEIL_DIV(job->x->cols, FX_TILE);
    job->n_tiles = job->x->rows * job->tiles_per_row;
    job->chunk_tiles = FX_MAX(FX_MIN(job->n_tiles / (16 * threads), LARGEST_CHUNK), smallest_chunk);
    job->fault = FX_NO_FAULT;
    fx_parallel_for(kernel, job, FX_CEIL_DIV(job->n_tiles, job->chunk_tiles), threads);
    return job->fault;
}

int64_t fx_tcq_encode(const fx_tensor *x, fx_tcq_options options, uint8_t *out, int threads) {
    fx_tcq_job job = {.x = x, .out = out, .options = options};
    const int k = options.k;
    memcpy(job.levels, options.levels, FX_TCQ_STATES(k) * sizeof(float));
    for (int p = 0; p < 1 << k; p++)
        for (int h = 0; h < FX_TCQ_SURVIVORS; h++)
            job.by_branch[p * FX_TCQ_SURVIVORS + h] = job.levels[h << k | p];
    fx_chunk_function *const *kernels =
        options.float64 ? fx_tcq_encode_float64_chunk : fx_tcq_encode_chunk;
    return run(&job, kernels[fx_active_isa()], SMALLEST_ENCODED_CHUNK, threads);
}

int64_t fx_tcq_transform(const fx_tensor *x, fx_tcq_map map, uint8_t *out, int threads) {
    fx_tcq_job job = {.x = x, .out = out, .map = map};
    return run(&job, fx_tcq_transform_chunk[fx_active_isa()], SMALLEST_TRANSFORMED_CHUNK, threads);
}
