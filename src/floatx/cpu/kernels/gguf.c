/* Tile functions of the GGUF formats. */
#include "gguf.h"

enum { GROUPS = FX_TILE / 16 };

typedef struct {
    _Alignas(64) int8_t levels[FX_TILE];
    float scale[GROUPS], lift[GROUPS], offset[GROUPS];
} unpacked_tile;

FX_INLINE void decode_gguf(fx_reader *reader, int n, float *out, fx_gguf_format format) {
    const uint8_t *row = reader->row;
    const uint8_t *span =
        row + format.prefix_bytes + (uint64_t)reader->col / FX_SPAN * fx_span_bytes(format);
    fx_prefetch(reader, span, fx_span_bytes(format));
    fx_padded_span room;
    span = fx_whole_span(format, span, n, &room);

    unpacked_tile tile;
    fx_unpacked u;
    FX_UNROLL_VECTORS
    for (int g = 0; g < GROUPS; g += FX_LANES) {
        u = fx_scales_at(format, row, span, 16 * g);
        store_f32(tile.scale + g, u.scale);
        if (u.has_lift) store_f32(tile.lift + g, u.lift);
        if (u.has_offset) store_f32(tile.offset + g, u.offset);
    }
    FX_UNROLL_VECTORS
    for (int i = 0; i < FX_TILE; i += 4 * FX_LANES)
        store_u32(tile.levels + i, fx_levels_at(format, row, span, i));

    /* Loads from the tile widen and broadcast for free, where shuffles between registers do not. */
    FX_KEEP_IN_MEMORY(tile);
#pragma GCC unroll 4
    for (int g = 0; g < GROUPS; g++) {
        u.scale = splat(tile.scale[g]);
        if (u.has_lift) u.lift = splat(tile.lift[g]);
        if (u.has_offset) u.offset = splat(tile.offset[g]);
        for (int i = 0; i < 16; i += FX_LANES)
            store_f32(out + 16 * g + i, unpacked_value(u, load_i8(tile.levels + 16 * g + i)));
    }
}

#define GGUF_TILE_FUNCTION(name, ...)                                         \
    void FX_KERNEL(fx_decode_##name)(fx_reader * reader, int n, float *out) { \
        decode_gguf(reader, n, out, FX_GGUF_FORMAT(name, __VA_ARGS__));       \
    }
FX_GGUF_FORMATS(GGUF_TILE_FUNCTION)
