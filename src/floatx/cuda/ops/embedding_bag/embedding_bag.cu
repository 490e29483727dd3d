/* Pools rows by bags. A thread keeps four columns of one bag in registers and takes its rows in
 * order. The CPU does the same, but for unweighted fused rows of 8 bits.
 *
 *     JIT_LANES           how many threads stand side by side in a row
 *     JIT_MODE            an fx_bag_mode
 *     JIT_OUT_ALIGNMENT   that of the table's part of each row of the output */
#include "ops/embedding_bag/bags.cuh"
#include "tiles/reader.cuh"

enum fx_bag_mode { BAG_SUM, BAG_MEAN, BAG_MAX }; /* as in _base/backend.py */
enum { ROWS_IN_FLIGHT = 4 };

FX_INLINE vf32 pool(vf32 so_far, vf32 x, vf32 weight) {
    return JIT_MODE == BAG_MAX ? choose(is_nan(x), x, maximum(x, so_far))
                               : fmadd(x, weight, so_far);
}

/* A bag with a bad index or bad bounds, which only check=False lets through, gives NaN. */
FX_ROOMY_KERNEL(5)
embedding_bag(FX_ARGUMENT fx_tensor table, FX_ARGUMENT fx_bags bags, const float *weights,
              int64_t padding, uint8_t *out, uint64_t out_cols, uint64_t out_col) {
    const fx_share mine = fx_my_share(table.cols, 4 * JIT_LANES, JIT_LANES);
    const uint64_t bag = mine.row, col = mine.col + mine.first;
    if (bag >= (uint64_t)bags.batch || col >= (uint64_t)table.cols) return;
    const int64_t first = fx_bound(bags, bag), end = fx_bound(bags, bag + 1);
    bool is_good = fx_are_in_order(bags, first, end);

    fx_quad pooled = same_four(JIT_MODE == BAG_MAX ? -infinity() : vf32(0.0f));
    int64_t n_pooled = 0;
    for (int64_t done = first; is_good && done < end; done += ROWS_IN_FLIGHT) {
        /* A place that is not used reads row 0, so that no load waits for a branch. */
        fx_quad x[ROWS_IN_FLIGHT];
        int64_t rows[ROWS_IN_FLIGHT];
        bool is_used[ROWS_IN_FLIGHT];
        FX_UNROLL
        for (int r = 0; r < ROWS_IN_FLIGHT; r++) {
            const int64_t row = fx_named_row(bags, FX_MIN(done + r, end - 1));
            is_good &= row != FX_NO_SUCH_ROW;
            is_used[r] = done + r < end && row >= 0 && row != padding;
            rows[r] = is_used[r] ? row : 0;
        }
        if (!table.rows) continue;
        FX_UNROLL
        for (int r = 0; r < ROWS_IN_FLIGHT; r++) {
            x[r] = fx_read_at(table, rows[r], col);
        }
        FX_UNROLL
        for (int r = 0; r < ROWS_IN_FLIGHT; r++) {
            if (!is_used[r]) continue;
            const vf32 weight = weights ? load_aligned<float>(weights + done + r) : 1.0f;
            FOR_QUAD(j) pooled[j] = pool(pooled[j], x[r][j], weight);
            n_pooled++;
        }
    }

    if (JIT_MODE == BAG_MEAN)
        FOR_QUAD(j)
            pooled[j] = pooled[j] * (splat(1.0f) / (float)(padding < 0 ? end - first : n_pooled));
    if (!n_pooled) pooled = same_four(0.0f);
    if (!is_good) pooled = same_four(as_f32(FX_QUIET_NAN));
    store_quad(out + 4 * (bag * out_cols + out_col + col), pooled, (int)FX_MIN(table.cols - col, 4),
               FX_float32, JIT_OUT_ALIGNMENT);
}
