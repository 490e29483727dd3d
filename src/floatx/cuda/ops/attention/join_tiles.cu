/* Joins the softmaxes of all tiles. A warp takes four channels of one row, and its lanes share the
 * tiles.
 *
 *     JIT_DTYPE   the output's */
#include "ops/attention/work.cuh"

FX_KERNEL join_tiles(FX_ARGUMENT fx_work work, uint64_t size, uint8_t *out, float *lse) {
    const uint64_t n_quads = FX_CEIL_DIV(size, 4), quad = fx_warp() % n_quads;
    const uint64_t r = fx_warp() / n_quads % 4, block = fx_warp() / n_quads / 4;
    const uint64_t in_head = fx_first_row_of(work, work.first_block + block) + r;
    if (block >= work.n_blocks || in_head >= work.n_rows) return;
    const uint64_t first = block * work.n_tiles + fx_lane(), end = (block + 1) * work.n_tiles;

    vf32 peak = HIDDEN, total = 0.0f;
    for (uint64_t slot = first; slot < end; slot += FX_WARP)
        peak = raised(peak, work.peaks[slot][r]);
    peak = reduce(peak, FX_WARP, raised);
    fx_quad sums = same_four(0.0f);
#pragma unroll 4
    for (uint64_t slot = first; slot < end; slot += FX_WARP) {
        const vf32 own = work.peaks[slot][r], own_total = work.totals[slot][r];
        if (!as_u32(own_total)) continue;
        const vf32 weight = choose(less(own, peak), exponential(own - peak), 1.0f);
        const fx_aligned_quad part = work.sums[(slot * 4 + r) * n_quads + quad];
        total = fmadd(weight, own_total, total);
        FOR_QUAD(j) sums[j] = fmadd(weight, part[j], sums[j]);
    }
    total = sum_over(total, FX_WARP);
    FOR_QUAD(j) sums[j] = choose(as_u32(total), sum_over(sums[j], FX_WARP) / total, 0.0f);
    if (fx_lane()) return;

    const uint64_t row = fx_head_of(work, work.first_block + block) * work.n_rows + in_head;
    const int n_bytes = fx_dtype_bytes(JIT_DTYPE);
    store_quad(out + (row * size + 4 * quad) * n_bytes, sums, (int)FX_MIN(size - 4 * quad, 4),
               JIT_DTYPE, n_bytes);
    if (quad == 0) lse[row] = fmadd(ptx::log2(total.raw), 0.693147181f, peak).raw;
}
