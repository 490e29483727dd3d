/* Reads the formats with FX_SCALES_PARTS, through their definitions by row and column.
 *
 *     JIT_CODE_BITS, JIT_CODE_STYLE      as in the tensor's fx_packing
 *     JIT_WORDS_ADJOIN                   whether its codes' word_step is 1
 *     JIT_ZERO_STYLE                     likewise, or FX_ABSENT
 *     JIT_HAS_GROUPS, JIT_HAS_PLACES     whether it has those
 *     JIT_SCALE_DTYPE, JIT_BIAS_DTYPE    formats, or FX_ABSENT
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

/* A quad of packed integers, all in one group. */
struct packed_quad {
    vu32 codes; /* each in a byte */
    vf32 zero, scale, bias;
};

/* Whether a quad's codes lie in order within one word, so that they need not be found one by one.
 */
FX_INLINE bool has_plain_words() {
    return JIT_WHOLE_QUADS && !JIT_HAS_PLACES && !(JIT_CODE_STYLE & ~FX_SIGNED) &&
           (JIT_CODE_BITS == 4 || JIT_CODE_BITS == 8);
}

FX_INLINE vu32 load_plain_codes(const fx_tile &tile, const parts_quad &q, uint32_t i) {
    const fx_streams &s = q.t.packing.codes;
    const int bits = JIT_CODE_BITS;
    const int64_t step = JIT_WORDS_ADJOIN ? 1 : s.word_step;
    const uint32_t *words =
        (const uint32_t *)s.words + q.row * s.line_step + tile.col / 32 * bits * step;
    vu32 codes =
        load_aligned<uint32_t>(words + (i & ~31u) * bits / 32 * step + i % 32 * bits / 32 * step);
    if (bits == 4) codes = __byte_perm(codes, codes >> 4, i & 4 ? 0x7362 : 0x5140) & 0x0F0F0F0F;
    return codes ^ fx_sign_bit(JIT_CODE_STYLE, bits) * 0x01010101;
}

FX_INLINE packed_quad load_packed(const fx_tile &tile, const parts_quad &q, uint32_t i) {
    const fx_tensor &t = q.t;
    const fx_packing *p = &t.packing;
    const int64_t group = JIT_RUN && !JIT_HAS_GROUPS
                              ? tile.col / FX_MAX(JIT_RUN, 1) + i / FX_MAX(JIT_RUN, 1)
                              : fx_column_group(&t, q.cols[0]);
    const int64_t index = fx_group_index(p, q.row, group);
    quad_of<vu32> codes;
    if (!has_plain_words())
        FOR_QUAD(j) codes[j] = fx_packed_code(p, q.row, q.cols[j]);
    return {has_plain_words() ? load_plain_codes(tile, q, i) : in_bytes(codes),
            (float)fx_packed_zero(p, q.row, group), fx_number_at(t.scale, index),
            t.bias.data ? fx_number_at(t.bias, index) : splat(0.0f)};
}

FX_INLINE fx_quad read_parts(const fx_tile &tile, uint32_t i) {
    parts_quad q;
    open_parts(tile, i, q);
    fx_quad x;
    if (JIT_FORMAT == FX_packed_int && JIT_WHOLE_QUADS && !JIT_HAS_GROUPS) {
        const packed_quad p = load_packed(tile, q, i);
        FOR_QUAD(j)
            x[j] = packed_value(byte_value(p.codes, j), p.zero, p.scale, p.bias, q.t.bias.data);
    } else {
#define VALUE(name, ...) \
    if (JIT_FORMAT == FX_##name) x[j] = fx_##name##_value(&q.t, q.row, q.cols[j]);
        FOR_QUAD(j) {
            FX_CHECKPOINT_FORMATS(VALUE)
        }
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
    const packed_quad p = load_packed(tile, q, i);
    return rescaled(code_levels(p.codes, JIT_CODE_BITS), p.scale, p.zero, p.bias);
}

#endif
