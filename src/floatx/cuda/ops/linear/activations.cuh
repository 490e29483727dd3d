/* x as `linear` reads it: each row in whole tiles, padded with zeros. A tile is 32 runs of 32
 * values, and lies so that the loads of a warp coalesce when each lane takes a run.
 *
 *     JIT_INT8      x is rounded to 8 bits, with a scale for each run
 *     JIT_BY_RUNS   for float32: a lane takes a run, and not every 32nd quad */
#ifndef FLOATX_CUDA_ACTIVATIONS_CUH
#define FLOATX_CUDA_ACTIVATIONS_CUH

#include "tiles/reader.cuh"

enum { FX_RUN = 32, FX_RUN_QUADS = FX_RUN / 4 };
static_assert(FX_TILE == FX_WARP * FX_RUN);

struct fx_float_tile {
    uint4 quads[FX_RUN_QUADS][FX_WARP];
};

struct fx_int8_tile {
    uint4 codes[2][FX_WARP];  /* of each half of a run */
    uint4 summaries[FX_WARP]; /* as float32: the scale, each half's sum of codes, and the run's */
};

/* Where quad q of a lane begins among the values of a tile. */
FX_INLINE uint32_t fx_quad_position(uint32_t lane, uint32_t q) {
    return JIT_BY_RUNS ? FX_RUN * lane | 4 * q : 4 * FX_WARP * q | 4 * lane;
}

#endif
