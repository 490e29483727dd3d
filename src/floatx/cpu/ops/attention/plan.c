/* Cuts attention into chunks, by its shape alone, and joins the pieces of the context. */
#include <math.h>
#include <stdlib.h>

#include "job.h"
#include "runtime/dispatch.h"
#include "runtime/pool.h"

FX_DISPATCH(fx_chunk_function, fx_attention_chunk);

enum {
    SHORTEST_PIECE = 1024,      /* tokens */
    ENOUGH_CHUNKS = 64,         /* with so many, the context stays whole */
    SMALLEST_SHARED = 1 << 20,  /* products */
    FEWEST_ROWS_THAT_COUNT = 4, /* unpacking costs as much as the products of so many */
};

static void join_row(const fx_attention_job *job, int64_t row) {
    const int64_t size = job->call.value_size;
    float peak = -INFINITY, total = 0, *out = fx_piece_sums(job, 0, row);
    for (int64_t piece = 0; piece < job->n_pieces; piece++)
        peak = FX_MAX(fx_piece_softmax(job, piece, row)->peak, peak);
    for (int64_t piece = 0; piece < job->n_pieces; piece++) {
        const fx_softmax *part = fx_piece_softmax(job, piece, row);
        const float weight = part->peak == peak ? 1 : expf(part->peak - peak);
        const float *sums = fx_piece_sums(job, piece, row);
        total += weight * part->total;
        for (int64_t i = 0; i < size; i++) out[i] = weight * sums[i] + (piece ? out[i] : 0);
    }
    for (int64_t i = 0; i < size; i++) out[i] = total ? out[i] / total : 0;
    job->call.lse[row] = peak + logf(total);
}

static void join_head(void *context, int64_t head) {
    const fx_attention_job *job = context;
    for (int64_t r = 0; r < job->call.n_rows; r++) join_row(job, head * job->call.n_rows + r);
}

bool fx_attend(const fx_attention *call, int threads) {
    fx_attention_job job = {*call, .n_blocks = FX_CEIL_DIV(call->n_rows, FX_QUERY_BLOCK)};
    const int64_t n_tokens = FX_MAX(call->n_tokens, 1), n_rows = call->n_heads * call->n_rows;
    const int64_t most_pieces = FX_CEIL_DIV(ENOUGH_CHUNKS, call->n_heads * job.n_blocks);
    job.piece_tokens = SHORTEST_PIECE * FX_CEIL_DIV(n_tokens, SHORTEST_PIECE * most_pieces);
    job.n_pieces = FX_CEIL_DIV(n_tokens, job.piece_tokens);

    const int64_t n_later_sums = (job.n_pieces - 1) * n_rows * call->value_size;
    job.softmaxes =
        malloc(job.n_pieces * n_rows * sizeof(fx_softmax) + n_later_sums * sizeof(float));
    if (!job.softmaxes) return false;
    job.later_sums = (float *)(job.softmaxes + job.n_pieces * n_rows);

    const double n_values = (double)n_tokens * call->n_heads * (call->key_size + call->value_size);
    if (n_values * FX_MAX(call->n_rows, FEWEST_ROWS_THAT_COUNT) < SMALLEST_SHARED) threads = 1;
    fx_parallel_for(fx_attention_chunk[fx_active_isa()], &job,
                    call->n_heads * job.n_blocks * job.n_pieces, threads);
    if (!job.lacks_memory) fx_parallel_for(join_head, &job, call->n_heads, 1);
    free(job.softmaxes);
    return !job.lacks_memory;
}

bool fx_put_finite(uint8_t *to, int64_t step, const uint8_t *from, int64_t n_heads, int64_t n_bytes,
                   fx_format format) {
    const uint32_t exponents = format == FX_float32   ? 0x7F800000
                               : format == FX_float16 ? 0x7C007C00
                                                      : 0x7F807F80;
    uint32_t carries = 0; /* one more than an exponent of all ones reaches the sign */
    for (; n_heads; n_heads--, to += step, from += n_bytes) {
        const uint32_t *words = memcpy(to, from, n_bytes);
        for (int64_t i = 0; i < n_bytes / 4; i++)
            carries |= (words[i] & exponents) + (exponents & ~(exponents << 1));
    }
    return !(carries & 0x80008000);
}
