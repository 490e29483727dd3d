/* Walks over the values in one chunk of an encoder's job.
 *
 *     fx_source source;
 *     for (fx_open_source(&source, job, chunk); fx_next_values(&source);) ... source.values ...
 */
#ifndef FLOATX_SOURCE_H
#define FLOATX_SOURCE_H

#include "job.h"
#include "tiles/reader.h"

#include "floatx/encode/rounding.h"

typedef struct {
    /* The present tile: n values from (row, col), and zeros to fill the last vector. It may be
     * unaligned. */
    const uint8_t *values;
    int n;
    int64_t row, col;

    const fx_encode_job *job;
    int64_t end_row, first_col, end_col;
    fx_reader reader;
    _Alignas(64) float tile[FX_TILE + FX_LANES];
} fx_source;

FX_INLINE void fx_open_source(fx_source *s, const fx_encode_job *job, int64_t chunk) {
    s->job = job;
    s->row = chunk / job->chunks_per_row * job->chunk_rows;
    s->col = s->first_col = chunk % job->chunks_per_row * job->chunk_cols;
    s->end_row = FX_MIN(s->row + job->chunk_rows, job->source->rows);
    s->end_col = FX_MIN(s->col + job->chunk_cols, job->source->cols);
    s->n = 0;
    fx_open_reader(&s->reader, job->source, FX_float32);
}

FX_INLINE bool fx_starts_row(const fx_source *s) { return s->col == s->first_col; }

FX_INLINE bool fx_next_values(fx_source *s) {
    s->col += s->n;
    if (s->col == s->end_col) s->row++, s->col = s->first_col;
    if (s->row == s->end_row) return false;
    if (fx_starts_row(s)) fx_seek(&s->reader, s->row, s->col);
    s->n = (int)FX_MIN(s->end_col - s->col, FX_TILE);

    s->values = (const uint8_t *)s->tile;
    if (s->job->source->format == FX_float32) { /* read in place, which also keeps a NaN's sign */
        const uint8_t *values = s->reader.row + 4 * s->col;
        fx_prefetch(&s->reader, values, 4 * s->n);
        if (s->n % FX_LANES == 0)
            s->values = values;
        else
            memcpy(s->tile, values, 4 * (size_t)s->n);
    } else {
        fx_read(&s->reader, s->n, s->tile);
    }
    if (s->n % FX_LANES) store_f32(s->tile + s->n, splat(0));
    return true;
}

/* To the nearest float32, float16 or bfloat16. x must not be NaN. */
FX_INLINE vf32 round_to_dtype(vf32 x, fx_format dtype) {
    return dtype == FX_float16 ? from_f16(to_f16(x)) : dtype == FX_bfloat16 ? round_to_bf16(x) : x;
}

/* Of the tile's first value, in C order. */
FX_INLINE int64_t fx_position(const fx_source *s) { return s->row * s->job->source->cols + s->col; }

/* Reports the tile's first NaN or infinity, if it has one. */
FX_INLINE bool fx_require_finite(const fx_source *s) {
    vi32 largest = (vi32)splat_u32(0);
    FOR_VECTORS(i, s->n)
        largest = maximum_i32(largest, (vi32)(load_u32(s->values + 4 * i) & 0x7FFFFFFF));
    if (!mask_bits(is_not_finite(as_f32((vu32)largest)))) return true;
    for (int i = 0;; i += FX_LANES) {
        const unsigned lanes = mask_bits(is_not_finite(load_f32(s->values + 4 * i)));
        if (!lanes) continue;
        fx_report_fault(s->job->fault, fx_position(s) + i + __builtin_ctz(lanes));
        return false;
    }
}

#endif
