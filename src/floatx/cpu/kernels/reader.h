/* Reads any tensor as float32, a tile at a time. This is where formats meet operations: a format
 * supplies one fx_tile_function, and an operation that uses a reader serves every format.
 *
 *     fx_reader reader;
 *     fx_open_reader(&reader, tensor, FX_float32);
 *     fx_seek(&reader, row, 0);
 *     fx_read(&reader, n, tile);
 */
#ifndef FLOATX_READER_H
#define FLOATX_READER_H

#include "decode.h"
#include "simd/simd.h"

/* Over n values of a tile. The last vector may reach past them. */
#define FOR_VECTORS(i, n) for (int i = 0; i < (n); i += FX_LANES)

typedef struct fx_reader fx_reader;

/* Decodes n <= FX_TILE values from the reader's position. It may write a whole tile to `out`, but
 * reads no byte beyond those n values. */
typedef void fx_tile_function(fx_reader *reader, int n, float *out);

/* Where a row's next tile stands among the scales, and some of those as float32 (scales.h). */
typedef struct {
    int64_t index, phase;             /* the tile's first scale, and how much of its run is past */
    int64_t row_end;                  /* one past the row's last scale */
    int64_t per_row, per_tile, extra; /* FX_TILE = per_tile * run + extra */
    int64_t window_begin, window_end; /* the indices that the arrays below hold */
    bool round_codes;
    bool fused; /* a plain multiplication, with no vector in two runs */
    float scale[FX_TILE + FX_LANES], zero_point[FX_TILE + FX_LANES], bias[FX_TILE + FX_LANES];
} fx_scale_cursor;

/* GGUF scales change every 16 values at most. */
#define FX_GROUPS (FX_TILE / 16)

/* A tile of GGUF blocks in their common form. A format fills only the arrays that it uses. */
typedef struct {
    _Alignas(64) int8_t levels[FX_TILE];
    float scale[FX_GROUPS], lift[FX_GROUPS], offset[FX_GROUPS];
} fx_unpacked_span;

struct fx_reader {
    const fx_tensor *tensor;
    fx_tile_function *read_tile;
    fx_format operand_dtype; /* code and scale are rounded to this first */
    int lookahead;           /* how many bytes ahead to prefetch; 0 for scattered rows */
    int64_t row_number, col;
    const uint8_t *row;
    fx_scale_cursor scales;
    const uint8_t *unpacked_ahead; /* the blocks that `spans` holds for the next read, or NULL */
    fx_unpacked_span spans[2];
};

#define FX_DECLARE_TILE_FUNCTION(name, ...) fx_tile_function FX_KERNEL(fx_decode_##name);
FX_FORMATS(FX_DECLARE_TILE_FUNCTION)
#undef FX_DECLARE_TILE_FUNCTION

#define fx_open_reader FX_KERNEL(fx_open_reader)
void fx_open_reader(fx_reader *reader, const fx_tensor *tensor, fx_format operand_dtype);

/* `col` is a multiple of FX_TILE. */
FX_INLINE void fx_seek(fx_reader *reader, int64_t row_number, int64_t col) {
    const fx_tensor *tensor = reader->tensor;
    const fx_row row = fx_locate_row(tensor, row_number);
    reader->row_number = row_number, reader->row = row.data, reader->col = col;
    reader->unpacked_ahead = NULL;

    fx_scale_cursor *scales = &reader->scales;
    scales->index = row.first_scale, scales->phase = 0;
    scales->row_end = row.first_scale + scales->per_row;
    if (col && tensor->scale.data)
        scales->index += col / tensor->run, scales->phase = col % tensor->run;
}

/* Only the last read of a row may be of fewer than FX_TILE values. */
FX_INLINE void fx_read(fx_reader *reader, int n, float *out) {
    reader->read_tile(reader, n, out);
    reader->col += n;
}

/* A whole tile, with zeros past the end of the row. */
FX_INLINE void fx_read_padded(fx_reader *reader, float *out) {
    const int n = (int)FX_MIN(reader->tensor->cols - reader->col, FX_TILE);
    fx_read(reader, n, out);
    if (n < FX_TILE) memset(out + n, 0, (FX_TILE - n) * sizeof *out);
}

/* For tile functions: asks for the tile that comes some way after this one. */
FX_INLINE void fx_prefetch(const fx_reader *reader, const uint8_t *tile, int tile_bytes) {
    for (int i = 0; i < tile_bytes; i += 64)
        __builtin_prefetch((const void *)((uintptr_t)tile + reader->lookahead + i));
}

#endif
