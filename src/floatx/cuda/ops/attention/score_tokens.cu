/* The scores of some keys, with their centre, the cap and the mask brought in.
 *
 *     JIT_QUERY   the queries' format
 *     JIT_MASK    the mask's, which is uint8 for booleans, or FX_ABSENT */
#include "ops/attention/tokens.cuh"

/* As in cpu/ops/attention/job.h. */
struct fx_scoring {
    const uint8_t *queries;
    int64_t n_queries, n_tokens, window, causal;
    float scale, softcap;
};

/* The tokens of a tile that one row of queries may see. */
struct sight {
    uint64_t row; /* among all heads' */
    int32_t begin, end;
};

FX_INLINE sight sight_of(const fx_scoring &how, const fx_work &work, const token_tile &tile,
                         int r) {
    const uint64_t in_head = FX_MIN(fx_first_row_of(work, tile.block) + r, work.n_rows - 1);
    const int64_t n_later = how.causal ? how.n_queries - 1 - in_head % how.n_queries : 0;
    const int64_t end = how.n_tokens - n_later - (int64_t)tile.position, n = tile.n;
    const auto within = [=](int64_t t) { return (int32_t)FX_MIN(FX_MAX(t, 0), n); };
    return {fx_head_of(work, tile.block) * work.n_rows + in_head, within(end - how.window),
            within(end)};
}

FX_INLINE vf32 dot(fx_quad a, fx_quad b) {
    return fmadd(a[3], b[3], fmadd(a[2], b[2], fmadd(a[1], b[1], a[0] * b[0])));
}

/* Sums each of four numbers over a token's lanes, and gives lane l the sum of number l % 4. In the
 * first two steps a lane passes on half of what it has, which halves their shuffles. */
FX_INLINE vf32 fold(fx_quad x) {
    const auto halve = [](vf32 a, vf32 b, int bit) {
        return choose(fx_lane() & bit, b, a) + exchange(choose(fx_lane() & bit, a, b), bit);
    };
    vf32 sum = halve(halve(x[0], x[1], 1), halve(x[2], x[3], 1), 2);
    FX_UNROLL
    for (int bit = 4; bit < JIT_LANES; bit *= 2) sum = sum + exchange(sum, bit);
    return sum;
}

/* Fills `dots` for the stored keys, and returns the products with their mean. */
FX_INLINE fx_quad multiply(const fx_tensor &keys, const fx_side &side, const token_tile &tile,
                           const fx_scoring &how, const sight *sights, fx_aligned_quad *dots) {
    fx_quad of_mean = same_four(0.0f);
#pragma unroll 1
    for (uint32_t done = 0; done < side.size; done += 4 * JIT_LANES) {
        const uint32_t channel = done + 4 * (fx_lane() % JIT_LANES);
        const fx_quad mean = mean_of(tile, side, channel);
        quad_of<fx_quad> queries;
        FOR_QUAD(r) {
            FOR_QUAD(j) {
                const uint64_t i = sights[r].row * side.size + channel + j;
                queries[r][j] = channel + j < side.size
                                    ? load_element(JIT_QUERY, how.queries, i) * how.scale
                                    : 0.0f;
            }
            of_mean[r] = of_mean[r] + dot(queries[r], mean);
            if (JIT_ROTATED) rotate(queries[r]);
        }
        for_my_tokens(keys, side, tile, channel, [&](uint32_t t, fx_quad key) {
            fx_quad parts;
            FOR_QUAD(r) parts[r] = dot(queries[r], key);
            const vf32 sum = fold(parts);
            vf32 &kept = dots[t][fx_lane() % 4];
            if (fx_lane() % JIT_LANES < 4) kept = done ? kept + sum : sum;
        });
    }
    FOR_QUAD(r) of_mean[r] = sum_over(of_mean[r], JIT_LANES);
    __syncwarp();
    return of_mean;
}

/* A hidden score may be anything, even NaN. */
FX_INLINE vf32 masked(vf32 score, const fx_tensor &mask, const uint8_t *row, uint64_t position) {
    if (JIT_MASK == FX_ABSENT) return score;
    const vf32 bias = load_element(JIT_MASK, row, mask.cols == 1 ? 0 : position);
    if (JIT_MASK == FX_uint8) return choose(as_u32(bias), score, HIDDEN);
    return choose(is_hidden(bias), bias, score + bias);
}

FX_ROOMY_KERNEL(4)
score_tokens(FX_ARGUMENT fx_tensor keys, FX_ARGUMENT fx_side side, FX_ARGUMENT fx_work work,
             FX_ARGUMENT fx_scoring how, FX_ARGUMENT fx_tensor mask) {
    __shared__ fx_aligned_quad all_dots[FX_WARPS_PER_BLOCK][FX_TOKEN_TILE];
    fx_aligned_quad *dots = all_dots[fx_warp_in_block()];
    token_tile tile;
    if (!open_tile(keys, side, work, tile)) return;
    sight sights[4];
    bool sees_any = false;
    FOR_QUAD(r)
        sights[r] = sight_of(how, work, tile, r), sees_any |= sights[r].begin < sights[r].end;
    const fx_quad of_mean =
        sees_any ? multiply(keys, side, tile, how, sights, dots) : same_four(0.0f);

    const vf32 factor = factor_of(tile, side);
    quad_of<const uint8_t *> masks;
    FOR_QUAD(r)
        masks[r] = JIT_MASK == FX_ABSENT ? nullptr : fx_locate_row(&mask, sights[r].row).data;
#pragma unroll 1
    for (int32_t t = fx_lane(); t < FX_TOKEN_TILE; t += FX_WARP) {
        fx_quad scores = same_four(HIDDEN);
        FOR_QUAD(r) {
            if (t < sights[r].begin || t >= sights[r].end) continue;
            vf32 score = (dots[t][r] + of_mean[r]) * factor;
            if (as_u32(how.softcap)) score = hyperbolic_tangent(score / how.softcap) * how.softcap;
            scores[r] = masked(score, mask, masks[r], tile.position + t);
        }
        work.scores[tile.slot * FX_TOKEN_TILE + t] = {scores};
    }
}
