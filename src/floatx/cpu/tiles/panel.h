/* Reads a tensor with FX_INTEGER_LEVELS as integers, several tiles at a time. A format supplies one
 * fx_panel_function, and an operation that takes a panel serves them all. */
#ifndef FLOATX_PANEL_H
#define FLOATX_PANEL_H

#include "reader.h"

#include "floatx/formats/unpacked.h"

#define FX_PANEL_GROUPS 256
#define FX_PANEL (FX_PANEL_GROUPS * FX_GROUP)

/* value = scale * level + offset, with a scale and an offset for each group. */
typedef struct {
    _Alignas(FX_LINE) int8_t levels[FX_PANEL + FX_TILE];
    float scale[FX_PANEL_GROUPS + FX_GROUPS], offset[FX_PANEL_GROUPS + FX_GROUPS];
    bool is_signed; /* or else the levels are 0 to 127 */
} fx_panel;

/* Unpacks n values from the reader's position into the panel, from that group on, and may write a
 * tile beyond them. Only the last call for a row or run may take other than whole tiles. No scale
 * of the tensor may end within a group, but at the end of a row. */
typedef void fx_panel_function(fx_reader *reader, int n, fx_panel *panel, int group);

/* Only formats with the trait need define theirs. */
#define FX_DECLARE_PANEL_FUNCTION(name, ...) fx_panel_function FX_KERNEL(fx_unpack_##name);
FX_FORMATS(FX_DECLARE_PANEL_FUNCTION)
#undef FX_DECLARE_PANEL_FUNCTION

#define fx_panel_function_of FX_KERNEL(fx_panel_function_of)
fx_panel_function *fx_panel_function_of(fx_format format);

/* For panel functions: gives n values the scale and offset that are in every lane of `u`. */
FX_INLINE void fx_fill_groups(fx_panel *panel, int group, int n, fx_unpacked u) {
    panel->is_signed = u.is_signed;
    FOR_VECTORS(g, FX_CEIL_DIV(n, FX_GROUP))
        store_f32(panel->scale + group + g, u.scale),
            store_f32(panel->offset + group + g, u.offset);
}

#endif
