/* Plans the encoders' jobs: cuts them into chunks and picks the kernels. */
#include "encode.h"

#include "dispatch.h"
#include "pool.h"

FX_DISPATCH(fx_chunk_function, fx_block_maxima_chunk);
FX_DISPATCH(fx_chunk_function, fx_compute_scales_chunk);
FX_DISPATCH(fx_chunk_function, fx_encode_elements_chunk);
FX_DISPATCH(fx_chunk_function, fx_encode_gguf_chunk);

/* In values: long enough to be worth waking a thread for. */
enum { ELEMENT_CHUNK = 1 << 19, GGUF_CHUNK = 1 << 16 };

static void run(fx_chunk_function *const kernels[], fx_encode_job *job, int64_t chunk,
                int threads) {
    const int64_t rows = job->source->rows, cols = job->source->cols;
    if (!rows || !cols) return;
    job->chunk_rows = FX_MAX(chunk / cols, 1);
    job->chunk_cols = FX_MIN(chunk, cols);
    job->chunks_per_row = FX_CEIL_DIV(cols, chunk);
    fx_parallel_for(kernels[fx_active_isa()], job,
                    FX_CEIL_DIV(rows, job->chunk_rows) * job->chunks_per_row, threads);
}

void fx_block_maxima(const fx_tensor *source, const fx_tensor *target, fx_maximum_of of,
                     int64_t *fault, int threads) {
    fx_encode_job job = {.source = source, .target = target, .fault = fault, .maximum_of = of};
    run(fx_block_maxima_chunk, &job, ELEMENT_CHUNK, threads);
}

void fx_compute_scales(float *maxima, int64_t n, fx_scale_rule rule, fx_format element,
                       float global_scale, void *scales, int threads) {
    fx_scales_job job = {maxima, n, rule, element, global_scale, scales};
    fx_parallel_for(fx_compute_scales_chunk[fx_active_isa()], &job,
                    FX_CEIL_DIV(n, FX_SCALES_PER_CHUNK), threads);
}

void fx_encode_elements(const fx_tensor *source, const fx_tensor *target,
                        fx_element_options options, int64_t *fault, int threads) {
    fx_encode_job job = {.source = source, .target = target, .fault = fault, .elements = options};
    run(fx_encode_elements_chunk, &job, ELEMENT_CHUNK, threads);
}

void fx_encode_gguf(const fx_tensor *source, const fx_tensor *target, const fx_tensor *importance,
                    int64_t *fault, int threads) {
    fx_encode_job job = {
        .source = source, .target = target, .fault = fault, .importance = importance};
    run(fx_encode_gguf_chunk, &job, GGUF_CHUNK, threads);
}
