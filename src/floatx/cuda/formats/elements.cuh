/* Reads the dense and element formats. */
#ifndef FLOATX_CUDA_READ_ELEMENTS_CUH
#define FLOATX_CUDA_READ_ELEMENTS_CUH

#include "tiles/tile.cuh"

#include "floatx/formats/elements.h"

/* How each format's code becomes its value. float64 is too wide for a code. */
#define VALUE_float32 as_f32(code)
#define VALUE_float16 from_f16(code)
#define VALUE_bfloat16 as_f32(code << 16)
#define VALUE_float64 as_f32(FX_QUIET_NAN)
#define VALUE_float8_e4m3fn e4m3fn_value(code)
#define VALUE_float8_e5m2 e5m2_value(code)
#define VALUE_float8_e4m3fnuz e4m3fnuz_value(code)
#define VALUE_float8_e5m2fnuz e5m2fnuz_value(code)
#define VALUE_float8_e8m0fnu e8m0fnu_value(code)
#define VALUE_int8 to_f32((int8_t)code)
#define VALUE_uint8 to_f32((vi32)code)
#define VALUE_float4_e2m1fn_x2 e2m1_value(code)
#define VALUE_uint4_x2 to_f32((vi32)code)

FX_INLINE vf32 element_value(int format, vu32 code) {
#define VALUE(name, ...) \
    if (format == FX_##name) return VALUE_##name;
    FX_DENSE_FORMATS(VALUE)
    FX_ELEMENT_FORMATS(VALUE)
#undef VALUE
    __builtin_unreachable();
}

FX_INLINE vu32 load_code(int bits, const uint8_t *p, uint64_t i) {
    if (bits < 8) return load_u8(p + i * bits / 8) >> i * bits % 8 & ((1u << bits) - 1);
    return bits == 8 ? load_u8(p + i) : bits == 16 ? load_u16(p + 2 * i) : load_u32(p + 4 * i);
}

FX_INLINE vf32 load_element(int format, const uint8_t *p, uint64_t i) {
    if (format == FX_float64) return load_f64(p + 8 * i);
    return element_value(format, load_code(fx_value_bits(format), p, i));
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

/* The codes of a quad of the tile, which are of up to 32 bits and lie from `codes` on. */
FX_INLINE quad_of<vu32> read_codes(const fx_tile &tile, const uint8_t *codes, uint32_t i,
                                   int bits) {
    quad_of<vu32> code;
    if (JIT_WHOLE_QUADS)
        code = load_codes(codes + i * bits / 8, bits);
    else
        FOR_QUAD(j) code[j] = load_code(bits, codes, fx_within(tile, i, j));
    return code;
}

FX_INLINE vu32 in_bytes(quad_of<vu32> codes) {
    return codes[0] | codes[1] << 8 | codes[2] << 16 | codes[3] << 24;
}

FX_INLINE vf32 load_operand(int format, const fx_operand &operand, int64_t index) {
    return load_element(format, operand.data, operand.single ? 0 : index);
}

/* With the global scale applied. */
FX_INLINE vf32 load_scale(const fx_tile &tile, int64_t index) {
    const fx_scaling &how = tile.scaling;
    const vf32 scale = load_element(how.scale, tile.tensor->scale.data, index);
    if (how.global_scale == FX_ABSENT) return scale;
    const vf32 global = load_element(how.global_scale, tile.tensor->global_scale.data, 0);
    return how.global_divide ? scale / global : scale * global;
}

/* What the tile's scales make of x at position i. */
FX_INLINE vf32 scaled(const fx_tile &tile, vf32 x, uint32_t i) {
    const fx_tensor &tensor = *tile.tensor;
    const fx_scaling &how = tile.scaling;
    const int64_t index = fx_scale_index(tile, i);
    vf32 scale = load_scale(tile, index);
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

/* The upper byte of each FP4 value as a float16. */
FX_TABLE int8_t fx_e2m1_upper_bytes[16] = {0x00,  0x38,  0x3C,  0x3E,  0x40,  0x42,  0x44,  0x46,
                                           -0x80, -0x48, -0x44, -0x42, -0x40, -0x3E, -0x3C, -0x3A};

FX_INLINE fx_quad load_e2m1_quad(const uint8_t *p) {
    const vu32 bytes = lookup_nibbles(fx_e2m1_upper_bytes, load_u16(p));
    const vu32 low = __byte_perm(bytes, 0, 0x1404), high = __byte_perm(bytes, 0, 0x3424);
    return {{from_f16(low), from_f16(low >> 16), from_f16(high), from_f16(high >> 16)}};
}

FX_INLINE fx_quad read_elements(const fx_tile &tile, uint32_t i) {
    const int bits = fx_value_bits(JIT_FORMAT);
    const uint8_t *data = tile.row + tile.col / 8 * bits;
    fx_quad x;
    if (!JIT_WHOLE_QUADS || JIT_FORMAT == FX_float64) {
        FOR_QUAD(j) x[j] = load_element(JIT_FORMAT, data, fx_within(tile, i, j));
    } else if (JIT_FORMAT == FX_float8_e4m3fn && __CUDA_ARCH__ >= 890) {
        x = load_e4m3fn_quad(data + i);
    } else if (JIT_FORMAT == FX_float4_e2m1fn_x2) {
        x = load_e2m1_quad(data + i / 2);
    } else {
        const quad_of<vu32> codes = load_codes(data + i * bits / 8, bits);
        FOR_QUAD(j) x[j] = element_value(JIT_FORMAT, codes[j]);
    }
    return scaled_quad(tile, x, i);
}

FX_INLINE fx_unpacked unpack_elements(const fx_tile &tile, uint32_t i) {
    const int bits = fx_value_bits(JIT_FORMAT);
    const fx_scaling &how = tile.scaling;
    const vu32 quad = in_bytes(read_codes(tile, tile.row + tile.col / 8 * bits, i, bits));
    const fx_unpacked u = element_levels(JIT_FORMAT, quad);
    if (how.scale == FX_ABSENT) return u;
    const int64_t index = fx_scale_index(tile, i);
    const auto operand = [=](int format, const fx_operand &numbers) {
        return format == FX_ABSENT ? splat(0.0f) : load_operand(format, numbers, index);
    };
    const vf32 scale = load_scale(tile, index);
    return rescaled(u, how.divide ? 1.0f / scale : scale,
                    operand(how.zero_point, tile.tensor->zero_point),
                    operand(how.bias, tile.tensor->bias));
}

#endif
