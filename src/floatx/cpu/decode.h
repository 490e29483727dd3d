/* A call of fx_decode, as its threads see it. */
#ifndef FLOATX_DECODE_H
#define FLOATX_DECODE_H

#include "floatx/floatx.h"

/* Every format is decoded this many values at a time, to float32 in the first-level cache. Larger
 * tiles measured slower: their bursts of streaming stores no longer overlap with arithmetic. */
#define FX_TILE 256

typedef struct {
    const fx_tensor *tensor;
    const int64_t *indices;
    int64_t n_rows;
    uint8_t *out;
    fx_format dtype;
    bool round_operands, stream;
    /* A chunk is some whole rows, or else part of one, so that it is contiguous in `out`. */
    int64_t chunk_rows, chunk_cols, chunks_per_row;
} fx_decode_job;

#endif
