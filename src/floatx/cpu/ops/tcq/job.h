/* Encoding and rotating trellis groups (floatx/formats/trellis.h). Decoding goes through fx_decode.
 *
 * `x` may be in any format, with rows of whole groups. `out` is contiguous. Both functions return
 * an fx_fault: the start of the first group that they refuse. */
#ifndef FLOATX_TCQ_JOB_H
#define FLOATX_TCQ_JOB_H

#include "floatx/formats/trellis.h"
#include "runtime/fault.h"
#include "tiles/tile.h"

typedef struct {
    int k;
    const float *levels;
    float alpha;
    bool float64;
} fx_tcq_options;

int64_t fx_tcq_encode(const fx_tensor *x, fx_tcq_options options, uint8_t *out, int threads);

/* Writes float32. Only FX_TCQ_WHITEN refuses a group: one whose length is not finite. */
int64_t fx_tcq_transform(const fx_tensor *x, fx_tcq_map map, uint8_t *out, int threads);

/* A call of either, as its threads see it. A chunk is a run of the reader's tiles. */
typedef struct {
    const fx_tensor *x;
    uint8_t *out;
    int64_t n_tiles, tiles_per_row, chunk_tiles;
    fx_fault fault;

    fx_tcq_map map;
    fx_tcq_options options;
    /* The codebook twice: by state s, and as [s % 2^k][s >> k]. */
    _Alignas(64) float levels[FX_TCQ_STATES(3)];
    _Alignas(64) float by_branch[FX_TCQ_STATES(3)];
} fx_tcq_job;

#endif
