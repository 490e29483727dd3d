/* Unpacks and decodes the GGUF formats. */
#include "gguf.h"

FX_INLINE void unpack_span(const uint8_t *row, const uint8_t *span, int n, fx_unpacked_span *out,
                           fx_gguf_format format) {
    fx_padded_span room;
    span = fx_whole_span(format, span, n, &room);
    FX_UNROLL_VECTORS
    for (int g = 0; g < FX_GROUPS; g += FX_LANES) {
        const fx_unpacked u = fx_scales_at(format, row, span, 16 * g);
        store_f32(out->scale + g, u.scale);
        if (u.has_lift) store_f32(out->lift + g, u.lift);
        if (u.has_offset) store_f32(out->offset + g, u.offset);
    }
    FX_UNROLL_VECTORS
    for (int i = 0; i < FX_SPAN; i += 4 * FX_LANES)
        store_u32(out->levels + i, fx_levels_at(format, row, span, i));
}

/* By way of memory, as loads widen and broadcast for free and shuffles between registers do not. */
FX_INLINE void decode_span(fx_reader *reader, int n, float *out, fx_gguf_format format,
                           fx_unpack_function *unpack) {
    const uint8_t *blocks = reader->row + format.prefix_bytes;
    const uint8_t *span = blocks + (uint64_t)reader->col / FX_SPAN * fx_span_bytes(format);
    fx_prefetch(reader, span, fx_span_bytes(format));
    fx_unpacked_span unpacked;
    unpack(reader->row, span, n, &unpacked);

    fx_unpacked u = fx_traits(format, reader->row);
#pragma GCC unroll 4
    for (int g = 0; g < FX_GROUPS; g++) {
        u.scale = splat(unpacked.scale[g]);
        if (u.has_lift) u.lift = splat(unpacked.lift[g]);
        if (u.has_offset) u.offset = splat(unpacked.offset[g]);
        for (int i = 0; i < 16; i += FX_LANES)
            store_f32(out + 16 * g + i, unpacked_value(u, load_i8(unpacked.levels + 16 * g + i)));
    }
}

#define GGUF_FUNCTIONS(name, ...)                                                         \
    __attribute__((noinline)) void FX_KERNEL(fx_unpack_##name)(                           \
        const uint8_t *row, const uint8_t *span, int n, fx_unpacked_span *restrict out) { \
        unpack_span(row, span, n, out, FX_GGUF_FORMAT(name, __VA_ARGS__));                \
    }                                                                                     \
    void FX_KERNEL(fx_decode_##name)(fx_reader * reader, int n, float *out) {             \
        decode_span(reader, n, out, FX_GGUF_FORMAT(name, __VA_ARGS__),                    \
                    FX_KERNEL(fx_unpack_##name));                                         \
    }
FX_GGUF_FORMATS(GGUF_FUNCTIONS)
