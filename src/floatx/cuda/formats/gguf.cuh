/* Reads the GGUF formats. */
#ifndef FLOATX_CUDA_GGUF_CUH
#define FLOATX_CUDA_GGUF_CUH

#include "tiles/tile.cuh"

#include "floatx/formats/gguf.h"

FX_INLINE fx_unpacked unpack_gguf(const fx_tile &tile, uint32_t i) {
#define UNPACK(name, family, values, bytes, prefix, ...)                                         \
    if (JIT_FORMAT == FX_##name) {                                                               \
        const uint32_t span_bytes = FX_SPAN / values * bytes;                                    \
        const uint8_t *first = tile.row + prefix + tile.col / FX_SPAN * span_bytes;              \
        return unpack_##name(                                                                    \
            {first + i / FX_SPAN * span_bytes, tile.row, (int)(i % FX_SPAN), 4, values, bytes}); \
    }
    FX_GGUF_FORMATS(UNPACK)
#undef UNPACK
    __builtin_unreachable();
}

FX_INLINE fx_quad read_gguf(const fx_tile &tile, uint32_t i) {
    const fx_unpacked u = unpack_gguf(tile, i);
    fx_quad x;
    FOR_QUAD(j) x[j] = unpacked_value(u, (int8_t)(u.levels >> 8 * j));
    return x;
}

#endif
