/* Building 16-bit numbers from bytes, 4 * FX_LANES at a time. A window is 16 bytes, as in simd.h.
 *
 *     minimum_bytes                  unsigned
 *     add_saturating                 of unsigned halves
 *     spread_nibbles(p)              the nibbles at p, low one first, one to a byte
 *     gather_windows(p, offset)      window w from p[w] + offset
 *     join_bytes(low, high)          the halves low + 256 * high, in the ISA's own order
 *     in_order(halves)               the same, in the order of the bytes that they came from
 *     before_joining(bytes)          moved among windows, so that their halves need no in_order
 */
#ifndef FLOATX_SIMD_HALVES_H
#define FLOATX_SIMD_HALVES_H

#include "simd.h"

typedef int8_t vi8 __attribute__((vector_size(4 * FX_LANES)));
typedef uint16_t vu16 __attribute__((vector_size(4 * FX_LANES)));

/* Until put in order: from the first eight bytes of each window, and from the last eight. */
typedef struct {
    vu16 front, back;
} fx_halves;

#if FX_LANES == 16

FX_INLINE vu32 minimum_bytes(vu32 a, vu32 b) { return (vu32)_mm512_min_epu8(raw(a), raw(b)); }
FX_INLINE vu16 add_saturating(vu16 a, vu16 b) {
    return (vu16)_mm512_adds_epu16((__m512i)a, (__m512i)b);
}
FX_INLINE vu32 before_joining(vu32 x) {
    return (vu32)_mm512_permutexvar_epi64((__m512i){0, 4, 1, 5, 2, 6, 3, 7}, raw(x));
}
FX_INLINE vu16 widen_bytes(const void *p) {
    return (vu16)_mm512_cvtepu8_epi16(_mm256_loadu_si256(p));
}
FX_INLINE vu32 gather_windows(const uint8_t *const p[4], int offset) {
    __m512i x = raw(load_window(p[0] + offset));
    x = _mm512_inserti32x4(x, _mm_loadu_si128((const void *)(p[1] + offset)), 1);
    x = _mm512_inserti32x4(x, _mm_loadu_si128((const void *)(p[2] + offset)), 2);
    return (vu32)_mm512_inserti32x4(x, _mm_loadu_si128((const void *)(p[3] + offset)), 3);
}
FX_INLINE fx_halves join_bytes(vu32 low, vu32 high) {
    return (fx_halves){(vu16)_mm512_unpacklo_epi8(raw(low), raw(high)),
                       (vu16)_mm512_unpackhi_epi8(raw(low), raw(high))};
}
FX_INLINE fx_halves in_order(fx_halves x) {
    const __m512i front = (__m512i)x.front, back = (__m512i)x.back,
                  order = {0, 1, 8, 9, 2, 3, 10, 11};
    return (fx_halves){(vu16)_mm512_permutex2var_epi64(front, order, back),
                       (vu16)_mm512_permutex2var_epi64(front, order + 4, back)};
}

#elif FX_LANES == 8

FX_INLINE vu32 minimum_bytes(vu32 a, vu32 b) { return (vu32)_mm256_min_epu8(raw(a), raw(b)); }
FX_INLINE vu16 add_saturating(vu16 a, vu16 b) {
    return (vu16)_mm256_adds_epu16((__m256i)a, (__m256i)b);
}
FX_INLINE vu32 before_joining(vu32 x) { return (vu32)_mm256_permute4x64_epi64(raw(x), 0xD8); }
FX_INLINE vu16 widen_bytes(const void *p) { return (vu16)_mm256_cvtepu8_epi16(_mm_loadu_si128(p)); }
FX_INLINE vu32 gather_windows(const uint8_t *const p[2], int offset) {
    return (vu32)_mm256_loadu2_m128i((const void *)(p[1] + offset), (const void *)(p[0] + offset));
}
FX_INLINE fx_halves join_bytes(vu32 low, vu32 high) {
    return (fx_halves){(vu16)_mm256_unpacklo_epi8(raw(low), raw(high)),
                       (vu16)_mm256_unpackhi_epi8(raw(low), raw(high))};
}
FX_INLINE fx_halves in_order(fx_halves x) {
    const __m256i front = (__m256i)x.front, back = (__m256i)x.back;
    return (fx_halves){(vu16)_mm256_permute2x128_si256(front, back, 0x20),
                       (vu16)_mm256_permute2x128_si256(front, back, 0x31)};
}

#elif FX_LANES == 4

FX_INLINE vu32 minimum_bytes(vu32 a, vu32 b) { return (vu32)vminq_u8(raw(a), raw(b)); }
FX_INLINE vu16 add_saturating(vu16 a, vu16 b) { return vqaddq_u16(a, b); }
FX_INLINE vu32 before_joining(vu32 x) { return x; }
FX_INLINE vu16 widen_bytes(const void *p) { return (vu16)vmovl_u8(vld1_u8(p)); }
FX_INLINE vu32 gather_windows(const uint8_t *const p[1], int offset) {
    return load_window(p[0] + offset);
}
FX_INLINE fx_halves join_bytes(vu32 low, vu32 high) {
    return (fx_halves){(vu16)vzip1q_u8(raw(low), raw(high)), (vu16)vzip2q_u8(raw(low), raw(high))};
}
FX_INLINE fx_halves in_order(fx_halves x) { return x; }

#endif

#if FX_LANES > 1
FX_INLINE vu32 spread_nibbles(const uint8_t *p) {
    const vu16 x = widen_bytes(p);
    return (vu32)(x | x << 4) & 0x0F0F0F0F;
}
#endif

#endif
