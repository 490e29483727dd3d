/* A layer on a few rows of x. A warp takes some rows of the weights, and unpacks them once for a
 * batch of rows of x. Warps with the same weights are neighbours, so that memory is read once.
 *
 * A lane takes the same values of every tile, so its offsets and shifts are worked out once. If
 * they are a run, their scale is too.
 *
 *     JIT_BATCH          rows of x to a warp, at most MAX_BATCH
 *     JIT_ROWS           rows of weights to a thread, which share their loads of x: 1 or 2
 *     JIT_ACROSS         how many lanes stand in different rows, for weights stored by columns
 *     JIT_WHOLE_RUNS     no row ends within a run
 *     JIT_SCALES_OF_32   a whole run has one scale, lift and offset, and not only each half */
#include "ops/linear/activations.cuh"

enum { MAX_BATCH = 8, MAX_ROWS = 2 }; /* as in __init__.py */

#define FOR_SOME(i, n, most)       \
    FX_UNROLL                      \
    for (int i = 0; i < most; i++) \
        if (i < n)
#define FOR_BATCH(m) FOR_SOME(m, JIT_BATCH, MAX_BATCH)
#define FOR_ROWS(r) FOR_SOME(r, JIT_ROWS, MAX_ROWS)

struct fx_layer {
    const void *x;
    const int64_t
        *experts; /* the matrix for each row of `out`, which is NaN without one; or null */
    uint8_t *out;
    fx_operand row_scale, bias; /* one for each row of the weights, or absent */
    uint64_t n_results, n_outputs, results_per_x, dtype;
};

/* What a thread works on, in one tile of columns. */
struct share {
    fx_tile weights[MAX_ROWS];
    uint64_t x[MAX_BATCH]; /* the number of each row's tile */
    vf32 sums[MAX_ROWS][MAX_BATCH];
};

FX_INLINE void add_floats(share &s, const fx_float_tile *x, uint32_t lane) {
    const uint32_t n = s.weights[0].n;
    const auto add = [&](uint32_t q) {
        const uint32_t i = fx_quad_position(lane, q);
        fx_quad w[MAX_ROWS];
        FOR_ROWS(r) {
            w[r] = fx_read(s.weights[r], i);
            if (!JIT_WHOLE_QUADS)
                FOR_QUAD(j) w[r][j] = choose(i + j < n, w[r][j], 0.0f);
        }
        FOR_BATCH(m) {
            const fx_quad values = load_aligned_quad((const float *)&x[s.x[m]].quads[q][lane]);
            FOR_ROWS(r) FOR_QUAD(j) s.sums[r][m] = fmadd(w[r][j], values[j], s.sums[r][m]);
        }
    };
    if ((JIT_BY_RUNS && JIT_WHOLE_RUNS) || fx_quad_position(lane, FX_RUN_QUADS - 1) < n) {
        FX_UNROLL /* so that all loads are on their way at once */
        for (uint32_t q = 0; q < FX_RUN_QUADS; q++) add(q);
    } else {
#pragma unroll 1
        for (uint32_t q = 0; fx_quad_position(lane, q) < n; q++) add(q);
    }
}

struct half_run {
    fx_unpacked u;
    quad_of<vu32> levels;
};

/* Where a row ends within it, the codes of x are zero. */
FX_INLINE half_run unpack_half(const fx_tile &tile, uint32_t i) {
    const auto within = [&](uint32_t at) {
        return JIT_WHOLE_RUNS ? at : FX_MIN(at, (tile.n - 1) & ~3u);
    };
    half_run w = {fx_unpack(tile, within(i))};
    FOR_QUAD(q) w.levels[q] = integer_levels(fx_unpack(tile, within(i | 4 * q)).levels, w.u.curve);
    return w;
}

FX_INLINE vi32 dot(const half_run &w, uint4 codes, vi32 sum) {
    const quad_of<vu32> words = {{codes.x, codes.y, codes.z, codes.w}};
    FOR_QUAD(q) sum = ptx::dot_of_signed_bytes(w.levels[q], words[q], sum);
    return sum;
}

/* Short of the scale of x. */
FX_INLINE vf32 product(const fx_unpacked &u, vi32 dot, vf32 sum_of_codes) {
    const vf32 term =
        u.scale * (u.has_lift ? fmadd(u.lift, sum_of_codes, to_f32(dot)) : to_f32(dot));
    return u.has_offset ? fmadd(u.offset, sum_of_codes, term) : term;
}

FX_INLINE void add_integers(share &s, const fx_int8_tile *x, uint32_t lane) {
    const uint32_t i = FX_RUN * lane;
    half_run w[MAX_ROWS][2];
    FOR_ROWS(r) w[r][0] = unpack_half(s.weights[r], i), w[r][1] = unpack_half(s.weights[r], i | 16);
    FOR_BATCH(m) {
        const fx_int8_tile &tile = x[s.x[m]];
        const uint4 low = load_aligned<uint4>(&tile.codes[0][lane]);
        const uint4 high = load_aligned<uint4>(&tile.codes[1][lane]);
        const fx_quad summary = load_aligned_quad((const float *)&tile.summaries[lane]);
        FOR_ROWS(r) {
            const vi32 first = dot(w[r][0], low, 0);
            vf32 term = JIT_SCALES_OF_32 ? product(w[r][0].u, dot(w[r][1], high, first), summary[3])
                                         : product(w[r][0].u, first, summary[1]);
            if (!JIT_SCALES_OF_32 && (JIT_WHOLE_RUNS || (i | 16) < s.weights[r].n))
                term = term + product(w[r][1].u, dot(w[r][1], high, 0), summary[2]);
            s.sums[r][m] = fmadd(term, summary[0], s.sums[r][m]);
        }
    }
}

FX_INLINE void store_result(const fx_layer &layer, uint64_t place, uint64_t row, vf32 sum) {
    if (layer.row_scale.data) sum = sum * fx_number_at(layer.row_scale, row);
    if (layer.bias.data) sum = sum + fx_number_at(layer.bias, row);
    if (layer.dtype == FX_float32)
        ((float *)layer.out)[place] = sum.raw;
    else
        ((uint16_t *)layer.out)[place] = (uint16_t)narrow_pair((int)layer.dtype, sum, sum);
}

FX_ROOMY_KERNEL(JIT_BATCH == 1 ? 4 : JIT_BATCH == 2 ? 3 : 2)
linear(FX_ARGUMENT fx_tensor weights, FX_ARGUMENT fx_layer layer) {
    const uint64_t n_batches = FX_CEIL_DIV(layer.n_results, JIT_BATCH), last = layer.n_outputs - 1;
    const uint64_t first_result = fx_warp() % n_batches * JIT_BATCH;
    const uint64_t first_of_warp = fx_warp() / n_batches * JIT_ACROSS * JIT_ROWS;
    if (first_of_warp > last) return;
    const uint64_t first_output = first_of_warp + fx_lane() % JIT_ACROSS * JIT_ROWS;
    const uint64_t expert = layer.experts ? layer.experts[first_result] : 0;
    const bool exists = expert < weights.rows / layer.n_outputs;
    const uint64_t matrix = exists ? expert * layer.n_outputs : 0;

    share s;
    fx_row rows[MAX_ROWS];
    const uint64_t n_tiles = FX_CEIL_DIV(weights.cols, FX_TILE);
    FOR_ROWS(r) rows[r] = fx_locate(weights, matrix + FX_MIN(first_output + r, last));
    FOR_BATCH(m) {
        const uint64_t result = FX_MIN(first_result + m, layer.n_results - 1);
        s.x[m] = (JIT_BATCH == 1 ? result / layer.results_per_x : result) * n_tiles;
        FOR_ROWS(r) s.sums[r][m] = nan_where(!exists, 0.0f);
    }

#pragma unroll 1
    for (uint32_t lane = fx_lane() / JIT_ACROSS; lane < FX_WARP; lane += FX_WARP / JIT_ACROSS) {
        const uint64_t n_mine =
            (weights.cols + (FX_TILE - 1 - fx_quad_position(lane, 0))) / FX_TILE;
#pragma unroll(JIT_BATCH == 1 && (JIT_INT8 || JIT_BY_RUNS) ? 2 : 1)
        for (uint64_t t = 0; t < n_mine; t++) {
            FOR_ROWS(r) s.weights[r] = fx_tile_of(weights, rows[r], t * FX_TILE);
            if (JIT_INT8)
                add_integers(s, (const fx_int8_tile *)layer.x + t, lane % FX_WARP);
            else
                add_floats(s, (const fx_float_tile *)layer.x + t, lane % FX_WARP);
        }
    }

    FOR_ROWS(r) FOR_BATCH(m) {
        const vf32 sum = sum_across(s.sums[r][m], JIT_ACROSS);
        const uint64_t result = first_result + m, output = first_output + r;
        if (fx_lane() < JIT_ACROSS && result < layer.n_results && output <= last)
            store_result(layer, result * layer.n_outputs + output, matrix + output, sum);
    }
}
