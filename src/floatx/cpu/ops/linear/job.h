/* Products with quantised weights. */
#ifndef FLOATX_LINEAR_JOB_H
#define FLOATX_LINEAR_JOB_H

#include <stdatomic.h>

#include "tiles/tile.h"

/* out[m][n] = the dot product of row m of `x` and row n of `weights`, summed in float32 in an order
 * that does not depend on `threads`. With `int8`, x is first rounded to 8 bits, and the weights
 * must be such as an fx_panel_function takes. Returns false if memory runs out. */
bool fx_linear(const fx_tensor *x, const fx_tensor *weights, float *out, bool int8, int threads);

/* With float32 activations, the weights are unpacked once for this many rows of x. */
#define FX_LINEAR_BATCH 16

/* That call, as its threads see it. */
typedef struct {
    const fx_tensor *x, *weights;
    int64_t first_x_row;
    int n_x_rows;
    /* x in whole tiles: as rows of float32 with zeros past the end, fx_int8_row or fx_int8_block.
     */
    uint8_t *laid_out;
    int64_t tiles_per_row, laid_out_row_bytes;
    float *out; /* [n_x_rows][weights->rows] */
    int64_t chunk_rows;
    _Atomic int64_t next_row; /* that no thread has taken, where they take strips */
} fx_linear_job;

/* A row of x in 8 bits, with one scale for each 32 values as in ggml's Q8_0, but in float32 so that
 * large activations stay finite. It is padded with zeros to fx_padded_groups. Then it begins again,
 * for a tile, to meet the next row of a run of weights. */
typedef struct {
    int8_t *codes;
    int32_t *excess; /* for each four codes; see dot_quads */
    float *quad_sum; /* of those four */
    float *scale;    /* for each group */
    float *sum;      /* likewise, of the values that the codes stand for */
} fx_int8_row;

/* In a row of whole groups, and of whole vectors of that many values. */
FX_INLINE int64_t fx_padded_groups(int64_t cols, int vector) {
    return FX_CEIL_DIV(FX_CEIL_DIV(cols, vector) * vector, FX_GROUP);
}

#define FX_INT8_TILE_BYTES (3 * FX_TILE + 2 * 4 * FX_GROUPS)

FX_INLINE float *fx_float32_x(const fx_linear_job *job, int64_t row) {
    return (float *)(job->laid_out + row * job->laid_out_row_bytes);
}

FX_INLINE fx_int8_row fx_int8_x(const fx_linear_job *job, int64_t row) {
    const int64_t n_groups = (job->tiles_per_row + 1) * FX_GROUPS;
    int8_t *codes = (int8_t *)job->laid_out + row * job->laid_out_row_bytes;
    int32_t *excess = (int32_t *)(codes + n_groups * FX_GROUP);
    float *quad_sum = (float *)(excess + 4 * n_groups), *scale = quad_sum + 4 * n_groups;
    return (fx_int8_row){codes, excess, quad_sum, scale, scale + n_groups};
}

/* Many rows of x meet the weights in strips, of this many rows. */
#define FX_STRIP_ROWS 64
#define FX_BLOCK 32
#define FX_BLOCK_ROWS 4

/* The same rounding. If the weights' scale holds for the whole block, so do the first `sum` and
 * `excess`. */
typedef struct {
    int8_t codes[FX_BLOCK];
    float scale, sum[2];
    int32_t excess[2];
} fx_int8_block;

/* The blocks of a tile of FX_BLOCK_ROWS rows. They lie in the order in which a strip reads them. */
FX_INLINE fx_int8_block (*fx_int8_blocks(const fx_linear_job *job, int64_t tile, int64_t row_group))
    [FX_BLOCK_ROWS] {
        const int64_t number = tile * FX_CEIL_DIV(job->n_x_rows, FX_BLOCK_ROWS) + row_group;
        return (fx_int8_block(*)[FX_BLOCK_ROWS])job->laid_out + number * (FX_TILE / FX_BLOCK);
    }

#endif
