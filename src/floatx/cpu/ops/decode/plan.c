/* Plans a decode: cuts it into chunks and picks the kernel. */
#include "job.h"

#include "runtime/dispatch.h"
#include "runtime/pool.h"

FX_DISPATCH(fx_chunk_function, fx_decode_chunk);
FX_DISPATCH(fx_chunk_function, fx_decode_band);

enum {
    /* Fewer values than this are done sooner than a sleeping thread would have helped. */
    SMALLEST_SHARED_JOB = 1 << 19,
    SMALLEST_CHUNK = 1 << 16,
    /* Spans a few huge pages, so that two threads seldom fault on the same one. */
    LARGEST_CHUNK = 1 << 22,
    /* An output this large would not stay in cache, so its old contents are not worth reading.
     * Fresh pages are the exception: the kernel's zeroing has just brought them into cache. */
    SMALLEST_STREAMED_BYTES = 8 << 20,
};

static int64_t values_per_chunk(int64_t n_values, int threads) {
    if (threads == 1 || n_values < SMALLEST_SHARED_JOB) return n_values;
    const int64_t share = FX_MIN(FX_MAX(n_values / threads / 8, SMALLEST_CHUNK), LARGEST_CHUNK);
    return share / FX_TILE * FX_TILE;
}

static void decode_bands(const fx_tensor *tensor, uint8_t *out, fx_format dtype, int threads) {
    const int64_t matrix_rows = tensor->axes[tensor->n_axes - 1].size;
    /* Bands are aligned in the stored matrix, so a view may begin part of the way through one. */
    fx_band_job job = {tensor, out, dtype, matrix_rows, FX_CEIL_DIV(matrix_rows, FX_BAND_ROWS) + 1};
    fx_parallel_for(fx_decode_band[fx_active_isa()], &job,
                    tensor->rows / matrix_rows * job.bands_per_matrix, threads);
}

void fx_decode(const fx_tensor *tensor, const int64_t *indices, int64_t n_rows, void *out,
               fx_decode_options options) {
    const fx_format dtype = options.dtype;
    const int64_t n_values = n_rows * tensor->cols;
    if (!n_values) return;
    if (tensor->in_bands && !indices) {
        decode_bands(tensor, out, dtype, n_values < SMALLEST_SHARED_JOB ? 1 : options.threads);
        return;
    }
    const int64_t chunk = values_per_chunk(n_values, options.threads);
    fx_decode_job job = {
        .tensor = tensor,
        .indices = indices,
        .n_rows = n_rows,
        .out = out,
        .dtype = dtype,
        .round_operands = options.round_operands,
        .stream =
            !options.fresh && n_values * fx_formats[dtype].block_bytes >= SMALLEST_STREAMED_BYTES,
        .chunk_rows = FX_MAX(chunk / tensor->cols, 1),
        .chunk_cols = FX_MIN(chunk, tensor->cols),
        .chunks_per_row = FX_CEIL_DIV(tensor->cols, chunk),
    };
    fx_parallel_for(fx_decode_chunk[fx_active_decode_isa(tensor->format, dtype)], &job,
                    FX_CEIL_DIV(n_rows, job.chunk_rows) * job.chunks_per_row, options.threads);
}
