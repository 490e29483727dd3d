/* A call of fx_linear, as its threads see it. */
#ifndef FLOATX_CPU_LINEAR_H
#define FLOATX_CPU_LINEAR_H

#include "decode.h"

/* The weights are unpacked once for this many rows of x. */
#define FX_LINEAR_BATCH 16

/* A tile of x in 8 bits, with one scale for each 32 values as in ggml's Q8_0, but in float32 so
 * that large activations stay finite. Past the end of a row, all is zero. */
typedef struct {
    _Alignas(64) int8_t codes[FX_TILE];
    int32_t excess[FX_TILE / 4]; /* -128 times the sum of four codes; see dot_quads */
    float scale[FX_TILE / 16];
    float sum[FX_TILE / 16]; /* of the 16 values that the codes stand for */
} fx_int8_tile;

typedef struct {
    const fx_tensor *x, *weights;
    int64_t first_x_row;
    int n_x_rows;
    int64_t tiles_per_row;
    void *tiles; /* [n_x_rows][tiles_per_row] of fx_int8_tile, or of float[FX_TILE] */
    float *out;  /* [n_x_rows][weights->rows] */
    int64_t chunk_rows;
} fx_linear_job;

#endif
