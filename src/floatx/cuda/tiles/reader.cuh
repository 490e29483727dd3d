/* Reads any tensor, a quad at a time. This is where formats meet operations: a family supplies two
 * functions, and a kernel that uses fx_read serves every format.
 *
 *     const fx_tile tile = fx_seek(tensor, row, col);
 *     const fx_quad x = fx_read(tile, 4 * fx_lane());
 */
#ifndef FLOATX_CUDA_READER_CUH
#define FLOATX_CUDA_READER_CUH

#include "formats/gguf.cuh"
#include "formats/elements.cuh"
#include "formats/parts.cuh"
#include "formats/rowwise.cuh"
#include "formats/trellis.cuh"

/* Values i to i + 3, where i is a multiple of 4 below tile.n. Beyond the row's end, its last value
 * repeats. To undo a trellis format's rotation, a whole warp must read one group, in order. */
FX_INLINE fx_quad fx_read(const fx_tile &tile, uint32_t i) {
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

/* For a thread that wants only one quad of a tile. */
FX_INLINE fx_quad fx_read_at(const fx_tensor &tensor, uint64_t row, uint64_t col) {
    return fx_read(fx_seek(tensor, row, col - col % FX_TILE), col % FX_TILE);
}

#endif
