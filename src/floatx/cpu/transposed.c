#include "transposed.h"

#include "dispatch.h"
#include "pool.h"

FX_DISPATCH(fx_chunk_function, fx_decode_band);

enum { SMALLEST_SHARED_JOB = 1 << 19 };

void fx_decode_transposed(const fx_tensor *tensor, uint8_t *out, fx_format dtype, int threads) {
    const int64_t matrix_rows = tensor->axes[tensor->n_axes - 1].size;
    /* Bands are aligned in the stored matrix, so a view may begin part of the way through one. */
    fx_transposed_job job = {tensor, out, dtype, matrix_rows,
                             FX_CEIL_DIV(matrix_rows, FX_BAND_ROWS) + 1};
    fx_parallel_for(fx_decode_band[fx_active_isa()], &job,
                    tensor->rows / matrix_rows * job.bands_per_matrix,
                    tensor->rows * tensor->cols < SMALLEST_SHARED_JOB ? 1 : threads);
}
