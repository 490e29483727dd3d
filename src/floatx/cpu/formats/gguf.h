/* Walks a GGUF format's definition over a tile. */
#ifndef FLOATX_KERNEL_GGUF_H
#define FLOATX_KERNEL_GGUF_H

#include "tiles/panel.h"

#include "floatx/formats/gguf.h"

_Static_assert(FX_SPAN == FX_TILE, "a tile is one span");

/* Vectors need their positions as constants, and so their loops unrolled. One lane does not. */
#if FX_LANES > 1
#define FX_UNROLL_VECTORS FX_UNROLL
#else
#define FX_UNROLL_VECTORS
#endif

typedef struct {
    fx_unpacked (*unpack)(fx_at);
    int block_values, block_bytes, prefix_bytes;
} fx_gguf_format;

#define FX_GGUF_FORMAT(name, family, values, bytes, prefix, ...) \
    ((fx_gguf_format){unpack_##name, values, bytes, prefix})

FX_INLINE int fx_span_bytes(fx_gguf_format f) { return FX_SPAN / f.block_values * f.block_bytes; }

/* Room for the longest span of blocks that are shorter than one. */
typedef struct {
    uint8_t bytes[FX_SPAN / 32 * 36];
} fx_padded_span;

_Static_assert(sizeof(fx_padded_span) <= FX_STAGE_SLACK, "a staged run needs no padding");

/* The blocks at the reader's position. */
FX_INLINE const uint8_t *fx_next_blocks(const fx_reader *reader, fx_gguf_format f) {
    return reader->row + f.prefix_bytes + (uint64_t)reader->col / FX_SPAN * fx_span_bytes(f);
}

/* A span may reach beyond its row, into whatever follows. Only at the tensor's end is it copied. */
FX_INLINE const uint8_t *fx_whole_span(fx_gguf_format f, const uint8_t *span, const uint8_t *end,
                                       fx_padded_span *room) {
    if (f.block_values == FX_SPAN || __builtin_expect(end - span >= fx_span_bytes(f), 1))
        return span;
    memset(room->bytes, 0, fx_span_bytes(f));
    return memcpy(room->bytes, span, (size_t)(end - span));
}

/* The levels of values `first` onwards, four to a lane. */
FX_INLINE vu32 fx_levels_at(fx_gguf_format f, const uint8_t *row, const uint8_t *span, int first) {
    return f.unpack((fx_at){span, row, first, 4, f.block_values, f.block_bytes}).levels;
}

/* All but the levels of values `first` onwards, 16 to a lane. */
FX_INLINE fx_unpacked fx_scales_at(fx_gguf_format f, const uint8_t *row, const uint8_t *span,
                                   int first) {
    return f.unpack((fx_at){span, row, first, 16, f.block_values, f.block_bytes});
}

/* Only the format's constants are meaningful in the result; the compiler drops the rest. */
FX_INLINE fx_unpacked fx_traits(fx_gguf_format f) {
    static const uint8_t blank[2 * FX_SPAN];
    return fx_scales_at(f, blank, blank, 0);
}

#endif
