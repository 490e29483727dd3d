/* Reads the checkpoint layouts through their value-at-index definitions (floatx/checkpoint.h).
 *
 *     JIT_CODE_BITS, JIT_SCALE_DTYPE   as in the tensor
 *     JIT_RUN                          the tensor's, or 0 to leave it to run time
 *     JIT_HAS_SECOND_SIDE              whether it has column groups, or nested scales */
#ifndef FLOATX_CUDA_READ_CHECKPOINT_CUH
#define FLOATX_CUDA_READ_CHECKPOINT_CUH

#include "tile.cuh"

#include "floatx/elements.h"

#include "floatx/checkpoint.h"

/* The definitions are given a copy of the tensor with constants in it, and numbers whose signs and
 * low bits are plain to see. The compiler then finds a quad's word, zero point and scale once. */
FX_INLINE fx_quad read_checkpoint(const fx_tile &tile, uint32_t i) {
    const int64_t not_negative = ~0ull >> 1;
    fx_tensor t;
    t.data = tile.tensor->data, t.scale = tile.tensor->scale;
    FOR_QUAD(k) t.side[k] = tile.tensor->side[k], t.parameter[k] = tile.tensor->parameter[k];
    t.cols = tile.tensor->cols & not_negative & (JIT_WHOLE_QUADS ? ~3 : ~0);
    t.run = JIT_RUN ? JIT_RUN : tile.tensor->run;
    t.scale.format = (fx_format)JIT_SCALE_DTYPE;
    t.parameter[FX_BITS] = JIT_CODE_BITS;
    if (!JIT_HAS_SECOND_SIDE) t.side[1] = nullptr;

    const int64_t row = (t.parameter[FX_FIRST_ROW] + tile.first_scale) & not_negative;
    const int64_t first = (tile.col + i) & not_negative & ~3;
    fx_quad x;
    FOR_QUAD(j) {
        const int64_t col = first | (fx_within(tile, i, j) - i);
#define VALUE(name, ...) \
    if (JIT_FORMAT == FX_##name) x[j] = fx_##name##_value(&t, row, col);
        FX_CHECKPOINT_FORMATS(VALUE)
#undef VALUE
    }
    return x;
}

#endif
