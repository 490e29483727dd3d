/* Unpacks and decodes the GGUF formats. */
#include "gguf.h"

#include "tiles/short_cut.h"

/* It writes only the arrays that the format uses. */
typedef void span_function(const fx_reader *reader, const uint8_t *span, int8_t *restrict levels,
                           float *restrict scale, float *restrict lift, float *restrict offset);

FX_INLINE void unpack_span(const fx_reader *reader, const uint8_t *span, int8_t *restrict levels,
                           float *restrict scale, float *restrict lift, float *restrict offset,
                           fx_gguf_format format) {
    fx_padded_span room;
    const uint8_t *row = reader->row;
    span = fx_whole_span(format, span, reader->end, &room);
    FX_UNROLL_VECTORS
    for (int g = 0; g < FX_GROUPS; g += FX_LANES) {
        const fx_unpacked u = fx_scales_at(format, row, span, FX_GROUP * g);
        store_f32(scale + g, u.scale);
        if (u.has_lift) store_f32(lift + g, u.lift);
        if (u.has_offset) store_f32(offset + g, u.offset);
    }
    FX_UNROLL_VECTORS
    for (int i = 0; i < FX_SPAN; i += 4 * FX_LANES)
        store_u32(levels + i, fx_levels_at(format, row, span, i));
}

/* Unpacking runs one span ahead, so that its long chains of dependent steps overlap other work. */
FX_INLINE const fx_unpacked_span *next_span(fx_reader *reader, fx_gguf_format format,
                                            span_function *unpack) {
    const uint64_t number = (uint64_t)reader->col / FX_SPAN;
    const uint8_t *blocks = fx_next_blocks(reader, format);
    fx_unpacked_span *now = &reader->spans[number % 2], *next = &reader->spans[(number + 1) % 2];
    fx_prefetch(reader, blocks, fx_span_bytes(format));
    if (reader->unpacked_ahead != blocks)
        unpack(reader, blocks, now->levels, now->scale, now->lift, now->offset);
    if (reader->col + FX_SPAN < reader->cols) {
        reader->unpacked_ahead = blocks + fx_span_bytes(format);
        unpack(reader, reader->unpacked_ahead, next->levels, next->scale, next->lift, next->offset);
    }
    return now;
}

/* By way of memory, as loads widen and broadcast for free and shuffles between registers do not. */
FX_INLINE void emit_span(const fx_unpacked_span *restrict span, fx_unpacked traits, fx_sink *sink) {
    fx_unpacked u = traits;
    FX_UNROLL_VECTORS
    for (int g = 0; g < FX_GROUPS; g++) {
        u.scale = splat(span->scale[g]);
        if (u.has_lift) u.lift = splat(span->lift[g]);
        if (u.has_offset) u.offset = splat(span->offset[g]);
        for (int i = 0; i < FX_GROUP; i += FX_LANES)
            fx_emit(sink, FX_GROUP * g + i,
                    unpacked_value(u, load_i8(span->levels + FX_GROUP * g + i)));
    }
}

FX_INLINE void decode_span(fx_reader *reader, float *out, fx_gguf_format format,
                           span_function *unpack) {
    fx_sink sink = fx_tile_sink(out);
    emit_span(next_span(reader, format, unpack), fx_traits(format), &sink);
}

FX_INLINE vf32 dot_spans(fx_reader *reader, const float *x, int n_spans, fx_gguf_format format,
                         span_function *unpack) {
    fx_sink sink = fx_dot_sink(x);
    for (int i = 0; i < n_spans; i++, sink.x += FX_SPAN, reader->col += FX_SPAN)
        emit_span(next_span(reader, format, unpack), fx_traits(format), &sink);
    return fx_sink_sum(&sink);
}

FX_INLINE void fill_panel(fx_reader *reader, int n, fx_panel *panel, int group,
                          fx_gguf_format format, span_function *unpack) {
    const fx_unpacked traits = fx_traits(format);
    const uint8_t *blocks = fx_next_blocks(reader, format);
    panel->is_signed = traits.is_signed;
    for (; n > 0; n -= FX_SPAN, group += FX_GROUPS, blocks += fx_span_bytes(format)) {
        int8_t *levels = fx_own_levels(panel, group);
        float *scale = panel->scale + group, *offset = panel->offset + group, lift[FX_GROUPS];
        fx_prefetch(reader, blocks, fx_span_bytes(format));
        unpack(reader, blocks, levels, scale, lift, offset);
        FOR_VECTORS(g, FX_GROUPS) {
            fx_unpacked u = traits;
            u.scale = load_f32(scale + g);
            if (u.has_lift) u.lift = load_f32(lift + g);
            if (u.has_offset) u.offset = load_f32(offset + g);
            store_f32(offset + g, whole_offset(u));
        }
        if (traits.curve != FX_INTEGER)
            for (int i = 0; i < FX_SPAN; i += 4 * FX_LANES)
                store_u32(levels + i, integer_levels(load_u32(levels + i), traits.curve));
    }
}

#define GGUF_FUNCTIONS(name, ...)                                                                  \
    __attribute__((noinline)) static void span_of_##name(                                          \
        const fx_reader *reader, const uint8_t *span, int8_t *restrict levels,                     \
        float *restrict scale, float *restrict lift, float *restrict offset) {                     \
        unpack_span(reader, span, levels, scale, lift, offset, FX_GGUF_FORMAT(name, __VA_ARGS__)); \
    }                                                                                              \
    void FX_KERNEL(fx_decode_##name)(fx_reader * reader, int n, float *out) {                      \
        (void)n, decode_span(reader, out, FX_GGUF_FORMAT(name, __VA_ARGS__), span_of_##name);      \
    }                                                                                              \
    vf32 FX_KERNEL(fx_dot_##name)(fx_reader * reader, const float *x, int n_tiles) {               \
        return dot_spans(reader, x, n_tiles, FX_GGUF_FORMAT(name, __VA_ARGS__), span_of_##name);   \
    }                                                                                              \
    void FX_KERNEL(fx_unpack_##name)(fx_reader * reader, int n, fx_panel *panel, int group) {      \
        if (fx_has_trait(FX_##name, FX_INTEGER_LEVELS))                                            \
            fill_panel(reader, n, panel, group, FX_GGUF_FORMAT(name, __VA_ARGS__),                 \
                       span_of_##name);                                                            \
    }
FX_GGUF_FORMATS(GGUF_FUNCTIONS)

#if FX_STREAMS_VECTORS
FX_INLINE void stream_spans(fx_reader *reader, fx_writer *writer, int64_t n_spans,
                            fx_gguf_format format, span_function *unpack) {
    if (!fx_can_lend_stream(writer)) return;
    fx_sink sink = fx_lend_stream(writer);
    for (; n_spans; n_spans--, sink.out += FX_SPAN, reader->col += FX_SPAN)
        emit_span(next_span(reader, format, unpack), fx_traits(format), &sink);
    fx_return_stream(writer, &sink);
}

#define STREAM_FUNCTION(name, ...)                                                                \
    void FX_KERNEL(fx_stream_##name)(fx_reader * reader, fx_writer * writer, int64_t n_tiles,     \
                                     void *context) {                                             \
        (void)context;                                                                            \
        stream_spans(reader, writer, n_tiles, FX_GGUF_FORMAT(name, __VA_ARGS__), span_of_##name); \
    }
FX_GGUF_FORMATS(STREAM_FUNCTION)
#endif
