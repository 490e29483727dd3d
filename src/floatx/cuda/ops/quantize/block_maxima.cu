/* Raises each of the target's scales to the largest value of its block.
 *
 *     JIT_LANES      how many threads share a tile
 *     JIT_SHARING    how many neighbouring threads always have their quads in one block
 *     JIT_OF         an fx_maximum_of
 *     JIT_TARGET_*   the target's fx_scaling */
#include "tiles/reader.cuh"

#include "ops/quantize/stores.cuh"

/* Positive floats order as signed integers do, and negative ones against unsigned integers. */
FX_INLINE void raise_to(float *shared, vf32 x) {
    if ((vi32)as_u32(x) >= 0)
        atomicMax((int32_t *)shared, (vi32)as_u32(x));
    else
        atomicMin((uint32_t *)shared, as_u32(x));
}

FX_KERNEL block_maxima(FX_ARGUMENT fx_tensor source, FX_ARGUMENT fx_tensor target,
                       uint64_t *fault) {
    const fx_share mine = fx_my_share(source.cols, FX_TILE, JIT_LANES);
    /* Every thread of a warp takes part in the shuffles, if need be by repeating another's work. */
    if (mine.row >= (uint64_t)source.rows && JIT_LANES == FX_WARP) return;
    const uint64_t row = FX_MIN(mine.row, (uint64_t)source.rows - 1);
    const fx_tile tile = fx_seek(source, row, mine.col);
    const fx_tile blocks = fx_seek(target, row, mine.col, FX_SCALING(JIT_TARGET));

    /* One atomic operation serves all of a thread's values that follow each other in a block. */
    float *maxima = (float *)target.scale.data;
    const bool leads = threadIdx.x % JIT_SHARING == 0;
    int64_t block = -1;
    vf32 largest = 0.0f;
    const auto offer = [&](vf32 x, int64_t its_block) {
        if (its_block != block && block >= 0) raise_to(maxima + block, largest);
        largest = its_block == block ? maximum(largest, x) : x;
        block = its_block;
    };

#pragma unroll 2
    for (uint32_t done = 0; done < tile.n; done += 4 * JIT_LANES) {
        const uint32_t i = FX_MIN(done + mine.first, (tile.n - 1) / 4 * 4);
        fx_quad x = fx_read(tile, i);
        FOR_QUAD(j) {
            if (!is_finite(x[j]))
                fx_report_fault(fault, row * source.cols + tile.col + fx_within(tile, i, j));
            x[j] = measured(x[j], JIT_OF);
        }
        if (JIT_TARGET_WHOLE_QUADS) {
            const vf32 of_quad = maximum(maximum(x[0], x[1]), maximum(x[2], x[3]));
            const vf32 of_all = greatest_over(of_quad, JIT_SHARING);
            if (leads) offer(of_all, fx_scale_index(blocks, i));
        } else {
            FOR_QUAD(j) offer(x[j], fx_scale_index(blocks, fx_within(blocks, i, j)));
        }
    }
    if (block >= 0) raise_to(maxima + block, largest);
}
