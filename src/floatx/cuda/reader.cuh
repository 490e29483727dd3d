/* Reads any tensor as float32, a quad at a time. This is where formats meet operations: a family
 * supplies one function, and a kernel that uses fx_read serves every format.
 *
 *     const fx_tile tile = fx_seek(tensor, row, col);
 *     const fx_quad x = fx_read(tile, 4 * fx_lane());
 *
 *     JIT_ROTATED   a trellis format is read in its rotated domain */
#ifndef FLOATX_CUDA_READER_CUH
#define FLOATX_CUDA_READER_CUH

#include "iq_tables.cuh"
#include "read_checkpoint.cuh"
#include "read_elements.cuh"
#include "rotation.cuh"

#include "floatx/gguf.h"
#include "floatx/rowwise.h"

/* The quad at i of a GGUF format, short of its floats. */
FX_INLINE fx_unpacked fx_unpack(const fx_tile &tile, uint32_t i) {
#define UNPACK(name, family, values, bytes, prefix, id)                                          \
    case FX_##name: {                                                                            \
        const uint32_t span_bytes = FX_SPAN / values * bytes;                                    \
        const uint8_t *first = tile.row + prefix + tile.col / FX_SPAN * span_bytes;              \
        return unpack_##name(                                                                    \
            {first + i / FX_SPAN * span_bytes, tile.row, (int)(i % FX_SPAN), 4, values, bytes}); \
    }
    switch (JIT_FORMAT) {
        FX_GGUF_FORMATS(UNPACK)
    default: return {};
    }
#undef UNPACK
}

FX_INLINE fx_quad read_gguf(const fx_tile &tile, uint32_t i) {
    const fx_unpacked u = fx_unpack(tile, i);
    fx_quad x;
    FOR_QUAD(j) x[j] = unpacked_value(u, (int8_t)(u.levels >> 8 * j));
    return x;
}

FX_INLINE fx_quad read_rowwise(const fx_tile &tile, uint32_t i, int bits) {
    const uint8_t *codes = tile.row + rowwise_offset(tile.col, bits);
    const uint8_t *numbers = tile.row + rowwise_offset(tile.tensor->cols, bits);
    const int dtype = rowwise_number_bytes(bits) == 4 ? FX_float32 : FX_float16;
    const vf32 scale = load_element(dtype, numbers, 0), bias = load_element(dtype, numbers, 1);
    quad_of<vu32> code;
    if (JIT_WHOLE_QUADS)
        code = load_codes(codes + rowwise_offset(i, bits), bits);
    else
        FOR_QUAD(j) code[j] = rowwise_code_at(codes, fx_within(tile, i, j), bits);
    fx_quad x;
    FOR_QUAD(j) x[j] = rowwise_value(code[j], scale, bias);
    return x;
}

FX_INLINE fx_quad read_trellis(const fx_tile &tile, uint32_t i, int k) {
    const float *levels = (const float *)tile.tensor->side[FX_TCQ_LEVELS];
    const uint8_t *block =
        tile.row + (tile.col / FX_TCQ_GROUP + i / FX_TCQ_GROUP) * FX_TCQ_BYTES(k);
    /* The quad's four states, 4k + 6 bits, lie in the two halfwords where the first begins. */
    const uint32_t bit = i % FX_TCQ_GROUP * k;
    const uint8_t *pair = block + FX_TCQ_STRING + bit / 16 * 2;
    const vu32 states = (load_u16(pair) | load_u16(pair + 2) << 16) >> bit % 16;
    const vf32 d = load_f16(block);
    fx_quad z;
    FOR_QUAD(j) z[j] = load_aligned<float>(levels + (states >> k * j) % FX_TCQ_STATES(k)) * d;
    if (!JIT_ROTATED) unrotate(z);
    return z;
}

/* Values i to i + 3, where i is a multiple of 4 below tile.n. Beyond the row's end, its last value
 * repeats. To undo a trellis format's rotation, a whole warp must read one group, in order. */
FX_INLINE fx_quad fx_read(const fx_tile &tile, uint32_t i) {
#define CASE(name, ...) case FX_##name:
#define ROWWISE(name, family, values, ...) \
    case FX_##name: return read_rowwise(tile, i, 8 / values);
#define TRELLIS(name, family, values, bytes, ...) \
    case FX_##name: return read_trellis(tile, i, 8 * bytes / values);
    switch (JIT_FORMAT) {
        FX_ROWWISE_FORMATS(ROWWISE)
        FX_TRELLIS_FORMATS(TRELLIS)
        FX_GGUF_FORMATS(CASE) return read_gguf(tile, i);
        FX_CHECKPOINT_FORMATS(CASE) return read_checkpoint(tile, i);
    default: return read_elements(tile, i);
    }
#undef CASE
#undef ROWWISE
#undef TRELLIS
}

/* For a thread that wants only one quad of a tile. */
FX_INLINE fx_quad fx_read_at(const fx_tensor &tensor, uint64_t row, uint64_t col) {
    return fx_read(fx_seek(tensor, row, col - col % FX_TILE), col % FX_TILE);
}

#endif
