/* Plans the encoders' jobs: cuts them into chunks and picks the kernels. */
#include "job.h"

#include "runtime/dispatch.h"
#include "runtime/pool.h"

FX_DISPATCH(fx_chunk_function, fx_block_maxima_chunk);
FX_DISPATCH(fx_chunk_function, fx_compute_scales_chunk);
FX_DISPATCH(fx_chunk_function, fx_encode_elements_chunk);
FX_DISPATCH(fx_chunk_function, fx_encode_gguf_chunk);
FX_DISPATCH(fx_chunk_function, fx_encode_rowwise_chunk);
FX_DISPATCH(fx_chunk_function, fx_integer_scales_chunk);
FX_DISPATCH(fx_chunk_function, fx_round_integers_chunk);
FX_DISPATCH(fx_chunk_function, fx_feed_gguf_chunk);
FX_DISPATCH(fx_chunk_function, fx_feed_levels_chunk);

/* In values: long enough to be worth waking a thread for. */
enum { ELEMENT_CHUNK = 1 << 19, GGUF_CHUNK = 1 << 16, ROWWISE_CHUNK = 1 << 18 };

static int64_t run(fx_chunk_function *const kernels[], fx_encode_job job, int64_t chunk,
                   int threads) {
    const int64_t rows = job.source->rows, cols = job.source->cols;
    fx_fault fault = FX_NO_FAULT;
    if (!rows || !cols) return fault;
    job.fault = &fault;
    job.chunk_rows = FX_MAX(chunk / cols, 1);
    job.chunk_cols = FX_MIN(chunk, cols);
    job.chunks_per_row = FX_CEIL_DIV(cols, chunk);
    fx_parallel_for(kernels[fx_active_isa()], &job,
                    FX_CEIL_DIV(rows, job.chunk_rows) * job.chunks_per_row, threads);
    return fault;
}

int64_t fx_block_maxima(const fx_tensor *source, const fx_tensor *target, fx_maximum_of of,
                        int threads) {
    const fx_encode_job job = {.source = source, .target = target, .maximum_of = of};
    return run(fx_block_maxima_chunk, job, ELEMENT_CHUNK, threads);
}

void fx_compute_scales(float *maxima, int64_t n, fx_scale_rule rule, fx_format element,
                       float global_scale, void *scales, int threads) {
    fx_scales_job job = {maxima, n, rule, element, global_scale, scales};
    fx_parallel_for(fx_compute_scales_chunk[fx_active_isa()], &job,
                    FX_CEIL_DIV(n, FX_SCALES_PER_CHUNK), threads);
}

int64_t fx_encode_elements(const fx_tensor *source, const fx_tensor *target,
                           fx_element_options options, int threads) {
    const fx_encode_job job = {.source = source, .target = target, .elements = options};
    return run(fx_encode_elements_chunk, job, ELEMENT_CHUNK, threads);
}

int64_t fx_encode_gguf(const fx_tensor *source, const fx_tensor *target,
                       const fx_tensor *importance, int threads) {
    const fx_encode_job job = {.source = source, .target = target, .importance = importance};
    return run(fx_encode_gguf_chunk, job, GGUF_CHUNK, threads);
}

int64_t fx_encode_rowwise(const fx_tensor *source, const fx_tensor *target, int threads) {
    const fx_encode_job job = {.source = source, .target = target};
    const int64_t batch = 16 * source->cols; /* the widest ISA fits this many rows at once */
    return run(fx_encode_rowwise_chunk, job, FX_CEIL_DIV(ROWWISE_CHUNK, batch) * batch, threads);
}

int64_t fx_integer_scales(const fx_tensor *source, const fx_tensor *target,
                          fx_integer_options options, int threads) {
    const fx_encode_job job = {.source = source, .target = target, .integers = options};
    const int64_t chunk = options.searches ? GGUF_CHUNK : ELEMENT_CHUNK;
    return run(fx_integer_scales_chunk, job, FX_MAX(chunk, source->cols), threads);
}

int64_t fx_round_integers(const fx_tensor *source, const fx_tensor *target,
                          fx_format quotient_format, int threads) {
    const fx_encode_job job = {
        .source = source, .target = target, .quotient_format = quotient_format};
    return run(fx_round_integers_chunk, job, ELEMENT_CHUNK, threads);
}

static int64_t feed(fx_chunk_function *const kernels[], fx_feedback_job job, int threads) {
    fx_fault fault = FX_NO_FAULT;
    job.fault = &fault;
    fx_parallel_for(kernels[fx_active_isa()], &job, FX_CEIL_DIV(job.rows, FX_FEEDBACK_ROWS),
                    threads);
    return fault;
}

fx_gguf_runs fx_runs_of_gguf(fx_format format) {
    extern fx_gguf_runs fx_runs_of_scalar(fx_format);
    return fx_runs_of_scalar(format);
}

int64_t fx_feed_gguf(const float *values, const fx_tensor *target, fx_feedback feedback,
                     int threads) {
    const fx_feedback_job job = {values, target->rows, feedback, .format = target->format,
                                 .blocks = (uint8_t *)target->data};
    return feed(fx_feed_gguf_chunk, job, threads);
}

int64_t fx_feed_levels(const float *values, int64_t rows, const fx_levels *levels,
                       fx_feedback feedback, float *out, int threads) {
    const fx_feedback_job job = {values, rows, feedback, .levels = levels, .out = out};
    return feed(fx_feed_levels_chunk, job, threads);
}
