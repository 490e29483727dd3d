/* Encoding to the fused row formats. */
#ifndef FLOATX_ROWWISE_ENCODE_H
#define FLOATX_ROWWISE_ENCODE_H

#include "floatx/floatx.h"

/* Encodes `source`, which has at least one column, into the contiguous `out`. Returns -1, or the
 * number of the first row that the format cannot hold. */
int64_t fx_encode_rowwise(const fx_tensor *source, fx_format format, uint8_t *out, int threads);

/* That call, as its threads see it. */
typedef struct {
    const fx_tensor *source;
    fx_format format;
    uint8_t *out;
    int64_t chunk_rows;
    _Atomic int64_t first_bad_row; /* the row count if there is none */
} fx_rowwise_job;

#endif
