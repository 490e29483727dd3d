/* What attention's kernels hand each other (tokens.cuh). Blocks of queries go in rounds, so that
 * memory does not grow with queries times tokens. */
#ifndef FLOATX_CUDA_WORK_CUH
#define FLOATX_CUDA_WORK_CUH

#include "lanes/quad.cuh"
#include "lanes/warp.cuh"

#include "floatx/lanes/exp.h"

enum { FX_TOKEN_TILE = 128 }; /* as in __init__.py */

#define HIDDEN (-infinity())

/* A slot is one tile for one block. */
struct fx_work {
    fx_aligned_quad *scores;         /* [slot][token] */
    fx_aligned_quad *peaks, *totals; /* [slot]: the sum of exp(score - peak) is the total */
    fx_aligned_quad *sums; /* [slot][row][quad of channels], unless all four totals are 0 */
    uint64_t first_block, n_blocks, n_tiles;
    uint64_t n_rows; /* of queries, for each head of keys */
};

FX_INLINE uint64_t fx_head_of(const fx_work &work, uint64_t block) {
    return block / FX_CEIL_DIV(work.n_rows, 4);
}

/* Among its head's. The last block's may be past their end. */
FX_INLINE uint64_t fx_first_row_of(const fx_work &work, uint64_t block) {
    return block % FX_CEIL_DIV(work.n_rows, 4) * 4;
}

FX_INLINE bool is_hidden(vf32 score) { return as_u32(score) == as_u32(HIDDEN); }

/* A NaN raises no peak, and shows in the total. */
FX_INLINE vf32 raised(vf32 peak, vf32 score) { return choose(less(peak, score), score, peak); }

FX_INLINE vf32 fx_power_of_two(vi32 exponent) { return as_f32((vu32)(exponent + 127) << 23); }

#endif
