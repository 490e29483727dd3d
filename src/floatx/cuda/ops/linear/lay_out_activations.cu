/* Writes x for `linear`, rounding it to 8 bits as the CPU does. A warp takes 128 values.
 *
 *     JIT_ROTATES     the weights are of a trellis format, and are read as stored
 *     JIT_REORDERS    place i of a stored row holds column order[i]; x is then of plain floats */
#include "ops/linear/activations.cuh"

FX_INLINE fx_quad read_x(const fx_tensor &x, uint64_t row, uint64_t col, const int64_t *order) {
    const uint64_t cols = x.cols;
    fx_quad quad = same_four(0.0f);
    if (JIT_REORDERS) {
        FOR_QUAD(j) {
            const int64_t from = load_aligned<int64_t>(order + FX_MIN(col + j, cols - 1));
            quad[j] = load_element(JIT_FORMAT, fx_locate(x, row).data, from);
        }
    } else if (col < cols) {
        quad = fx_read_at(x, row, col);
    }
    FOR_QUAD(j) quad[j] = choose(col + j < cols, quad[j], 0.0f);
    if (JIT_ROTATES) rotate(quad);
    return quad;
}

FX_INLINE void round_to_int8(fx_quad x, uint32_t run, uint32_t q, fx_int8_tile &tile) {
    /* As integers, NaN and infinity are larger than every number. */
    vi32 peak = 0;
    FOR_QUAD(j) peak = maximum_i32(peak, (vi32)as_u32(absolute(x[j])));
    const vf32 largest = as_f32(reduce(peak, FX_RUN_QUADS, maximum_i32));
    vu32 word = 0;
    /* Divided, as a tiny number's reciprocal overflows. */
    if (is_finite(largest) && as_u32(largest))
        FOR_QUAD(j) word |= (vu32)(uint8_t)round_to_i32(x[j] / largest * 127.0f) << 8 * j;
    ((vu32 *)&tile.codes[q / 4][run])[q % 4] = word;

    const vi32 sum = sum_over(ptx::dot_of_signed_bytes(word, 0x01010101, 0), 4);
    const vi32 other = exchange(sum, 4);
    const vf32 scale = nan_where(!is_finite(largest), largest / 127.0f);
    if (q == 0)
        tile.summaries[run] = make_uint4(as_u32(scale), as_u32(to_f32(sum)), as_u32(to_f32(other)),
                                         as_u32(to_f32(sum + other)));
}

FX_KERNEL lay_out_activations(FX_ARGUMENT fx_tensor source, const int64_t *order, void *tiles) {
    const uint64_t n_tiles = FX_CEIL_DIV(source.cols, FX_TILE);
    const fx_share mine = fx_my_share(n_tiles * FX_TILE, 4 * FX_WARP, FX_WARP);
    if (mine.row >= (uint64_t)source.rows) return;
    const uint64_t col = mine.col + mine.first, tile = mine.row * n_tiles + col / FX_TILE;
    const uint32_t quad = col % FX_TILE / 4, run = quad / FX_RUN_QUADS, q = quad % FX_RUN_QUADS;
    const fx_quad x = read_x(source, mine.row, col, order);
    if (JIT_INT8) {
        round_to_int8(x, run, q, ((fx_int8_tile *)tiles)[tile]);
    } else {
        auto &quads = ((fx_float_tile *)tiles)[tile].quads;
        uint4 *to = JIT_BY_RUNS ? &quads[q][run] : &quads[quad / FX_WARP][quad % FX_WARP];
        store_quad((uint8_t *)to, x, 4, FX_float32, 16);
    }
}
