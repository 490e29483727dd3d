/* Attention on keys and values of any format. */
#ifndef FLOATX_ATTENTION_JOB_H
#define FLOATX_ATTENTION_JOB_H

#include <stdatomic.h>

#include "tiles/tile.h"

/* The softmax advances by this many tokens, which also share a centre. */
#define FX_TOKEN_TILE 128

/* Keys or values. Each head has an equal share of the rows, and a row holds 1, 2, 4 or 8 tokens.
 *
 * With `centres`, a token is (stored + mean) * 2^exponent. Each tile of each head then has float16
 * numbers there: a mean for each channel, and last the exponent. */
typedef struct {
    const fx_tensor *tensor;
    const uint8_t *centres;
} fx_tokens;

/* Tokens `position` onwards of the context, which are a head's tokens `skip` onwards. With centres
 * or several tokens to a row, nothing is skipped. */
typedef struct {
    fx_tokens keys, values;
    int64_t position, skip, n_tokens;
} fx_segment;

typedef struct {
    const float *queries; /* [n_heads][n_rows][key_size]: all the rows that share a head's keys */
    int64_t n_heads, n_rows, key_size, value_size;
    int64_t n_queries; /* of a query head, which has that many rows */

    const fx_segment *segments;
    int64_t n_segments, n_tokens;

    /* A row for each row of queries, or NULL: uint8 that is 0 to hide, or floats to add. A single
     * column serves all tokens. */
    const fx_tensor *mask;
    bool causal;
    int64_t window;       /* the most tokens that a query sees, counting back from its last */
    float scale, softcap; /* 0 for no cap */

    float *out; /* [n_heads][n_rows][value_size] */
    float *lse; /* [n_heads][n_rows] */
} fx_attention;

/* Returns false if memory runs out. */
bool fx_attend(const fx_attention *call, int threads);

/* Copies each head's n_bytes of floats, whole words, to where heads are `step` bytes apart. Returns
 * whether all are finite. */
bool fx_put_finite(uint8_t *to, int64_t step, const uint8_t *from, int64_t n_heads, int64_t n_bytes,
                   fx_format format);

/* Keys and values are unpacked once for this many rows of queries. */
#define FX_QUERY_BLOCK 48

/* A softmax under way: the sum of exp(score - peak) so far. */
typedef struct {
    float peak, total;
} fx_softmax;

/* That call, as its threads see it. A chunk is one block of a head's rows, on one piece of the
 * context. It leaves sums that are not yet divided by their total. */
typedef struct {
    fx_attention call;
    int64_t n_blocks, n_pieces, piece_tokens;
    float *later_sums;     /* [n_pieces - 1] like `out`, which takes the first piece's */
    fx_softmax *softmaxes; /* [n_pieces][n_heads][n_rows] */
    atomic_bool lacks_memory;
} fx_attention_job;

FX_INLINE float *fx_piece_sums(const fx_attention_job *job, int64_t piece, int64_t row) {
    const fx_attention *call = &job->call;
    if (!piece) return call->out + row * call->value_size;
    return job->later_sums + ((piece - 1) * call->n_heads * call->n_rows + row) * call->value_size;
}

FX_INLINE fx_softmax *fx_piece_softmax(const fx_attention_job *job, int64_t piece, int64_t row) {
    return job->softmaxes + piece * job->call.n_heads * job->call.n_rows + row;
}

#endif
