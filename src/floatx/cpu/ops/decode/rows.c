/* One chunk of a decode: from a reader to a writer. */
#include "job.h"
#include "tiles/reader.h"
#include "narrowing.h"
#include "scaled_tables.h"
#include "tiles/writer.h"

/* Scattered rows defeat the hardware's prefetcher, so the start of each is fetched this early. */
enum { ROWS_AHEAD = 4, BYTES_AHEAD = 512 };

FX_INLINE void prefetch_row(const fx_tensor *tensor, int64_t number) {
    const fx_format_info *format = &fx_formats[tensor->format];
    const int64_t n_bytes = tensor->cols * format->block_bytes;
    const uintptr_t row = (uintptr_t)fx_locate_row(tensor, number).data;
    for (int i = 0; i < BYTES_AHEAD && i * format->block_values < n_bytes; i += FX_LINE)
        __builtin_prefetch((const void *)(row + i));
}

#define STREAM_FUNCTION(name, ...) [FX_##name] = FX_KERNEL(fx_stream_##name),
static fx_short_cut *const stream_functions[FX_FORMAT_COUNT] = {
    [FX_float32] = NULL,
#if FX_STREAMS_VECTORS
    FX_GGUF_FORMATS(STREAM_FUNCTION)
#endif
#if FX_LANES == 16
        FX_TRELLIS_FORMATS(STREAM_FUNCTION)
#endif
};

FX_INLINE void decode_chunk(const fx_decode_job *job, int64_t chunk, fx_format dtype) {
    const fx_tensor *tensor = job->tensor;
    const int64_t first_row = chunk / job->chunks_per_row * job->chunk_rows;
    const int64_t first_col = chunk % job->chunks_per_row * job->chunk_cols;
    const int64_t n_rows = FX_MIN(job->chunk_rows, job->n_rows - first_row);
    const int64_t n_cols = FX_MIN(job->chunk_cols, tensor->cols - first_col);

    fx_reader reader;
    fx_open_reader(&reader, tensor, job->round_operands ? dtype : FX_float32);
    if (job->indices) reader.lookahead = tensor->cols > 4 * FX_TILE ? BYTES_AHEAD : 0;

    fx_scaled_tables tables;
    const bool worth_tables =
        dtype != FX_float32 && n_cols >= FX_TILE && n_rows * n_cols >= 1 << 15;
    fx_short_cut *short_cut = worth_tables ? fx_open_scaled_tables(&reader, dtype, &tables) : NULL;
    if (!short_cut && dtype != FX_float32) short_cut = fx_narrowing_short_cut(&reader, dtype);
    if (dtype == FX_float32 && job->stream) short_cut = stream_functions[tensor->format];
    if (tensor->adjustments.any) short_cut = NULL;

    fx_writer_buffers buffers;
    uint8_t *out = job->out + (first_row * tensor->cols + first_col) * fx_dtype_bytes(dtype);
    fx_writer writer = fx_open_writer(&buffers, out, n_rows * n_cols, dtype, job->stream);

    for (int64_t row = first_row, n_run = 1; row < first_row + n_rows; row += n_run) {
        if (n_cols == tensor->cols)
            n_run = fx_seek_run(&reader, job->indices, row, first_row + n_rows - row);
        else
            fx_seek(&reader, job->indices ? job->indices[row] : row, first_col);
        const int64_t ahead = row + FX_MAX(n_run, ROWS_AHEAD), end = first_col + n_run * n_cols;
        for (int64_t i = ahead; job->indices && i < FX_MIN(ahead + n_run, job->n_rows); i++)
            prefetch_row(tensor, job->indices[i]);

        for (int64_t left; (left = end - reader.col) > 0;) {
            if (short_cut && left >= FX_TILE) {
                fx_writer lent = writer; /* so that ours stays in registers */
                short_cut(&reader, &lent, left / FX_TILE, &tables);
                writer.next = lent.next, writer.n_waiting = lent.n_waiting;
                if (!(left = end - reader.col)) break;
            }
            const int n = (int)FX_MIN(left, FX_TILE);
            fx_read(&reader, n, fx_next_tile(&writer));
            fx_write_tile(&writer, n);
        }
    }
    fx_close_writer(&writer);
}

void FX_KERNEL(fx_decode_chunk)(void *context, int64_t chunk) {
    const fx_decode_job *job = context;
    FX_WITH_DTYPE(job->dtype, dtype, decode_chunk(job, chunk, dtype));
}
