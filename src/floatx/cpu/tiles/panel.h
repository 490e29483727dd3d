/* Reads a tensor with FX_INTEGER_LEVELS as integers, several tiles at a time. A format supplies one
 * fx_panel_function, and an operation that takes a panel serves them all. */
#ifndef FLOATX_PANEL_H
#define FLOATX_PANEL_H

#include "reader.h"

#include "floatx/formats/unpacked.h"

#define FX_PANEL_GROUPS 256
#define FX_PANEL (FX_PANEL_GROUPS * FX_GROUP)

/* value = scale * level + offset. A scale and an offset serve 2^scale_shift groups, as the reader
 * says, and none serves two rows. */
typedef struct {
    _Alignas(FX_LINE) int8_t levels[FX_PANEL + FX_TILE];
    float scale[FX_PANEL_GROUPS + 2 * FX_GROUPS], offset[FX_PANEL_GROUPS + 2 * FX_GROUPS];
    bool is_signed; /* or else the levels are 0 to 127 */

    /* Where the levels are, as codes of an element format: `levels` as int8 or, if the caller has
     * set `may_borrow` for whole tiles of one run, perhaps the tensor's own. */
    bool may_borrow;
    const uint8_t *codes;
    fx_format format;
} fx_panel;

FX_INLINE void fx_open_panel(fx_panel *panel, bool may_borrow) {
    memset(panel, 0, sizeof *panel); /* as it is read in whole tiles */
    panel->may_borrow = may_borrow;
}

/* How many values it can take. Once a tensor has lent its codes, it always will. */
FX_INLINE int fx_panel_room(const fx_reader *reader, const fx_panel *panel) {
    const bool borrows = panel->codes && panel->codes != (const uint8_t *)panel->levels;
    return borrows ? FX_PANEL << reader->scale_shift : FX_PANEL;
}

/* Follows the n values that begin at that group with zeros, to make n_groups. */
FX_INLINE void fx_pad_panel(const fx_reader *reader, fx_panel *panel, int group, int n,
                            int n_groups) {
    const int shift = reader->scale_shift;
    for (int g = FX_CEIL_DIV(n, FX_GROUP); g < n_groups; g++)
        panel->scale[(group + g) >> shift] = panel->offset[(group + g) >> shift] = 0;
}

/* The scales or offsets of FX_LANES groups, from a multiple of that on. */
FX_INLINE vf32 fx_of_groups(const float *numbers, int shift, int group) {
    return permute(load_f32(numbers + (group >> shift)), lane_numbers() >> (uint32_t)shift);
}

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

/* ---- For panel functions ---- */

/* Where the levels from that group on are to be written. */
FX_INLINE int8_t *fx_own_levels(fx_panel *panel, int group) {
    panel->codes = (const uint8_t *)panel->levels, panel->format = FX_int8;
    return panel->levels + FX_GROUP * group;
}

/* Gives n values the scale and offset that are in every lane of `u`. */
FX_INLINE void fx_fill_groups(const fx_reader *reader, fx_panel *panel, int group, int n,
                              fx_unpacked u) {
    const int shift = reader->scale_shift, first = group >> shift;
    panel->is_signed = u.is_signed;
    FOR_VECTORS(i, FX_CEIL_DIV(n, FX_GROUP) >> shift)
        store_f32(panel->scale + first + i, u.scale),
            store_f32(panel->offset + first + i, u.offset);
}

#endif
