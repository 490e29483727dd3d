/* Lanes: the vocabulary in which formats and kernels are written, here with a single lane.
 *
 * A vf32, vi32 or vu32 holds FX_LANES numbers of 32 bits and takes C's arithmetic, bitwise and
 * shift operators. All else is one of the functions below. This file is their definition and the
 * scalar ISA; the headers in cpu/simd give the same functions 4, 8 or 16 lanes. So a format is
 * written once, and reads as its own specification.
 *
 * Addresses may have any alignment. */
#ifndef FLOATX_LANE_H
#define FLOATX_LANE_H

#include "../base.h"

#define FX_LANES 1

typedef float vf32;
typedef int32_t vi32;
typedef uint32_t vu32;
typedef bool vmask;

/* ---- Making and converting ---- */

FX_INLINE vf32 splat(float x) { return x; }
FX_INLINE vu32 splat_u32(uint32_t x) { return x; }
FX_INLINE vu32 lane_numbers(void) { return 0; }

FX_INLINE vf32 as_f32(vu32 bits) {
    vf32 x;
    memcpy(&x, &bits, 4);
    return x;
}
FX_INLINE vu32 as_u32(vf32 x) {
    vu32 bits;
    memcpy(&bits, &x, 4);
    return bits;
}
FX_INLINE vf32 to_f32(vi32 x) { return (float)x; }
/* To nearest, ties to even. The result must fit. */
FX_INLINE vi32 round_to_i32(vf32 x) { return (vi32)__builtin_rintf(x); }

/* The float16 in the low half of each lane. The high half must be zero. */
FX_INLINE vf32 from_f16(vu32 half) {
    const uint32_t sign = half >> 15 << 31, magnitude = half & 0x7FFF;
    if (magnitude < 0x400) return as_f32(sign | as_u32((float)magnitude * 0x1p-24f));
    if (magnitude > 0x7C00) return as_f32(sign | 0x7FC00000);
    return as_f32(sign | ((magnitude << 13) + ((magnitude == 0x7C00 ? 224u : 112u) << 23)));
}
FX_INLINE vu32 to_f16(vf32 x) {
    const uint32_t sign = as_u32(x) >> 31 << 15, magnitude = as_u32(x) & 0x7FFFFFFF;
    if (magnitude > 0x7F800000) return sign | 0x7E00;
    if (magnitude >= 0x47800000) return sign | 0x7C00;
    /* Floats near 0.5 are 2^-24 apart, as float16 subnormals are, so the addition rounds. */
    if (magnitude < 0x38800000) return sign | (as_u32(as_f32(magnitude) + 0.5f) - 0x3F000000);
    return sign | (magnitude - (112u << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
}

/* ---- Arithmetic ---- */

FX_INLINE vf32 fmadd(vf32 a, vf32 b, vf32 c) { return __builtin_fmaf(a, b, c); }
/* ISAs differ on NaN, and on which of two zeros comes back. */
FX_INLINE vf32 minimum(vf32 a, vf32 b) { return a < b ? a : b; }
FX_INLINE vf32 maximum(vf32 a, vf32 b) { return a > b ? a : b; }
FX_INLINE vi32 minimum_i32(vi32 a, vi32 b) { return a < b ? a : b; }
FX_INLINE vi32 maximum_i32(vi32 a, vi32 b) { return a > b ? a : b; }

/* ---- Across lanes. The order of the additions depends on the ISA. ---- */

FX_INLINE float sum_of_lanes(vf32 x) { return x; }
FX_INLINE float least_of_lanes(vf32 x) { return x; }
FX_INLINE float greatest_of_lanes(vf32 x) { return x; }
/* Lane l gets x[index[l]], where index[l] < FX_LANES. */
FX_INLINE vf32 permute(vf32 x, vu32 index) { return (void)index, x; }

/* ---- Masks ---- */

FX_INLINE vmask equal_u32(vu32 a, vu32 b) { return a == b; }
FX_INLINE vmask less_i32(vi32 a, vi32 b) { return a < b; }
FX_INLINE vmask less(vf32 a, vf32 b) { return a < b; }
FX_INLINE vmask is_nan(vf32 x) { return x != x; }
FX_INLINE vf32 choose(vmask mask, vf32 yes, vf32 no) { return mask ? yes : no; }
/* Bit l is set where lane l is. */
FX_INLINE unsigned mask_bits(vmask mask) { return mask; }

/* ---- Loads: FX_LANES consecutive items, one to a lane ---- */

FX_INLINE vu32 load_u8(const void *p) { return *(const uint8_t *)p; }
FX_INLINE vi32 load_i8(const void *p) { return *(const int8_t *)p; }
FX_INLINE vu32 load_u16(const void *p) {
    uint16_t x;
    memcpy(&x, p, 2);
    return x;
}
FX_INLINE vu32 load_u32(const void *p) {
    vu32 x;
    memcpy(&x, p, 4);
    return x;
}
FX_INLINE vf32 load_f16(const void *p) { return from_f16(load_u16(p)); }
FX_INLINE vf32 load_f64(const void *p) {
    double x;
    memcpy(&x, p, 8);
    return (float)x;
}
/* Nibbles from number i on, low one first, where i is a multiple of FX_LANES. The upper 28 bits
 * of each lane are left undefined, as table look-ups ignore them. */
FX_INLINE vu32 load_nibbles(const uint8_t *p, int i) { return p[i / 2] >> 4 * (i % 2); }

/* ---- Stores ---- */

FX_INLINE void store_u32(void *p, vu32 x) { memcpy(p, &x, 4); }
/* Lanes must lie in 0..255. */
FX_INLINE void store_u8(void *p, vu32 x) { *(uint8_t *)p = (uint8_t)x; }
FX_INLINE void store_f16(void *p, vf32 x) {
    const uint16_t half = (uint16_t)to_f16(x);
    memcpy(p, &half, 2);
}
/* Two vectors, rounded to nearest even, subnormals included. A NaN must be a quiet one. */
FX_INLINE void store_bf16_pair(void *p, vf32 a, vf32 b) {
    const vf32 pair[2] = {a, b};
    for (int i = 0; i < 2; i++) {
        const uint32_t bits = as_u32(pair[i]);
        const uint32_t carry = is_nan(pair[i]) ? 0 : 0x7FFF + (bits >> 16 & 1);
        const uint16_t half = (uint16_t)((bits + carry) >> 16);
        memcpy((uint8_t *)p + 2 * i, &half, 2);
    }
}
/* Copies 64 bytes to an aligned address, past the caches. stream_fence publishes them. */
FX_INLINE void stream_line(void *to, const void *from) { memcpy(to, from, 64); }
FX_INLINE void stream_fence(void) {}

/* ---- Look-ups ---- */

/* table[index % 16] */
FX_INLINE vf32 lookup_f32(const float table[16], vu32 index) { return table[index % 16]; }
FX_INLINE vu32 gather_u32(const uint32_t *table, vu32 index) { return table[index]; }
/* Word `half` of a table's entry of two. Lanes 2k and 2k + 1 take the two halves of one entry. */
FX_INLINE vu32 gather_pairs(const uint32_t *table, vu32 index, vu32 half) {
    return table[2 * index + half];
}

/* ---- Quads: a lane as four separate bytes ---- */

FX_INLINE vu32 add_bytes(vu32 a, vu32 b) {
    return ((a & 0x7F7F7F7F) + (b & 0x7F7F7F7F)) ^ ((a ^ b) & 0x80808080);
}
/* Each byte must be below 16. */
FX_INLINE vu32 lookup_bytes(const int8_t table[16], vu32 quad) {
    vu32 result = 0;
    for (int s = 0; s < 32; s += 8) result |= (vu32)(uint8_t)table[quad >> s & 15] << s;
    return result;
}
/* Its bytes are the sums of the bytes of a, b, c and d. Each sum must be below 256. */
FX_INLINE vu32 sums_of_bytes(vu32 a, vu32 b, vu32 c, vu32 d) {
    const vu32 n = 0x01010101;
    return a * n >> 24 | b * n >> 24 << 8 | c * n >> 24 << 16 | d * n >> 24 << 24;
}
/* Byte j comes from `yes` if it has the bit that byte j of `bits` has, which is a single one. */
FX_INLINE vu32 choose_bytes(vu32 quad, vu32 bits, vu32 yes, vu32 no) {
    const vu32 hit = quad & bits;
    const vu32 mask = (((hit | ((hit & 0x7F7F7F7F) + 0x7F7F7F7F)) & 0x80808080) >> 7) * 255;
    return (yes & mask) | (no & ~mask);
}
/* The low byte, four times. */
FX_INLINE vu32 repeat_byte(vu32 x) { return (x & 255) * 0x01010101; }
FX_INLINE vu32 negate_bytes(vu32 quad) { return add_bytes(~quad, 0x01010101); }

#include "common.h"

#endif
