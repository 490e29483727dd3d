/* Reads fused rows. */
#ifndef FLOATX_CUDA_ROWWISE_CUH
#define FLOATX_CUDA_ROWWISE_CUH

#include "formats/elements.cuh"

#include "floatx/formats/rowwise.h"

struct rowwise_quad {
    quad_of<vu32> codes;
    vf32 scale, bias;
};

FX_INLINE rowwise_quad load_rowwise(const fx_tile &tile, uint32_t i, int bits) {
    const uint8_t *numbers = tile.row + rowwise_scale_at(JIT_FORMAT, tile.tensor->cols);
    const uint8_t *codes = tile.row + rowwise_codes_at(JIT_FORMAT);
    const int dtype = rowwise_number_bytes(JIT_FORMAT) == 4 ? FX_float32 : FX_float16;
    return {read_codes(tile, codes + rowwise_offset(tile.col, bits), i, bits),
            load_element(dtype, numbers, 0), load_element(dtype, numbers, 1)};
}

FX_INLINE fx_quad read_rowwise(const fx_tile &tile, uint32_t i) {
    const rowwise_quad q = load_rowwise(tile, i, fx_value_bits(JIT_FORMAT));
    fx_quad x;
    FOR_QUAD(j) x[j] = rowwise_value(q.codes[j], q.scale, q.bias);
    return x;
}

FX_INLINE fx_unpacked unpack_rowwise(const fx_tile &tile, uint32_t i) {
    const int bits = fx_value_bits(JIT_FORMAT);
    const rowwise_quad q = load_rowwise(tile, i, bits);
    return rescaled(code_levels(in_bytes(q.codes), bits), q.scale, 0.0f, q.bias);
}

#endif
