/* Plans an encoding to fused rows. */
#include "rowwise_encode.h"

#include "dispatch.h"
#include "pool.h"

FX_DISPATCH(fx_chunk_function, fx_encode_rowwise_chunk);

enum {
    CHUNK_VALUES = 1 << 18,
    ROW_MULTIPLE = 16, /* the widest ISA fits this many rows at once */
};

int64_t fx_encode_rowwise(const fx_tensor *source, fx_format format, uint8_t *out, int threads) {
    fx_rowwise_job job = {
        .source = source,
        .format = format,
        .out = out,
        .chunk_rows = FX_CEIL_DIV(CHUNK_VALUES, source->cols * ROW_MULTIPLE) * ROW_MULTIPLE,
        .first_bad_row = source->rows,
    };
    fx_parallel_for(fx_encode_rowwise_chunk[fx_active_isa()], &job,
                    FX_CEIL_DIV(source->rows, job.chunk_rows), threads);
    return job.first_bad_row < source->rows ? job.first_bad_row : -1;
}
