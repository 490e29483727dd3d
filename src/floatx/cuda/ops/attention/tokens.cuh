/* Attention takes three kernels, as keys and values may have different formats, and a kernel reads
 * one: score_tokens, weigh_tokens and join_tiles. In the first two, a warp takes a tile of 128
 * tokens for a block of four rows of queries that share those tokens. A quad of scores or of
 * weights is that of the four rows.
 *
 *     JIT_LANES       how many threads share a token, from 4 on. Each takes a quad of channels.
 *     JIT_ROW_SHIFT   a stored row holds 2^this tokens
 *     JIT_ROTATED     tokens are read as stored, so queries are rotated and sums are turned back */
#ifndef FLOATX_CUDA_TOKENS_CUH
#define FLOATX_CUDA_TOKENS_CUH

#include "ops/attention/work.cuh"
#include "tiles/reader.cuh"

enum { TOKENS_IN_FLIGHT = 4 }; /* for each thread */

/* Tokens `position` onwards of the context, which are a head's tokens `skip` onwards. */
struct fx_span {
    uint64_t position, skip, n_tokens;
};

/* The keys or the values of one launch. cpu/ops/attention/job.h explains `centres`. */
struct fx_side {
    const uint8_t *centres;
    uint64_t size, head_rows, first_tile, n_tiles;
    fx_span spans[2];
};

struct token_tile {
    uint64_t block, slot; /* among all blocks, and among this round's blocks times tiles */
    uint64_t position;    /* in the context */
    uint32_t n;
    fx_line rows;
    const uint8_t *centre;
};

/* False if this warp has none. */
FX_INLINE bool open_tile(const fx_tensor &tensor, const fx_side &side, const fx_work &work,
                         token_tile &tile) {
    const uint64_t block = fx_warp() / side.n_tiles, number = fx_warp() % side.n_tiles;
    if (block >= work.n_blocks) return false;
    const uint64_t n_early = FX_CEIL_DIV(side.spans[0].n_tokens, FX_TOKEN_TILE);
    const fx_span span = number < n_early ? side.spans[0] : side.spans[1];
    const uint64_t first = (number < n_early ? number : number - n_early) * FX_TOKEN_TILE;
    tile.block = work.first_block + block;
    tile.slot = block * work.n_tiles + side.first_tile + number;
    tile.position = span.position + first;
    tile.n = (uint32_t)FX_MIN(span.n_tokens - first, FX_TOKEN_TILE);
    const uint64_t row = fx_head_of(work, tile.block) * side.head_rows + span.skip;
    tile.rows = fx_line_from(tensor, row + (first >> JIT_ROW_SHIFT));
    const uint64_t of_all_heads = ((row << JIT_ROW_SHIFT) + first) / FX_TOKEN_TILE;
    tile.centre = side.centres ? side.centres + of_all_heads * 2 * (side.size + 1) : nullptr;
    return true;
}

FX_INLINE vf32 centre_number(const token_tile &tile, uint64_t i) {
    return from_f16(load_aligned<uint16_t>(tile.centre + 2 * i));
}

FX_INLINE fx_quad mean_of(const token_tile &tile, const fx_side &side, uint32_t channel) {
    fx_quad mean = same_four(0.0f);
    if (tile.centre && channel < side.size)
        FOR_QUAD(j) mean[j] = centre_number(tile, channel + j);
    return mean;
}

FX_INLINE vf32 factor_of(const token_tile &tile, const fx_side &side) {
    return tile.centre ? fx_power_of_two(round_to_i32(centre_number(tile, side.size))) : 1.0f;
}

/* Calls visit(t, quad) for this thread's tokens, in step with the whole warp. Past the tile's end,
 * or the head's, it gives other values of the tile. */
template <typename F>
FX_INLINE void for_my_tokens(const fx_tensor &tensor, const fx_side &side, const token_tile &tile,
                             uint32_t channel, F visit) {
    const uint32_t step = FX_WARP / JIT_LANES, mine = fx_lane() / JIT_LANES;
    channel = channel < side.size ? channel : 0;
#pragma unroll 1
    for (uint32_t done = 0; done < tile.n; done += TOKENS_IN_FLIGHT * step) {
        fx_quad x[TOKENS_IN_FLIGHT];
        FX_UNROLL
        for (int i = 0; i < TOKENS_IN_FLIGHT; i++) {
            const uint32_t t = FX_MIN(done + i * step + mine, tile.n - 1);
            const uint32_t col = t % (1 << JIT_ROW_SHIFT) * (uint32_t)side.size + channel;
            x[i] = fx_read_along(tensor, tile.rows, t >> JIT_ROW_SHIFT, col & ~3u);
        }
        FX_UNROLL
        for (int i = 0; i < TOKENS_IN_FLIGHT; i++) visit(done + i * step + mine, x[i]);
    }
}

#endif
