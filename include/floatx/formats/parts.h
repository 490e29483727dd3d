/* Single numbers out of a checkpoint's arrays, for the formats that are defined by the value at a
 * row and a column. Lanes (lanes/scalar.h, or an ISA's) must be included first. */
#ifndef FLOATX_PARTS_H
#define FLOATX_PARTS_H

#include "../api/tensor.h"

#if FX_LANES == 1
FX_INLINE uint32_t fx_word_from(const void *p) { return load_u32(p); }
FX_INLINE uint32_t fx_halfword_from(const void *p) { return load_u16(p); }
FX_INLINE fx_float fx_first_lane(vf32 x) { return x; }
#else
FX_INLINE uint32_t fx_word_from(const void *p) {
    uint32_t word;
    memcpy(&word, p, 4);
    return word;
}
FX_INLINE uint32_t fx_halfword_from(const void *p) {
    uint16_t half;
    memcpy(&half, p, 2);
    return half;
}
FX_INLINE fx_float fx_first_lane(vf32 x) { return x[0]; }
#endif

FX_INLINE uint32_t fx_word_at(const void *words, int64_t i) {
    return fx_word_from((const uint8_t *)words + 4 * i);
}

FX_INLINE fx_float fx_float_at(const void *floats, int64_t i) {
    return fx_first_lane(as_f32(splat_u32(fx_word_at(floats, i))));
}

/* Of float32, float16 or bfloat16. */
FX_INLINE fx_float fx_number_at(fx_operand numbers, int64_t i) {
    if (numbers.format == FX_float32) return fx_float_at(numbers.data, i);
    const vu32 bits = splat_u32(fx_halfword_from(numbers.data + 2 * i));
    return fx_first_lane(numbers.format == FX_float16 ? from_f16(bits) : as_f32(bits << 16));
}

#endif
