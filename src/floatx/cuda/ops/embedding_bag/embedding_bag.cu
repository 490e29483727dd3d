/* Pools rows by bags. A thread keeps four columns of one bag in registers and takes its rows in
 * order. The CPU does the same, but for unweighted rowwise8.
 *
 *     JIT_LANES           how many threads stand side by side in a row
 *     JIT_MODE            an fx_bag_mode
 *     JIT_INDEX_BYTES     4 or 8
 *     JIT_OUT_ALIGNMENT   that of the output's rows */
#include "tiles/reader.cuh"

enum fx_bag_mode { BAG_SUM, BAG_MEAN, BAG_MAX }; /* as in _base/backend.py */
enum { ROWS_IN_FLIGHT = 4 };

FX_INLINE int64_t index_at(const void *indices, int64_t i) {
    return JIT_INDEX_BYTES == 4 ? load_aligned<int32_t>((const int32_t *)indices + i)
                                : load_aligned<int64_t>((const int64_t *)indices + i);
}

FX_INLINE vf32 pool(vf32 so_far, vf32 x, vf32 weight) {
    return JIT_MODE == BAG_MAX ? choose(is_nan(x), x, maximum(x, so_far))
                               : fmadd(x, weight, so_far);
}

/* A bag with a bad index or bad bounds, which only check=False lets through, gives NaN. */
FX_ROOMY_KERNEL(5)
embedding_bag(FX_ARGUMENT fx_tensor table, const void *indices, int64_t n_indices,
              const float *weights, const int64_t *bounds, uint64_t n_bags, int64_t padding,
              uint8_t *out) {
    const fx_share mine = fx_my_share(table.cols, 4 * JIT_LANES, JIT_LANES);
    const uint64_t bag = mine.row, col = mine.col + mine.first;
    if (bag >= n_bags || col >= (uint64_t)table.cols) return;
    const int64_t first = bounds[bag], end = bounds[bag + 1];
    bool is_good = 0 <= first && first <= end && end <= n_indices && (table.rows || first == end);

    fx_quad pooled = same_four(JIT_MODE == BAG_MAX ? as_f32(0xFF800000) : vf32(0.0f));
    int64_t n_pooled = 0;
    for (int64_t done = first; is_good && done < end; done += ROWS_IN_FLIGHT) {
        /* A place that is not used reads row 0, so that no load waits for a branch. */
        fx_quad x[ROWS_IN_FLIGHT];
        bool is_used[ROWS_IN_FLIGHT];
        FX_UNROLL
        for (int r = 0; r < ROWS_IN_FLIGHT; r++) {
            const int64_t row = index_at(indices, FX_MIN(done + r, end - 1));
            const bool exists = (uint64_t)row < (uint64_t)table.rows;
            is_good &= exists;
            is_used[r] = done + r < end && row != padding;
            x[r] = fx_read_at(table, exists && is_used[r] ? row : 0, col);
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
        FOR_QUAD(j) pooled[j] = pooled[j] * (splat(1.0f) / (float)n_pooled);
    if (!n_pooled) pooled = same_four(0.0f);
    if (!is_good) pooled = same_four(as_f32(FX_QUIET_NAN));
    store_quad(out + 4 * (bag * table.cols + col), pooled, (int)FX_MIN(table.cols - col, 4),
               FX_float32, JIT_OUT_ALIGNMENT);
}
