/* Reads the dense and element formats. */
#ifndef FLOATX_CUDA_READ_ELEMENTS_CUH
#define FLOATX_CUDA_READ_ELEMENTS_CUH

#include "tile.cuh"

#include "floatx/elements.h"

FX_INLINE int element_bits(int format) {
#define BITS(name, family, values, bytes, ...) \
    case FX_##name: return 8 * bytes / values;
    switch (format) {
        FX_DENSE_FORMATS(BITS)
        FX_ELEMENT_FORMATS(BITS)
    default: return 0;
    }
#undef BITS
}

/* Of any format but float64. */
FX_INLINE vf32 element_value(int format, vu32 code) {
    switch (format) {
    case FX_float16: return from_f16(code);
    case FX_bfloat16: return as_f32(code << 16);
    case FX_float8_e4m3fn: return e4m3fn_value(code);
    case FX_float8_e5m2: return e5m2_value(code);
    case FX_float8_e4m3fnuz: return e4m3fnuz_value(code);
    case FX_float8_e5m2fnuz: return e5m2fnuz_value(code);
    case FX_float8_e8m0fnu: return e8m0fnu_value(code);
    case FX_float4_e2m1fn_x2: return e2m1_value(code);
    case FX_int8: return to_f32((int8_t)code);
    case FX_uint8:
    case FX_uint4_x2: return to_f32((vi32)code);
    default: return as_f32(code);
    }
}

FX_INLINE vf32 load_element(int format, const uint8_t *p, uint64_t i) {
    switch (element_bits(format)) {
    case 4: return element_value(format, load_nibbles(p + i / 2, i % 2) & 15);
    case 8: return element_value(format, load_u8(p + i));
    case 16: return element_value(format, load_u16(p + 2 * i));
    case 32: return element_value(format, load_u32(p + 4 * i));
    default: return load_f64(p + 8 * i);
    }
}

/* Four fields of 2 to 32 bits, in as few loads as their alignment allows. */
FX_INLINE quad_of<vu32> load_codes(const uint8_t *p, int bits) {
    quad_of<vu32> words, codes;
    if (bits == 32 && JIT_ALIGNMENT >= 16) {
        const uint4 x = load_aligned<uint4>(p);
        words = {{x.x, x.y, x.z, x.w}};
    } else if (bits == 16 && JIT_ALIGNMENT >= 8) {
        const uint2 x = load_aligned<uint2>(p);
        words = {{x.x, x.y}};
    } else if (bits >= 8) {
        FOR_QUAD(w) words[w] = w < bits / 8 ? load_u32(p + 4 * w) : 0;
    } else {
        words = {{bits == 4 ? load_u16(p) : load_u8(p)}};
    }
    FOR_QUAD(j) codes[j] = words[j * bits / 32] >> j * bits % 32 & ~0u >> (32 - bits);
    return codes;
}

FX_INLINE vf32 load_operand(int format, const fx_operand &operand, int64_t index) {
    return load_element(format, operand.data, operand.single ? 0 : index);
}

/* What the tile's scales make of x at position i. */
FX_INLINE vf32 scaled(const fx_tile &tile, vf32 x, uint32_t i) {
    const fx_tensor &tensor = *tile.tensor;
    const fx_scaling &how = tile.scaling;
    const int64_t index = fx_scale_index(tile, i);
    vf32 scale = load_element(how.scale, tensor.scale.data, index);
    if (how.global_scale != FX_ABSENT) {
        const vf32 global = load_element(how.global_scale, tensor.global_scale.data, 0);
        scale = how.global_divide ? scale / global : scale * global;
    }
    if (how.zero_point != FX_ABSENT) x = x - load_operand(how.zero_point, tensor.zero_point, index);
    x = rounded_to(how.operand_dtype, x), scale = rounded_to(how.operand_dtype, scale);
    if (how.bias != FX_ABSENT) return fmadd(x, scale, load_operand(how.bias, tensor.bias, index));
    return how.divide ? x / scale : x * scale;
}

/* The four values of a whole quad ask for one position, so the compiler loads its scale once. */
FX_INLINE fx_quad scaled_quad(const fx_tile &tile, fx_quad x, uint32_t i) {
    if (tile.scaling.scale == FX_ABSENT) return x;
    FOR_QUAD(j) x[j] = scaled(tile, x[j], tile.scaling.whole_quads ? i : fx_within(tile, i, j));
    return x;
}

FX_INLINE fx_quad load_e4m3fn_quad(const uint8_t *p) {
    const vu32 codes = load_u32(p);
    const vu32 low = ptx::e4m3_to_f16_pair((uint16_t)codes);
    const vu32 high = ptx::e4m3_to_f16_pair((uint16_t)(codes >> 16));
    return {{from_f16(low), from_f16(low >> 16), from_f16(high), from_f16(high >> 16)}};
}

FX_INLINE fx_quad read_elements(const fx_tile &tile, uint32_t i) {
    const int bits = element_bits(JIT_FORMAT);
    const uint8_t *data = tile.row + tile.col / 8 * bits;
    fx_quad x;
    if (!JIT_WHOLE_QUADS || JIT_FORMAT == FX_float64) {
        FOR_QUAD(j) x[j] = load_element(JIT_FORMAT, data, fx_within(tile, i, j));
    } else if (JIT_FORMAT == FX_float8_e4m3fn && __CUDA_ARCH__ >= 890) {
        x = load_e4m3fn_quad(data + i);
    } else {
        const quad_of<vu32> codes = load_codes(data + i * bits / 8, bits);
        FOR_QUAD(j) x[j] = element_value(JIT_FORMAT, codes[j]);
    }
    return scaled_quad(tile, x, i);
}

#endif
