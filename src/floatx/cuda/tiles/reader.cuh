/* Reads any tensor, a quad at a time. This is where formats meet operations: a family supplies two
 * functions, and a kernel that uses fx_read serves every format.
 *
 *     const fx_tile tile = fx_seek(tensor, row, col);
 *     const fx_quad x = fx_read(tile, 4 * fx_lane());
 *
 *     JIT_ADJUSTED   whether the tensor has any adjustments */
#ifndef FLOATX_CUDA_READER_CUH
#define FLOATX_CUDA_READER_CUH

#include "formats/gguf.cuh"
#include "formats/elements.cuh"
#include "formats/parts.cuh"
#include "formats/rowwise.cuh"
#include "formats/trellis.cuh"

#include "floatx/formats/adjustments.h"

FX_INLINE fx_quad read_stored(const fx_tile &tile, uint32_t i) {
    switch (fx_formats[JIT_FORMAT].family) {
    case FX_FAMILY_dense:
    case FX_FAMILY_element: return read_elements(tile, i);
    case FX_FAMILY_gguf: return read_gguf(tile, i);
    case FX_FAMILY_rowwise: return read_rowwise(tile, i);
    case FX_FAMILY_trellis: return read_trellis(tile, i);
    case FX_FAMILY_checkpoint: return read_parts(tile, i);
    }
    __builtin_unreachable();
}

/* Each thread reads the whole run for itself, as the lanes of a warp may stand in other rows. */
FX_INLINE fx_quad read_rotated(const fx_tile &tile, uint32_t i, int rotation) {
    const uint64_t mine = tile.col + i, first = mine & -(uint64_t)rotation;
    fx_tile other = tile;
    fx_quad sums = same_four(0.0f);
#pragma unroll 1
    for (uint64_t col = first; col < first + rotation; col += 4) {
        if (col - other.col >= FX_TILE)
            other = fx_seek(*tile.tensor, tile.row_number, col - col % FX_TILE);
        const fx_quad x = read_stored(other, col % FX_TILE);
        const vf32 sign = fx_rotation_entry((uint32_t)(col ^ mine));
        FOR_QUAD(j) sums[j] = fmadd(x[j], sign, sums[j]);
    }
    const vf32 factor = fx_rotation_factor(rotation);
    fx_quad y;
    FOR_QUAD(j) y[j] = ((sums[j] + sums[j ^ 1]) + (sums[j ^ 2] - sums[j ^ 3])) * factor;
    return y;
}

FX_INLINE fx_quad read_adjusted(const fx_tile &tile, uint32_t i) {
    const fx_adjustments &a = tile.tensor->adjustments;
    fx_quad x = a.rotation ? read_rotated(tile, i, a.rotation) : read_stored(tile, i);
    if (a.swap_pairs) x = {{x[1], x[0], x[3], x[2]}};
    if (a.row_scale.data)
        FOR_QUAD(j) x[j] = x[j] * fx_number_at(a.row_scale, tile.row_number);
    if (a.column_scale.data)
        FOR_QUAD(j) {
            const vf32 column = fx_number_at(a.column_scale, tile.col + fx_within(tile, i, j));
            x[j] = a.column_divide ? x[j] / column : x[j] * column;
        }
    if (!JIT_WHOLE_QUADS)
        FOR_QUAD(j) x[j] = choose(j && i + j >= tile.n, x[FX_MAX(j - 1, 0)], x[j]);
    return x;
}

/* Values i to i + 3, where i is a multiple of 4 below tile.n. Beyond the row's end, its last value
 * repeats. To undo a trellis format's rotation, a whole warp must read one group, in order. */
FX_INLINE fx_quad fx_read(const fx_tile &tile, uint32_t i) {
    return JIT_ADJUSTED ? read_adjusted(tile, i) : read_stored(tile, i);
}

/* The same quad short of its floats, for a format with FX_INTEGER_LEVELS. */
FX_INLINE fx_unpacked fx_unpack(const fx_tile &tile, uint32_t i) {
    switch (fx_formats[JIT_FORMAT].family) {
    case FX_FAMILY_element: return unpack_elements(tile, i);
    case FX_FAMILY_gguf: return unpack_gguf(tile, i);
    case FX_FAMILY_rowwise: return unpack_rowwise(tile, i);
    case FX_FAMILY_checkpoint: return unpack_parts(tile, i);
    case FX_FAMILY_dense:
    case FX_FAMILY_trellis: break;
    }
    return {};
}

/* These are for a thread that wants only one quad of a tile. */

FX_INLINE fx_quad fx_read_in(const fx_tensor &tensor, fx_row row, uint64_t number, uint64_t col) {
    fx_tile tile = fx_tile_of(tensor, row, col - col % FX_TILE);
    tile.row_number = number;
    return fx_read(tile, col % FX_TILE);
}

FX_INLINE fx_quad fx_read_at(const fx_tensor &tensor, uint64_t row, uint64_t col) {
    return fx_read_in(tensor, fx_locate(tensor, row), row, col);
}

FX_INLINE fx_quad fx_read_along(const fx_tensor &tensor, const fx_line &line, uint32_t row,
                                uint64_t col) {
    const fx_row located =
        moved_along(line.origin, line.axis, line.position + row, FX_SCALING(JIT));
    return fx_read_in(tensor, located, line.row_number + row, col);
}

#endif
