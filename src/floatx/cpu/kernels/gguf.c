/* Unpacks and decodes the GGUF formats. */
#include "gguf.h"

#include "short_cut.h"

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

/* Unpacking runs one span ahead, so that its long chains of dependent steps overlap other work. */
FX_INLINE const fx_unpacked_span *next_span(fx_reader *reader, int n, fx_gguf_format format,
                                            fx_unpack_function *unpack) {
    const uint64_t number = (uint64_t)reader->col / FX_SPAN;
    const uint8_t *blocks = reader->row + format.prefix_bytes + number * fx_span_bytes(format);
    fx_unpacked_span *span = &reader->spans[number % 2];
    fx_prefetch(reader, blocks, fx_span_bytes(format));
    if (reader->unpacked_ahead != blocks) unpack(reader->row, blocks, n, span);
    if (reader->col + 2 * FX_SPAN <= reader->tensor->cols) {
        reader->unpacked_ahead = blocks + fx_span_bytes(format);
        unpack(reader->row, reader->unpacked_ahead, FX_SPAN, &reader->spans[(number + 1) % 2]);
    }
    return span;
}

/* By way of memory, as loads widen and broadcast for free and shuffles between registers do not. */
FX_INLINE void emit_span(const fx_unpacked_span *restrict span, fx_unpacked traits, fx_sink *sink) {
    fx_unpacked u = traits;
    FX_UNROLL_VECTORS
    for (int g = 0; g < FX_GROUPS; g++) {
        u.scale = splat(span->scale[g]);
        if (u.has_lift) u.lift = splat(span->lift[g]);
        if (u.has_offset) u.offset = splat(span->offset[g]);
        for (int i = 0; i < 16; i += FX_LANES)
            fx_emit(sink, 16 * g + i, unpacked_value(u, load_i8(span->levels + 16 * g + i)));
    }
}

FX_INLINE void decode_span(fx_reader *reader, int n, float *out, fx_gguf_format format,
                           fx_unpack_function *unpack) {
    fx_sink sink = fx_tile_sink(out);
    emit_span(next_span(reader, n, format, unpack), fx_traits(format), &sink);
}

FX_INLINE vf32 dot_spans(fx_reader *reader, const float *x, int n_spans, fx_gguf_format format,
                         fx_unpack_function *unpack) {
    fx_sink sink = fx_dot_sink(x);
    for (int i = 0; i < n_spans; i++, sink.x += FX_SPAN, reader->col += FX_SPAN)
        emit_span(next_span(reader, FX_SPAN, format, unpack), fx_traits(format), &sink);
    return fx_sink_sum(&sink);
}

#define GGUF_FUNCTIONS(name, ...)                                                         \
    __attribute__((noinline)) void FX_KERNEL(fx_unpack_##name)(                           \
        const uint8_t *row, const uint8_t *span, int n, fx_unpacked_span *restrict out) { \
        unpack_span(row, span, n, out, FX_GGUF_FORMAT(name, __VA_ARGS__));                \
    }                                                                                     \
    void FX_KERNEL(fx_decode_##name)(fx_reader * reader, int n, float *out) {             \
        decode_span(reader, n, out, FX_GGUF_FORMAT(name, __VA_ARGS__),                    \
                    FX_KERNEL(fx_unpack_##name));                                         \
    }                                                                                     \
    vf32 FX_KERNEL(fx_dot_##name)(fx_reader * reader, const float *x, int n_tiles) {      \
        return dot_spans(reader, x, n_tiles, FX_GGUF_FORMAT(name, __VA_ARGS__),           \
                         FX_KERNEL(fx_unpack_##name));                                    \
    }
FX_GGUF_FORMATS(GGUF_FUNCTIONS)

#if FX_STREAMS_VECTORS
FX_INLINE void stream_spans(fx_reader *reader, fx_writer *writer, int64_t n_spans,
                            fx_gguf_format format, fx_unpack_function *unpack) {
    if (!fx_can_lend_stream(writer)) return;
    fx_sink sink = fx_lend_stream(writer);
    for (; n_spans; n_spans--, sink.out += FX_SPAN, reader->col += FX_SPAN)
        emit_span(next_span(reader, FX_SPAN, format, unpack), fx_traits(format), &sink);
    fx_return_stream(writer, &sink);
}

#define STREAM_FUNCTION(name, ...)                                                            \
    void FX_KERNEL(fx_stream_##name)(fx_reader * reader, fx_writer * writer, int64_t n_tiles, \
                                     void *context) {                                         \
        (void)context;                                                                        \
        stream_spans(reader, writer, n_tiles, FX_GGUF_FORMAT(name, __VA_ARGS__),              \
                     FX_KERNEL(fx_unpack_##name));                                            \
    }
FX_GGUF_FORMATS(STREAM_FUNCTION)
#endif
