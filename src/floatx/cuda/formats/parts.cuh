/* Reads the formats with FX_SCALES_PARTS, through their definitions by row and column.
 *
 *     JIT_CODE_BITS, JIT_CODE_STYLE      as in the tensor's fx_packing
 *     JIT_ZERO_STYLE                     likewise, or FX_ABSENT
 *     JIT_HAS_GROUPS, JIT_HAS_PLACES     whether it has those
 *     JIT_SCALE_DTYPE, JIT_BIAS_DTYPE    formats, or FX_ABSENT
 *     JIT_RUN                            the tensor's, or 0 to leave it to run time
 *     JIT_IS_NESTED                      whether bnb4's scales are codes themselves */
#ifndef FLOATX_CUDA_PARTS_CUH
#define FLOATX_CUDA_PARTS_CUH

#include "formats/elements.cuh"

#include "floatx/formats/bitsandbytes.h"
#include "floatx/formats/transposed_fp4.h"
#include "floatx/formats/packed_int.h"

/* The definitions are given a copy of the tensor with constants in it, and numbers whose signs and
 * low bits are plain to see. The compiler then finds a quad's word, zero point and scale once. */
struct parts_quad {
    fx_tensor t;
    int64_t row;
    quad_of<int64_t> cols;
};

template <typename T> FX_INLINE const T *known(const T *p, bool is_there) {
    if (!is_there) return nullptr;
    if (!p) __builtin_unreachable();
    return p;
}

FX_INLINE void open_parts(const fx_tile &tile, uint32_t i, parts_quad &q) {
    const int64_t not_negative = ~0ull >> 1;
    const fx_tensor &from = *tile.tensor;
    fx_tensor &t = q.t;
    t.data = from.data, t.height = from.height, t.packing = from.packing;
    FOR_QUAD(k) t.side[k] = from.side[k], t.parameter[k] = from.parameter[k];
    t.side[FX_BNB4_NESTED_LEVELS] = known(from.side[FX_BNB4_NESTED_LEVELS], JIT_IS_NESTED);
    t.cols = from.cols & not_negative & (JIT_WHOLE_QUADS ? ~3 : ~0);
    t.run = JIT_RUN ? JIT_RUN : from.run;
    t.scale = {from.scale.data, (fx_format)JIT_SCALE_DTYPE};
    t.bias = {known(from.bias.data, JIT_BIAS_DTYPE != FX_ABSENT), (fx_format)JIT_BIAS_DTYPE};

    fx_packing &p = t.packing;
    p.bits = JIT_CODE_BITS, p.codes.style = JIT_CODE_STYLE, p.zeros.style = JIT_ZERO_STYLE;
    p.zeros.words = known(p.zeros.words, JIT_ZERO_STYLE != FX_ABSENT);
    p.groups = known(p.groups, JIT_HAS_GROUPS), p.places = known(p.places, JIT_HAS_PLACES);

    q.row = (from.first_row + tile.first_scale) & not_negative;
    const int64_t first = (tile.col + i) & not_negative & ~3;
    FOR_QUAD(j) q.cols[j] = first | (fx_within(tile, i, j) - i);
}

FX_INLINE fx_quad read_parts(const fx_tile &tile, uint32_t i) {
    parts_quad q;
    open_parts(tile, i, q);
    fx_quad x;
    FOR_QUAD(j) {
#define VALUE(name, ...) \
    if (JIT_FORMAT == FX_##name) x[j] = fx_##name##_value(&q.t, q.row, q.cols[j]);
        FX_CHECKPOINT_FORMATS(VALUE)
#undef VALUE
    }
    return x;
}

FX_INLINE fx_unpacked unpack_parts(const fx_tile &tile, uint32_t i) {
    parts_quad q;
    open_parts(tile, i, q);
    const fx_tensor &t = q.t;
    quad_of<vu32> codes;
    if (JIT_FORMAT == FX_bnb8) {
        FOR_QUAD(j) codes[j] = t.data[q.row * t.cols + q.cols[j]];
        return signed_levels(fx_number_at(t.scale, q.row) * FX_BNB8_STEP, in_bytes(codes));
    }
    const fx_packing *p = &t.packing;
    const int64_t group = fx_column_group(&t, q.cols[0]), index = fx_group_index(p, q.row, group);
    FOR_QUAD(j) codes[j] = fx_packed_code(p, q.row, q.cols[j]);
    return rescaled(code_levels(in_bytes(codes), p->bits), fx_number_at(t.scale, index),
                    (float)fx_packed_zero(p, q.row, group),
                    t.bias.data ? fx_number_at(t.bias, index) : splat(0.0f));
}

#endif
