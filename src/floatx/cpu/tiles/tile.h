/* The sizes in which kernels work, and by which plans cut their jobs. */
#ifndef FLOATX_TILE_H
#define FLOATX_TILE_H

#include "floatx/api/tensor.h"

/* Every format is decoded this many values at a time, to float32 in the first-level cache. Larger
 * tiles measured slower: their bursts of streaming stores no longer overlap with arithmetic. */
#define FX_TILE 256

/* The scale of integer levels changes every 16 values at most. */
#define FX_GROUP 16
#define FX_GROUPS (FX_TILE / FX_GROUP)

#define FX_LINE 64 /* bytes */

FX_INLINE int64_t fx_row_bytes(const fx_tensor *tensor) {
    const fx_format_info *format = &fx_formats[tensor->format];
    return tensor->cols / format->block_values * format->block_bytes + format->row_extra_bytes;
}

/* Of a tensor with at most one axis above the last. */
FX_INLINE int64_t fx_row_stride(const fx_tensor *matrix) {
    return matrix->n_axes ? matrix->axes[0].stride : 0;
}

#endif
