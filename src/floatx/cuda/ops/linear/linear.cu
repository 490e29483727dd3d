/* x @ weights.T for a few rows of x. A warp takes a row of weights, and unpacks it once for all.
 *
 *     JIT_BATCH   how many sums a thread keeps: at least the rows of x, and at most MAX_BATCH
 *     JIT_INT8    the weights have integer levels, and x has been rounded to 8 bits as well */
#include "ops/linear/activations.cuh"

enum { MAX_BATCH = 8 }; /* as in __init__.py */

#define FOR_BATCH(m)                    \
    FX_UNROLL                           \
    for (int m = 0; m < MAX_BATCH; m++) \
        if (m < JIT_BATCH)

/* `starts` tells where each row of x begins, in values. */
FX_INLINE void add_floats(const fx_tile &tile, const float *x, const uint64_t *starts, vf32 *sums) {
    const auto add = [&](uint32_t i) {
        fx_quad w = fx_read(tile, i);
        if (!JIT_WHOLE_QUADS)
            FOR_QUAD(j) w[j] = choose(i + j < tile.n, w[j], 0.0f);
        FOR_BATCH(m) {
            const fx_quad values = load_aligned_quad(x + starts[m] + tile.col + i);
            FOR_QUAD(j) sums[m] = fmadd(w[j], values[j], sums[m]);
        }
    };
    if (tile.n == FX_TILE && JIT_BATCH == 1) { /* with all loads on their way at once */
        FX_UNROLL
        for (uint32_t done = 0; done < FX_TILE; done += 4 * FX_WARP) add(done + 4 * fx_lane());
    } else {
#pragma unroll 1
        for (uint32_t i = 4 * fx_lane(); i < tile.n; i += 4 * FX_WARP) add(i);
    }
}

FX_INLINE bool has_whole_blocks() { return fx_formats[JIT_FORMAT].block_values >= FX_INT8_BLOCK; }

/* The 16 values from i on, which share their scale, lift and offset. */
FX_INLINE void add_sixteen(const fx_tile &tile, uint32_t i, const int8_t *codes,
                           const fx_int8_summary *summaries, const uint64_t *starts, vf32 *sums) {
    const fx_unpacked u = fx_unpack(tile, i);
    quad_of<vi32> levels;
    FOR_QUAD(q) { /* where a row ends within the 16, the codes of x are zero */
        const uint32_t at = has_whole_blocks() ? i | 4 * q : FX_MIN(i | 4 * q, (tile.n - 1) & ~3u);
        levels[q] = (vi32)integer_levels(fx_unpack(tile, at).levels, u.curve);
    }
    FOR_BATCH(m) {
        const uint4 x = load_aligned<uint4>(codes + starts[m] + i);
        const uint2 summary = load_aligned<uint2>(summaries + starts[m] / 16 + i / 16);
        const quad_of<vu32> words = {{x.x, x.y, x.z, x.w}};
        const vf32 scale = as_f32(summary.x), sum_of_codes = as_f32(summary.y);
        vi32 dot = 0;
        FOR_QUAD(q) dot = __dp4a(levels[q], (vi32)words[q], dot);
        vf32 term = u.scale * (u.has_lift ? fmadd(u.lift, sum_of_codes, to_f32(dot)) : to_f32(dot));
        if (u.has_offset) term = fmadd(u.offset, sum_of_codes, term);
        sums[m] = fmadd(term, scale, sums[m]);
    }
}

/* A lane takes the same 32 values of every tile, so its offsets and shifts are worked out once. */
FX_INLINE void add_integers(const fx_tensor &weights, fx_row row, const int8_t *codes,
                            const fx_int8_summary *summaries, const uint64_t *starts, vf32 *sums) {
    static_assert(FX_TILE == FX_WARP * FX_INT8_BLOCK);
    const uint32_t i = FX_INT8_BLOCK * fx_lane();
    const uint64_t n_tiles = (weights.cols + (FX_TILE - 1 - i)) / FX_TILE;
#pragma unroll(JIT_BATCH == 1 ? 2 : 1)
    for (uint64_t t = 0; t < n_tiles; t++, codes += FX_TILE, summaries += FX_TILE / 16) {
        const fx_tile tile = fx_tile_of(weights, row, t * FX_TILE);
        add_sixteen(tile, i, codes, summaries, starts, sums);
        if (has_whole_blocks() || (i | 16) < tile.n)
            add_sixteen(tile, i | 16, codes, summaries, starts, sums);
    }
}

/* Fills rows `first` to `end` - 1 of `out`. */
FX_ROOMY_KERNEL(JIT_BATCH == 1 ? 4 : 3)
linear(FX_ARGUMENT fx_tensor weights, const float *values, const int8_t *codes,
       const fx_int8_summary *summaries, uint64_t first, uint64_t end, float *out) {
    const uint64_t row = fx_warp(), cols = weights.cols;
    if (row >= (uint64_t)weights.rows) return;
    vf32 sums[MAX_BATCH];
    uint64_t starts[MAX_BATCH];
    FOR_BATCH(m) sums[m] = 0.0f, starts[m] = FX_MIN(first + m, end - 1) * fx_padded(cols);

    const fx_row located = fx_locate_row(&weights, row);
    if (JIT_INT8) {
        add_integers(weights, located, codes, summaries, starts, sums);
    } else {
#pragma unroll 1
        for (uint64_t col = 0; col < cols; col += FX_TILE)
            add_floats(fx_tile_of(weights, located, col), values, starts, sums);
    }

    FOR_BATCH(m) {
        const vf32 sum = sum_over_warp(sums[m]);
        if (fx_lane() == 0 && first + m < end) out[(first + m) * weights.rows + row] = sum.raw;
    }
}
