/* Four lanes of AArch64 NEON. lanes/scalar.h says what each function means. */
#include <arm_neon.h>

#define FX_LANES 4

typedef float vf32 __attribute__((vector_size(16)));
typedef int32_t vi32 __attribute__((vector_size(16)));
typedef uint32_t vu32 __attribute__((vector_size(16)));
typedef vi32 vmask;

FX_INLINE uint8x16_t raw(vu32 x) { return (uint8x16_t)x; }
FX_INLINE uint8x8_t load_four_bytes(const void *p) {
    uint32_t word;
    memcpy(&word, p, 4);
    return vreinterpret_u8_u32(vdup_n_u32(word));
}

FX_INLINE vf32 splat(float x) { return vdupq_n_f32(x); }
FX_INLINE vu32 splat_u32(uint32_t x) { return (vu32){0} + x; }
FX_INLINE vu32 lane_numbers(void) { return (vu32){0, 1, 2, 3}; }
FX_INLINE vf32 as_f32(vu32 bits) { return (vf32)bits; }
FX_INLINE vu32 as_u32(vf32 x) { return (vu32)x; }
FX_INLINE vf32 to_f32(vi32 x) { return __builtin_convertvector(x, vf32); }
FX_INLINE vi32 round_to_i32(vf32 x) { return vcvtnq_s32_f32(x); }
FX_INLINE vf32 from_f16(vu32 half) { return vcvt_f32_f16((float16x4_t)vmovn_u32(half)); }
FX_INLINE vu32 to_f16(vf32 x) { return vmovl_u16((uint16x4_t)vcvt_f16_f32(x)); }

FX_INLINE vf32 fmadd(vf32 a, vf32 b, vf32 c) { return vfmaq_f32(c, a, b); }
FX_INLINE vf32 minimum(vf32 a, vf32 b) { return vminq_f32(a, b); }
FX_INLINE vf32 maximum(vf32 a, vf32 b) { return vmaxq_f32(a, b); }
FX_INLINE vi32 minimum_i32(vi32 a, vi32 b) { return vminq_s32(a, b); }
FX_INLINE vi32 maximum_i32(vi32 a, vi32 b) { return vmaxq_s32(a, b); }

FX_INLINE float sum_of_lanes(vf32 x) { return vaddvq_f32(x); }
FX_INLINE float least_of_lanes(vf32 x) { return vminvq_f32(x); }
FX_INLINE float greatest_of_lanes(vf32 x) { return vmaxvq_f32(x); }
FX_INLINE uint8x16_t bytes_of_lanes(vu32 index) { return raw(index * 0x04040404 + 0x03020100); }
FX_INLINE vf32 permute(vf32 x, vu32 index) {
    return (vf32)vqtbl1q_u8((uint8x16_t)x, bytes_of_lanes(index));
}

FX_INLINE vmask equal_u32(vu32 a, vu32 b) { return a == b; }
FX_INLINE vmask less_i32(vi32 a, vi32 b) { return a < b; }
FX_INLINE vmask less(vf32 a, vf32 b) { return a < b; }
FX_INLINE vmask is_nan(vf32 x) { return (vmask)vmvnq_u32(vceqq_f32(x, x)); }
FX_INLINE vf32 choose(vmask mask, vf32 yes, vf32 no) { return vbslq_f32((vu32)mask, yes, no); }
FX_INLINE unsigned mask_bits(vmask mask) { return vaddvq_u32((vu32)mask & (vu32){1, 2, 4, 8}); }

FX_INLINE vu32 load_u8(const void *p) {
    return vmovl_u16(vget_low_u16(vmovl_u8(load_four_bytes(p))));
}
FX_INLINE vi32 load_i8(const void *p) {
    return vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)load_four_bytes(p))));
}
FX_INLINE vu32 load_u16(const void *p) { return vmovl_u16((uint16x4_t)vld1_u8(p)); }
FX_INLINE vu32 load_u32(const void *p) { return (vu32)vld1q_u8(p); }
FX_INLINE vf32 load_f16(const void *p) { return vcvt_f32_f16((float16x4_t)vld1_u8(p)); }
FX_INLINE vf32 splat_f16(const uint8_t *p) {
    int16_t half;
    memcpy(&half, p, 2);
    return vcvt_f32_f16((float16x4_t)vdup_n_s16(half));
}
FX_INLINE vf32 load_f64(const void *p) {
    const float32x2_t low = vcvt_f32_f64((float64x2_t)load_u32(p));
    return vcvt_high_f32_f64(low, (float64x2_t)load_u32((const uint8_t *)p + 16));
}
FX_INLINE vu32 load_nibbles(const uint8_t *p, int i) {
    uint16_t word;
    memcpy(&word, p + (unsigned)i / 2, 2);
    return (vu32)vdupq_n_u16(word) >> lane_numbers() * 4;
}
/* Derived in avx512.h. */
FX_INLINE vf32 load_e4m3fn_over_256(const void *p) {
    const int16x4_t x = vget_low_s16(vshll_n_s8((int8x8_t)load_four_bytes(p), 7));
    return vcvt_f32_f16((float16x4_t)(x ^ (vadd_s16(x, vdup_n_s16(0x80)) & 0x4000)));
}
FX_INLINE vf32 load_e5m2(const void *p) {
    return vcvt_f32_f16((float16x4_t)vget_low_u16(vshll_n_u8(load_four_bytes(p), 8)));
}

FX_INLINE void store_u32(void *p, vu32 x) { vst1q_u8(p, raw(x)); }
FX_INLINE void store_u8(void *p, vu32 x) {
    const uint8x8_t bytes = vmovn_u16(vcombine_u16(vmovn_u32(x), vmovn_u32(x)));
    memcpy(p, &bytes, 4);
}
FX_INLINE void store_f16(void *p, vf32 x) { vst1_u8(p, (uint8x8_t)vcvt_f16_f32(x)); }
/* Derived in avx512.h. */
FX_INLINE void store_bf16_pair(void *p, vf32 a, vf32 b) {
    const uint16x8_t low = vuzp1q_u16((uint16x8_t)a, (uint16x8_t)b);
    const uint16x8_t high = vuzp2q_u16((uint16x8_t)a, (uint16x8_t)b);
    const int16x8_t up = (int16x8_t)vcgtq_u16(low | (high & 1), vdupq_n_u16(0x8000));
    vst1q_u8(p, (uint8x16_t)vmaxq_u16(high, (uint16x8_t)vqsubq_s16((int16x8_t)high, up)));
}
/* Arm cores notice runs of whole lines and stream them unasked. */
FX_INLINE void stream_line(void *to, const void *from) { memcpy(to, from, 64); }
FX_INLINE void stream_fence(void) {}

FX_INLINE vf32 lookup_f32(const float table[16], vu32 index) {
    const uint8_t *p = (const uint8_t *)table;
    const uint8x16x4_t bytes = {
        {vld1q_u8(p), vld1q_u8(p + 16), vld1q_u8(p + 32), vld1q_u8(p + 48)}};
    return (vf32)vqtbl4q_u8(bytes, bytes_of_lanes(index & 15));
}
FX_INLINE vf32 lookup_sign_magnitude(const float table[16], vu32 index) {
    return lookup_f32(table, index);
}
FX_INLINE vu32 load_words(const uint32_t *const p[4]) { return (vu32){*p[0], *p[1], *p[2], *p[3]}; }
FX_INLINE vu32 load_word_pairs(const uint32_t *const p[2]) {
    return vcombine_u32(vld1_u32(p[0]), vld1_u32(p[1]));
}

FX_INLINE vu32 add_bytes(vu32 a, vu32 b) { return (vu32)vaddq_u8(raw(a), raw(b)); }
FX_INLINE vu32 negate_bytes(vu32 quad) { return (vu32)vnegq_s8((int8x16_t)quad); }
FX_INLINE vu32 sums_of_bytes(vu32 a, vu32 b, vu32 c, vu32 d) {
    const uint8x16_t sums = vpaddq_u8(vpaddq_u8(raw(a), raw(b)), vpaddq_u8(raw(c), raw(d)));
    return (vu32)vqtbl1q_u8(sums, raw(lane_numbers() * 0x01010101 + 0x0C080400));
}
FX_INLINE vu32 choose_bytes(vu32 quad, vu32 bits, vu32 yes, vu32 no) {
    return (vu32)vbslq_u8(vtstq_u8(raw(quad), raw(bits)), raw(yes), raw(no));
}

FX_INLINE vu32 load_window(const void *p) { return load_u32(p); }
FX_INLINE vu32 load_windows(const uint8_t *p, vu32 start) { return load_u32(p + start[0]); }
FX_INLINE vu32 shuffle_windows(vu32 windows, vu32 control) {
    return (vu32)vqtbl1q_u8(raw(windows), raw(control));
}
