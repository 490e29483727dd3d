/* What the reader needs from packed integers. */
#ifndef FLOATX_KERNEL_PACKED_INT_H
#define FLOATX_KERNEL_PACKED_INT_H

#include "tiles/reader.h"

/* Whether the codes of a row lie together and in order. */
FX_INLINE bool fx_has_row_streams(const fx_packing *p) {
    return p->bits && !p->places && !(p->codes.style & ~FX_SIGNED) && p->codes.word_step == 1;
}

/* Whether each row's codes and scales run on into the next's. One lane reads by row and column. */
FX_INLINE bool fx_is_one_stream(const fx_tensor *t) {
    const fx_packing *p = &t->packing;
    return FX_LANES > 1 && fx_has_row_streams(p) && 32 * p->codes.line_step == t->cols * p->bits &&
           !p->groups && p->group_step == 1 && p->row_step == p->n_groups;
}

/* Fills the window with the numbers of n <= FX_TILE groups of the reader's row or run, `first`
 * onwards. */
#define fx_widen_groups FX_KERNEL(fx_widen_groups)
void fx_widen_groups(fx_reader *reader, int64_t first, int n);

#endif
