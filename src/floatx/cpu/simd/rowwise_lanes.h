/* What fused rows need beyond the lane vocabulary. `bits` is 8, 4 or 2, and a constant.
 *
 * load_codes gives FX_LANES codes from number i on, in whichever order of lanes is cheapest, which
 * in_column_order undoes. Below 8 bits, each lane's upper bits are undefined. store_codes packs
 * codes that are in column order.
 *
 * In the vector ISAs, code i must be the first of its byte. */
#ifndef FLOATX_ROWWISE_LANES_H
#define FLOATX_ROWWISE_LANES_H

#include "simd.h"

#include "floatx/formats/rowwise.h"

FX_INLINE vu32 load_codes(const uint8_t *p, uint64_t i, int bits) {
#if FX_LANES == 1
    return rowwise_code_at(p, i, bits);
#else
    p += rowwise_offset(i, bits);
    if (bits == 8) return load_u8(p);
#if FX_LANES == 16
    if (bits == 4) { /* even lanes take the first eight codes, and odd lanes the rest */
        int64_t words;
        memcpy(&words, p, 8);
        return (vu32)_mm512_set1_epi64(words) >> lane_numbers() / 2 * 4;
    }
#endif
    uint32_t word = 0;
    memcpy(&word, p, FX_LANES * bits / 8);
    return splat_u32(word) >> lane_numbers() * (uint32_t)bits;
#endif
}

FX_INLINE vf32 in_column_order(vf32 x, int bits) {
    const vu32 lane = lane_numbers();
    return FX_LANES == 16 && bits == 4 ? permute(x, lane % 8 * 2 + lane / 8) : x;
}

/* The inverse of in_column_order. */
FX_INLINE vf32 in_load_order(vf32 x, int bits) {
    const vu32 lane = lane_numbers();
    return FX_LANES == 16 && bits == 4 ? permute(x, lane % 2 * 8 + lane / 2) : x;
}

FX_INLINE void store_codes(uint8_t *p, uint64_t i, vu32 codes, int bits) {
    p += rowwise_offset(i, bits);
    if (bits == 8) {
        store_u8(p, codes);
        return;
    }
#if FX_LANES == 1
    const unsigned shift = i % (8 / bits) * bits;
    *p = (uint8_t)(shift ? *p | codes << shift : codes);
#elif FX_LANES == 4
    const uint32_t word = vaddvq_u32(codes << lane_numbers() * (uint32_t)bits);
    memcpy(p, &word, bits / 2);
#else
#if FX_LANES == 8
    __m128i x = _mm_packus_epi16(pack_to_u16(codes), _mm_setzero_si128());
#else
    __m128i x = _mm512_cvtepi32_epi8(raw(codes));
#endif
    for (int width = bits; width < 8; width *= 2) { /* joins neighbouring bytes */
        x = _mm_maddubs_epi16(x, _mm_set1_epi16((int16_t)(1 | 256 << width)));
        x = _mm_packus_epi16(x, x);
    }
    memcpy(p, &x, FX_LANES * bits / 8);
#endif
}

/* Two consecutive float16 numbers. */
FX_INLINE void splat_f16_pair(const uint8_t *p, vf32 *a, vf32 *b) {
#if FX_LANES == 1
    *a = load_f16(p), *b = load_f16(p + 2);
#else
    int32_t word;
    memcpy(&word, p, 4);
#if FX_LANES == 4
    const float32x4_t both = vcvt_f32_f16((float16x4_t)vdup_n_s32(word));
    *a = vdupq_laneq_f32(both, 0), *b = vdupq_laneq_f32(both, 1);
#elif FX_LANES == 8
    const vf32 both = _mm256_cvtph_ps(_mm_set1_epi32(word));
    *a = _mm256_moveldup_ps(both), *b = _mm256_movehdup_ps(both);
#else
    const vf32 both = _mm512_cvtph_ps(_mm256_set1_epi32(word));
    *a = _mm512_moveldup_ps(both), *b = _mm512_movehdup_ps(both);
#endif
#endif
}

#endif
