/* Decodes a tensor, or some of its rows. */
#ifndef FLOATX_DECODE_JOB_H
#define FLOATX_DECODE_JOB_H

#include "tiles/tile.h"

typedef struct {
    fx_format dtype;     /* float32, float16 or bfloat16 */
    bool round_operands; /* round code and scale to `dtype` first */
    bool fresh;          /* `out` has just been allocated */
    int threads;
} fx_decode_options;

/* Decodes the rows that `indices` names, or all n_rows if it is NULL, into the contiguous array
 * `out`, which may have any alignment. */
void fx_decode(const fx_tensor *tensor, const int64_t *indices, int64_t n_rows, void *out,
               fx_decode_options options);

/* That call, as rows.c sees it. */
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

/* The rows whose 4-bit codes fill a cache line. */
#define FX_BAND_ROWS 128

/* And as bands.c does, for all of a tensor that is `in_bands`. A chunk is one band of one matrix.
 */
typedef struct {
    const fx_tensor *tensor;
    uint8_t *out;
    fx_format dtype;
    int64_t matrix_rows, bands_per_matrix;
} fx_band_job;

#endif
