/* Reads any tensor as float32, a tile at a time. This is where formats meet operations: a format
 * supplies one fx_tile_function, and an operation that uses a reader serves every format.
 *
 *     fx_reader reader;
 *     fx_open_reader(&reader, tensor, FX_float32);
 *     fx_seek(&reader, row, 0);
 *     fx_read(&reader, n, tile);
 *
 * A tile function works best on whole tiles, which short rows do not fill. So fx_seek_run takes
 * several rows as one, a run, in which tiles pay no heed to where a row ends. */
#ifndef FLOATX_READER_H
#define FLOATX_READER_H

#include "simd/simd.h"
#include "tile.h"

/* Over n values of a tile. The last vector may reach past them. */
#define FOR_VECTORS(i, n) for (int i = 0; i < (n); i += FX_LANES)

typedef struct fx_reader fx_reader;

/* Decodes n <= FX_TILE values from the reader's position. It may write a whole tile to `out`, but
 * reads no byte from the reader's `end` on. */
typedef void fx_tile_function(fx_reader *reader, int n, float *out);

/* Where a row's next tile stands among the scales, and some of those as float32 (scales.h). */
typedef struct {
    int64_t index, phase;             /* the tile's first scale, and how much of its run is past */
    int64_t row_end;                  /* one past the row's last scale */
    int64_t per_row, per_tile, extra; /* FX_TILE = per_tile * run + extra */
    int64_t window_begin, window_end; /* the indices that the arrays below hold */
    int64_t row_step;                 /* of `index`, for each step of fx_row.first_scale */
    bool has_zero_point, round_codes;
    bool fused; /* a plain multiplication, by one scale for each vector or for each value */
    _Alignas(4 * FX_LANES) float scale[FX_TILE + FX_LANES],
        zero_point[FX_TILE + FX_LANES], bias[FX_TILE + FX_LANES];
} fx_scale_cursor;

/* A tile of GGUF blocks in their common form. A format fills only the arrays that it uses. */
typedef struct {
    _Alignas(64) int8_t levels[FX_TILE];
    float scale[FX_GROUPS], lift[FX_GROUPS], offset[FX_GROUPS];
} fx_unpacked_span;

/* Holds the scattered rows of a run, and what a tile function may read beyond them. */
enum { FX_STAGE_BYTES = 2048, FX_STAGE_SLACK = 320 };

struct fx_reader {
    const fx_tensor *tensor;
    fx_tile_function *read_tile, *read_stored; /* with the tensor's adjustments, and without */
    fx_format operand_dtype;                   /* code and scale are rounded to this first */
    int lookahead;    /* how many bytes ahead to prefetch; 0 for scattered rows */
    int scale_shift;  /* see fx_panel */
    int rotated_run;  /* if not 0, a rotation is left undone within runs of this many values */
    bool rows_adjoin; /* each follows the one before, and so do its scales */
    int stage_rows;   /* how many can be copied together into `stage`, if that pays */

    /* The present row or run. */
    int64_t row_number, stored_row, col, cols;
    const uint8_t *row, *end;
    fx_scale_cursor scales;
    const uint8_t *unpacked_ahead; /* the blocks that `spans` holds for the next read, or NULL */
    fx_unpacked_span spans[2];
    uint8_t stage[FX_STAGE_BYTES + FX_STAGE_SLACK];
};

#define FX_DECLARE_TILE_FUNCTION(name, ...) fx_tile_function FX_KERNEL(fx_decode_##name);
FX_FORMATS(FX_DECLARE_TILE_FUNCTION)
#undef FX_DECLARE_TILE_FUNCTION

#define fx_read_adjusted FX_KERNEL(fx_read_adjusted)
fx_tile_function fx_read_adjusted;

#define fx_open_reader FX_KERNEL(fx_open_reader)
void fx_open_reader(fx_reader *reader, const fx_tensor *tensor, fx_format operand_dtype);

/* `col` is a multiple of FX_TILE. */
FX_INLINE void fx_seek(fx_reader *reader, int64_t row_number, int64_t col) {
    const fx_tensor *tensor = reader->tensor;
    const fx_row row = fx_locate_row(tensor, row_number);
    reader->row_number = row_number, reader->row = row.data, reader->col = col;
    reader->stored_row = tensor->first_row + row.first_scale;
    reader->cols = tensor->cols, reader->end = tensor->end, reader->unpacked_ahead = NULL;

    fx_scale_cursor *scales = &reader->scales;
    scales->index = row.first_scale * scales->row_step, scales->phase = 0;
    scales->row_end = scales->index + scales->per_row;
    if (col && tensor->scale.data)
        scales->index += col / tensor->run, scales->phase = col % tensor->run;
}

#define fx_stage_rows FX_KERNEL(fx_stage_rows)
int64_t fx_stage_rows(fx_reader *reader, const int64_t *numbers, int64_t first, int64_t n);

/* Goes to the start of the n >= 1 rows numbers[first] onwards or, without `numbers`, `first`
 * onwards. Returns how many of them make the run, which is at least one. */
FX_INLINE int64_t fx_seek_run(fx_reader *reader, const int64_t *numbers, int64_t first, int64_t n) {
    fx_seek(reader, numbers ? numbers[first] : first, 0);
    if (!numbers && reader->rows_adjoin) {
        const fx_tensor *tensor = reader->tensor;
        const int64_t adjoining = tensor->axes[tensor->n_axes - 1].size;
        if (tensor->n_axes > 1) n = FX_MIN(n, adjoining - first % adjoining);
        reader->scales.row_end += (n - 1) * reader->scales.per_row;
    } else {
        n = reader->stage_rows ? fx_stage_rows(reader, numbers, first, n) : 1;
    }
    reader->cols *= n;
    return n;
}

/* Only the last read of a row or run may be of fewer than FX_TILE values. */
FX_INLINE void fx_read(fx_reader *reader, int n, float *out) {
    reader->read_tile(reader, n, out);
    reader->col += n;
}

/* A whole tile, with zeros past the end of the row. */
FX_INLINE void fx_read_padded(fx_reader *reader, float *out) {
    const int n = (int)FX_MIN(reader->cols - reader->col, FX_TILE);
    fx_read(reader, n, out);
    if (n < FX_TILE) memset(out + n, 0, (FX_TILE - n) * sizeof *out);
}

/* The rest of the row or run. `out` needs room for a tile more. */
FX_INLINE void fx_read_rest(fx_reader *reader, float *out) {
    for (; reader->col < reader->cols; out += FX_TILE)
        fx_read(reader, (int)FX_MIN(reader->cols - reader->col, FX_TILE), out);
}

/* For tile functions: asks for the tile that comes some way after this one. */
FX_INLINE void fx_prefetch(const fx_reader *reader, const uint8_t *tile, int tile_bytes) {
    for (int i = 0; i < tile_bytes; i += 64)
        __builtin_prefetch((const void *)((uintptr_t)tile + reader->lookahead + i));
}

#endif
