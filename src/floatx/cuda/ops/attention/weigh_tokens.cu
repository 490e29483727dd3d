/* Each tile's own softmax, and its values summed by those weights. */
#include "ops/attention/tokens.cuh"

/* Fills `weights`, and returns their totals. */
FX_INLINE fx_quad take_softmax(const fx_work &work, uint64_t slot, fx_aligned_quad *weights) {
    static_assert(FX_TOKEN_TILE == 4 * FX_WARP);
    quad_of<fx_quad> scores;
    FOR_QUAD(i) scores[i] = work.scores[slot * FX_TOKEN_TILE + i * FX_WARP + fx_lane()];
    fx_quad peaks = same_four(HIDDEN), totals = same_four(0.0f);
    FOR_QUAD(r) {
        FOR_QUAD(i) peaks[r] = raised(peaks[r], scores[i][r]);
        peaks[r] = reduce(peaks[r], FX_WARP, raised);
        FOR_QUAD(i) {
            scores[i][r] = exponential(scores[i][r] - choose(is_hidden(peaks[r]), 0.0f, peaks[r]));
            totals[r] = totals[r] + scores[i][r];
        }
        totals[r] = sum_over(totals[r], FX_WARP);
    }
    FOR_QUAD(i) weights[i * FX_WARP + fx_lane()] = {scores[i]};
    if (fx_lane() == 0) work.peaks[slot] = {peaks}, work.totals[slot] = {totals};
    __syncwarp();
    return totals;
}

FX_ROOMY_KERNEL(4)
weigh_tokens(FX_ARGUMENT fx_tensor values, FX_ARGUMENT fx_side side, FX_ARGUMENT fx_work work) {
    __shared__ fx_aligned_quad all_weights[FX_WARPS_PER_BLOCK][FX_TOKEN_TILE];
    fx_aligned_quad *weights = all_weights[fx_warp_in_block()];
    token_tile tile;
    if (!open_tile(values, side, work, tile)) return;
    const fx_quad totals = take_softmax(work, tile.slot, weights);
    if (!as_u32(totals[0] + totals[1] + totals[2] + totals[3])) return;

    const vf32 factor = factor_of(tile, side);
    const uint64_t n_quads = FX_CEIL_DIV(side.size, 4);
#pragma unroll 1
    for (uint32_t done = 0; done < side.size; done += 4 * JIT_LANES) {
        const uint32_t channel = done + 4 * (fx_lane() % JIT_LANES);
        quad_of<fx_quad> sums;
        FOR_QUAD(r) sums[r] = same_four(0.0f);
        for_my_tokens(values, side, tile, channel, [&](uint32_t t, fx_quad value) {
            if (t >= tile.n) return;
            const fx_aligned_quad w = weights[t];
            FOR_QUAD(r)
                FOR_QUAD(j) sums[r][j] = fmadd(w[r], value[j], sums[r][j]);
        });
        const fx_quad mean = mean_of(tile, side, channel);
        FOR_QUAD(r) {
            FOR_QUAD(j) sums[r][j] = sum_across(sums[r][j], JIT_LANES);
            if (JIT_ROTATED) unrotate(sums[r]);
            FOR_QUAD(j) sums[r][j] = fmadd(totals[r], mean[j], sums[r][j]) * factor;
            if (fx_lane() < JIT_LANES && channel < side.size)
                work.sums[(tile.slot * 4 + r) * n_quads + channel / 4] = {sums[r]};
        }
    }
}
