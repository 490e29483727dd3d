/* What the reader's window of scales needs from packed integers. */
#ifndef FLOATX_KERNEL_PACKED_INT_H
#define FLOATX_KERNEL_PACKED_INT_H

#include "tiles/reader.h"

/* Fills the window with the numbers of n <= FX_TILE groups of the reader's row, `first` onwards. */
#define fx_widen_groups FX_KERNEL(fx_widen_groups)
void fx_widen_groups(fx_reader *reader, int64_t first, int n);

#endif
