/* dequantize and get_rows.
 *
 *     JIT_LANES           how many threads share a tile: a warp, or fewer for narrow rows
 *     JIT_DTYPE           the output's
 *     JIT_OUT_ALIGNMENT   that of the output's rows */
#include "tiles/reader.cuh"

/* A thread loads this many quads before it stores one, to keep enough bytes on their way. */
enum { QUADS_IN_FLIGHT = 4 };

/* The checkpoint layouts need more registers. */
#define IS_PLAIN (JIT_SCALE_DTYPE == FX_ABSENT && !JIT_ADJUSTED)

/* An index that names no row, which only check=False lets through, gives a row of NaN. */
FX_ROOMY_KERNEL(IS_PLAIN ? 7 : 3)
decode(FX_ARGUMENT fx_tensor tensor, const int64_t *indices, uint64_t n_rows, uint8_t *out) {
    const fx_share mine = fx_my_share(tensor.cols, FX_TILE, JIT_LANES);
    if (mine.row >= n_rows) return;
    const uint64_t row = indices ? indices[mine.row] : mine.row;
    const bool exists = row < (uint64_t)tensor.rows;
    const fx_tile tile = fx_seek(tensor, exists ? row : 0, mine.col);

    const int size = fx_dtype_bytes(JIT_DTYPE);
    out += (mine.row * tensor.cols + mine.col) * size;
    const auto store = [=](uint32_t i, fx_quad x, int n) {
        store_quad(out + i * size, x, n, JIT_DTYPE, JIT_OUT_ALIGNMENT);
    };

    const uint32_t step = 4 * JIT_LANES, batch = QUADS_IN_FLIGHT * step;
    uint32_t done = 0;
#pragma unroll 1
    for (; exists && done + batch <= tile.n; done += batch) {
        fx_quad x[QUADS_IN_FLIGHT];
        FX_UNROLL
        for (int q = 0; q < QUADS_IN_FLIGHT; q++)
            x[q] = fx_read(tile, done + q * step + mine.first);
        FX_UNROLL
        for (int q = 0; q < QUADS_IN_FLIGHT; q++) store(done + q * step + mine.first, x[q], 4);
    }
#pragma unroll 1
    for (uint32_t i = done + mine.first; i < tile.n; i += step)
        store(i, exists ? fx_read(tile, i) : same_four(as_f32(FX_QUIET_NAN)), tile.n - i);
}
