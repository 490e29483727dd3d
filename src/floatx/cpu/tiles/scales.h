/* Scales that lie beside the codes. A reader keeps a window of them widened to float32, so nothing
 * is ever expanded beyond one tile, and rows that share their scales share the work. */
#ifndef FLOATX_SCALES_H
#define FLOATX_SCALES_H

#include "panel.h"

#define fx_fill_scale_window FX_KERNEL(fx_fill_scale_window)
void fx_fill_scale_window(fx_reader *reader);

/* The scales of the next tile, with the global scale and any rounding applied. */
FX_INLINE const float *fx_tile_scales(fx_reader *reader) {
    fx_scale_cursor *s = &reader->scales;
    const int64_t end = FX_MIN(s->index + s->per_tile + (s->extra ? 2 : 0), s->row_end);
    if (s->index < s->window_begin || end > s->window_end) fx_fill_scale_window(reader);
    return s->scale + (s->index - s->window_begin);
}

FX_INLINE void fx_advance_scales(fx_reader *reader) {
    fx_scale_cursor *s = &reader->scales;
    s->index += s->per_tile, s->phase += s->extra;
    if (s->phase >= reader->tensor->run) s->index++, s->phase -= reader->tensor->run;
}

/* Turns a tile of codes into values, for any run length and arithmetic. Call fx_tile_scales first.
 */
#define fx_apply_scales FX_KERNEL(fx_apply_scales)
void fx_apply_scales(const fx_reader *reader, int n, float *tile);

/* Gives the next n values of a panel their scales and offsets, and moves on past them. `codes`
 * tells what the levels stand for before any scale. */
#define fx_scale_levels FX_KERNEL(fx_scale_levels)
void fx_scale_levels(fx_reader *reader, int n, const fx_unpacked *codes, fx_panel *panel,
                     int group);

#endif
