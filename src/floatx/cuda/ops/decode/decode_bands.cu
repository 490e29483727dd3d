/* dequantize for the layouts that store neighbouring rows side by side. A warp takes 32 rows and
 * 128 columns. It reads with a lane to each row, and writes with eight lanes to each.
 *
 *     JIT_DTYPE           the output's
 *     JIT_OUT_ALIGNMENT   that of the output's rows */
#include "tiles/reader.cuh"

enum { WIDTH = 128, QUADS = 8 }; /* WIDTH is as in __init__.py */

FX_KERNEL decode_bands(FX_ARGUMENT fx_tensor tensor, uint8_t *out) {
    /* The spare quad spreads the lanes' rows over the banks. */
    __shared__ fx_aligned_quad stages[FX_WARPS_PER_BLOCK][FX_WARP][QUADS + 1];
    auto &stage = stages[fx_warp_in_block()];

    const uint64_t rows = tensor.rows, n_bands = FX_CEIL_DIV(rows, FX_WARP);
    const uint64_t first_row = fx_warp() % n_bands * FX_WARP, col = fx_warp() / n_bands * WIDTH;
    if (col >= (uint64_t)tensor.cols) return;
    const fx_tile tile =
        fx_seek(tensor, FX_MIN(first_row + fx_lane(), rows - 1), col - col % FX_TILE);

    const uint32_t start = col % FX_TILE, end = FX_MIN(start + WIDTH, tile.n);
    const int size = fx_dtype_bytes(JIT_DTYPE);
#pragma unroll 1
    for (uint32_t done = start; done < end; done += 4 * QUADS) {
        if (done + 4 * QUADS <= end) {
            FX_UNROLL
            for (int q = 0; q < QUADS; q++)
                stage[fx_lane()][q] = {fx_read(tile, done / (4 * QUADS) * (4 * QUADS) | 4 * q)};
        } else {
#pragma unroll 1
            for (int q = 0; done + 4 * q < end; q++)
                stage[fx_lane()][q] = {fx_read(tile, done + 4 * q)};
        }
        __syncwarp();
        const uint32_t q = fx_lane() % QUADS, i = done + 4 * q;
        for (uint32_t r = fx_lane() / QUADS; r < FX_WARP; r += FX_WARP / QUADS)
            if (first_row + r < rows && i < end)
                store_quad(out + ((first_row + r) * tensor.cols + tile.col + i) * size, stage[r][q],
                           end - i, JIT_DTYPE, JIT_OUT_ALIGNMENT);
        __syncwarp();
    }
}
