/* The lane vocabulary (lanes/scalar.h) for one CUDA thread, so that the formats' definitions serve
 * as they stand.
 *
 * Names that begin with JIT_ are constants that the launching code defines for each compilation.
 *
 *     JIT_ALIGNMENT   a load of this many bytes or fewer, from the tensor being read, is aligned */
#ifndef FLOATX_CUDA_LANE_CUH
#define FLOATX_CUDA_LANE_CUH

#include "lanes/ptx.cuh"

#define FX_LANES 1

#ifndef JIT_ALIGNMENT
#define JIT_ALIGNMENT 1
#endif

/* Not a float, so that no operator can reach the compiler's flushing arithmetic. */
struct vf32 {
    float raw;
    vf32() = default;
    __device__ vf32(float x) : raw(x) {}
};
typedef vf32 fx_float;
typedef int32_t vi32;
typedef uint32_t vu32;
typedef bool vmask;

/* ---- Making and converting ---- */

FX_INLINE vf32 splat(vf32 x) { return x; }
FX_INLINE vu32 splat_u32(uint32_t x) { return x; }
FX_INLINE vu32 lane_numbers() { return 0; }
FX_INLINE vf32 infinity() { return __uint_as_float(0x7F800000); }

FX_INLINE vf32 as_f32(vu32 bits) { return __uint_as_float(bits); }
FX_INLINE vu32 as_u32(vf32 x) { return ptx::to_bits(x.raw); }
FX_INLINE vf32 to_f32(vi32 x) { return (float)x; }
FX_INLINE vi32 round_to_i32(vf32 x) { return ptx::to_i32(x.raw); }
FX_INLINE vf32 from_f16(vu32 half) { return ptx::from_f16((uint16_t)half); }
FX_INLINE vu32 to_f16(vf32 x) { return ptx::to_f16(x.raw); }

/* ---- Masks ---- */

FX_INLINE vmask equal_u32(vu32 a, vu32 b) { return a == b; }
FX_INLINE vmask less_i32(vi32 a, vi32 b) { return a < b; }
FX_INLINE vmask less(vf32 a, vf32 b) { return ptx::less(a.raw, b.raw); }
FX_INLINE vmask is_nan(vf32 x) { return (as_u32(x) & 0x7FFFFFFF) > 0x7F800000; }
FX_INLINE vmask is_finite(vf32 x) { return (as_u32(x) & 0x7FFFFFFF) < 0x7F800000; }
FX_INLINE vf32 choose(vmask mask, vf32 yes, vf32 no) { return mask ? yes.raw : no.raw; }

/* ---- Arithmetic ---- */

FX_INLINE vf32 operator+(vf32 a, vf32 b) { return ptx::add(a.raw, b.raw); }
FX_INLINE vf32 operator-(vf32 a, vf32 b) { return ptx::subtract(a.raw, b.raw); }
FX_INLINE vf32 operator*(vf32 a, vf32 b) { return ptx::multiply(a.raw, b.raw); }
FX_INLINE vf32 operator/(vf32 a, vf32 b) { return ptx::divide(a.raw, b.raw); }
/* Not by flipping the sign bit, which the compiler turns into a negation that flushes. */
FX_INLINE vf32 operator-(vf32 x) { return ptx::subtract(-0.0f, x.raw); }
FX_INLINE vf32 fmadd(vf32 a, vf32 b, vf32 c) { return ptx::fmadd(a.raw, b.raw, c.raw); }
FX_INLINE vf32 multiply_add(vf32 a, vf32 b, vf32 c) { return fmadd(a, b, c); }
FX_INLINE vf32 square_root(vf32 x) { return ptx::square_root(x.raw); }
FX_INLINE vf32 minimum(vf32 a, vf32 b) { return choose(less(a, b), a, b); }
FX_INLINE vf32 maximum(vf32 a, vf32 b) { return choose(less(b, a), a, b); }
FX_INLINE vi32 minimum_i32(vi32 a, vi32 b) { return a < b ? a : b; }
FX_INLINE vi32 maximum_i32(vi32 a, vi32 b) { return a > b ? a : b; }

/* ---- Loads, from global memory that the kernel does not write ---- */

template <typename T> FX_INLINE T load_aligned(const void *p) { return __ldg((const T *)p); }

FX_INLINE vu32 load_u8(const void *p) { return load_aligned<uint8_t>(p); }
FX_INLINE vu32 load_u16(const void *p) {
    if (JIT_ALIGNMENT >= 2) return load_aligned<uint16_t>(p);
    return load_u8(p) | load_u8((const uint8_t *)p + 1) << 8;
}
FX_INLINE vu32 load_u32(const void *p) {
    if (JIT_ALIGNMENT >= 4) return load_aligned<uint32_t>(p);
    return load_u16(p) | load_u16((const uint8_t *)p + 2) << 16;
}
FX_INLINE vf32 load_f16(const void *p) { return from_f16(load_u16(p)); }
FX_INLINE double load_double(const void *p) {
    return __hiloint2double(load_u32((const uint8_t *)p + 4), load_u32(p));
}
FX_INLINE vf32 load_f64(const void *p) { return ptx::from_f64(load_double(p)); }
FX_INLINE int64_t load_integer(const void *integers, int64_t i, uint64_t n_bytes) {
    return n_bytes == 4 ? load_aligned<int32_t>((const int32_t *)integers + i)
                        : load_aligned<int64_t>((const int64_t *)integers + i);
}
FX_INLINE vu32 load_nibbles(const uint8_t *p, int i) { return load_u8(p + i / 2) >> 4 * (i % 2); }

/* ---- Stores ---- */

FX_INLINE void store_u32(void *p, vu32 x) {
    for (int i = 0; i < 4; i++) ((uint8_t *)p)[i] = (uint8_t)(x >> 8 * i);
}

/* ---- Look-ups ---- */

FX_INLINE vf32 lookup_f32(const float table[16], vu32 index) { return table[index % 16]; }
FX_INLINE vu32 gather_u32(const uint32_t *table, vu32 index) { return table[index]; }
FX_INLINE vu32 gather_pairs(const uint32_t *table, vu32 index, vu32 half) {
    return table[2 * index + half];
}

/* ---- Quads: a lane as four separate bytes ---- */

FX_INLINE vu32 add_bytes(vu32 a, vu32 b) { return __vadd4(a, b); }
FX_INLINE vu32 negate_bytes(vu32 quad) { return __vneg4(quad); }
FX_INLINE vu32 sums_of_bytes(vu32 a, vu32 b, vu32 c, vu32 d) {
    const auto sum = [](vu32 x, vu32 later) {
        return ptx::dot_of_bytes(x, 0x01010101, later << 8);
    };
    return sum(a, sum(b, sum(c, sum(d, 0))));
}
FX_INLINE vf32 byte_value(vu32 quad, int j) { return to_f32((vi32)(quad >> 8 * j & 255)); }
FX_INLINE vu32 repeat_byte(vu32 x) { return __byte_perm(x, 0, 0); }

/* A byte that is 0 or a single bit reaches 128, and never 256, when 127 is added. */
FX_INLINE vu32 choose_bytes(vu32 quad, vu32 bits, vu32 yes, vu32 no) {
    const vu32 mask = (((quad & bits) + 0x7F7F7F7F) >> 7 & 0x01010101) * 255;
    return (yes & mask) | (no & ~mask);
}

/* Four levels of a table in one word. The compiler works this out, so the table is never loaded. */
FX_INLINE vu32 packed_levels(const int8_t *levels) {
    vu32 word = 0;
    FX_UNROLL
    for (int j = 0; j < 4; j++) word |= (vu32)(uint8_t)levels[j] << 8 * j;
    return word;
}

/* Of four codes in 16 bits. One byte permutation looks them up among eight packed levels, so the
 * table stays in registers. A short table is padded with zeros, and no code names those. */
FX_INLINE vu32 lookup_nibbles(const int8_t table[16], vu32 nibbles) {
    const vu32 low = __byte_perm(packed_levels(table), packed_levels(table + 4), nibbles);
    if (!packed_levels(table + 8) && !packed_levels(table + 12)) return low;
    const vu32 high = __byte_perm(packed_levels(table + 8), packed_levels(table + 12), nibbles);
    return __byte_perm(low, high, (nibbles >> 1 & 0x4444) | 0x3210);
}

FX_INLINE vu32 lookup_bytes(const int8_t table[16], vu32 quad) {
    return lookup_nibbles(table, __byte_perm(quad + (quad >> 4), 0, 0x20));
}

#include "floatx/lanes/common.h"

#endif
