/* Sixteen lanes of AVX-512 F, BW, DQ and VL. lanes/scalar.h says what each function means. */
#include <immintrin.h>

#define FX_LANES 16

typedef float vf32 __attribute__((vector_size(64)));
typedef int32_t vi32 __attribute__((vector_size(64)));
typedef uint32_t vu32 __attribute__((vector_size(64)));
typedef __mmask16 vmask;

FX_INLINE __m512i raw(vu32 x) { return (__m512i)x; }

FX_INLINE vf32 splat(float x) { return _mm512_set1_ps(x); }
FX_INLINE vu32 splat_u32(uint32_t x) { return (vu32){0} + x; }
FX_INLINE vu32 lane_numbers(void) {
    return (vu32){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
}
FX_INLINE vf32 as_f32(vu32 bits) { return (vf32)bits; }
FX_INLINE vu32 as_u32(vf32 x) { return (vu32)x; }
FX_INLINE vf32 to_f32(vi32 x) { return __builtin_convertvector(x, vf32); }
FX_INLINE vi32 round_to_i32(vf32 x) { return (vi32)_mm512_cvtps_epi32(x); }
FX_INLINE vf32 from_f16(vu32 half) { return _mm512_cvtph_ps(_mm512_cvtepi32_epi16(raw(half))); }
FX_INLINE vu32 to_f16(vf32 x) { return (vu32)_mm512_cvtepu16_epi32(_mm512_cvtps_ph(x, 0)); }

FX_INLINE vf32 fmadd(vf32 a, vf32 b, vf32 c) { return _mm512_fmadd_ps(a, b, c); }
FX_INLINE vf32 minimum(vf32 a, vf32 b) { return _mm512_min_ps(a, b); }
FX_INLINE vf32 maximum(vf32 a, vf32 b) { return _mm512_max_ps(a, b); }
FX_INLINE vi32 minimum_i32(vi32 a, vi32 b) {
    return (vi32)_mm512_min_epi32((__m512i)a, (__m512i)b);
}
FX_INLINE vi32 maximum_i32(vi32 a, vi32 b) {
    return (vi32)_mm512_max_epi32((__m512i)a, (__m512i)b);
}

FX_INLINE float sum_of_lanes(vf32 x) { return _mm512_reduce_add_ps(x); }
FX_INLINE float least_of_lanes(vf32 x) { return _mm512_reduce_min_ps(x); }
FX_INLINE float greatest_of_lanes(vf32 x) { return _mm512_reduce_max_ps(x); }
FX_INLINE vf32 permute(vf32 x, vu32 index) { return _mm512_permutexvar_ps(raw(index), x); }

FX_INLINE vmask equal_u32(vu32 a, vu32 b) { return _mm512_cmpeq_epi32_mask(raw(a), raw(b)); }
FX_INLINE vmask less_i32(vi32 a, vi32 b) { return _mm512_cmplt_epi32_mask((__m512i)a, (__m512i)b); }
FX_INLINE vmask less(vf32 a, vf32 b) { return _mm512_cmp_ps_mask(a, b, _CMP_LT_OQ); }
FX_INLINE vmask is_nan(vf32 x) { return _mm512_cmp_ps_mask(x, x, _CMP_UNORD_Q); }
FX_INLINE vf32 choose(vmask mask, vf32 yes, vf32 no) { return _mm512_mask_blend_ps(mask, no, yes); }
FX_INLINE unsigned mask_bits(vmask mask) { return mask; }

FX_INLINE vu32 load_u8(const void *p) { return (vu32)_mm512_cvtepu8_epi32(_mm_loadu_si128(p)); }
FX_INLINE vi32 load_i8(const void *p) { return (vi32)_mm512_cvtepi8_epi32(_mm_loadu_si128(p)); }
FX_INLINE vu32 load_u16(const void *p) {
    return (vu32)_mm512_cvtepu16_epi32(_mm256_loadu_si256(p));
}
FX_INLINE vu32 load_u32(const void *p) { return (vu32)_mm512_loadu_si512(p); }
FX_INLINE vf32 load_f16(const void *p) { return _mm512_cvtph_ps(_mm256_loadu_si256(p)); }
FX_INLINE vf32 splat_f16(const uint8_t *p) {
    int16_t half;
    memcpy(&half, p, 2);
    return _mm512_cvtph_ps(_mm256_set1_epi16(half));
}
FX_INLINE vf32 load_f64(const void *p) {
    const __m256 low = _mm512_cvtpd_ps(_mm512_loadu_pd(p));
    const __m256 high = _mm512_cvtpd_ps(_mm512_loadu_pd((const uint8_t *)p + 64));
    return _mm512_insertf32x8(_mm512_castps256_ps512(low), high, 1);
}
FX_INLINE vu32 load_nibbles(const uint8_t *p, int i) {
    int64_t bytes;
    memcpy(&bytes, p + (unsigned)i / 2, 8);
    const vu32 lane = lane_numbers();
    return (vu32)_mm512_shuffle_epi8(_mm512_set1_epi64(bytes), raw(lane / 2)) >> lane % 2 * 4;
}
/* e4m3 moved into a float16, which is then worth 1/256 of it. Sign extension leaves a copy of the
 * sign in the top bit of the exponent. Adding 0x80 flips that bit only for NaN, whose seven bits
 * are all ones, so an exclusive or with it clears the copy, or completes a float16 NaN. */
FX_INLINE vf32 load_e4m3fn_over_256(const void *p) {
    const __m256i x = _mm256_slli_epi16(_mm256_cvtepi8_epi16(_mm_loadu_si128(p)), 7);
    const __m256i carried = _mm256_add_epi16(x, _mm256_set1_epi16(0x80));
    return _mm512_cvtph_ps(_mm256_ternarylogic_epi32(x, carried, _mm256_set1_epi16(0x4000), 0x78));
}
FX_INLINE void load_e4m3fn_pair_over_256(const void *p, vf32 pair[2]) {
    __m512i x = _mm512_slli_epi16(_mm512_cvtepi8_epi16(_mm256_loadu_si256(p)), 7);
    const __m512i carried = _mm512_add_epi16(x, _mm512_set1_epi16(0x80));
    x = _mm512_ternarylogic_epi32(x, carried, _mm512_set1_epi16(0x4000), 0x78);
    pair[0] = _mm512_cvtph_ps(_mm512_castsi512_si256(x));
    pair[1] = _mm512_cvtph_ps(_mm512_extracti64x4_epi64(x, 1));
}
FX_INLINE vf32 load_e5m2(const void *p) {
    return _mm512_cvtph_ps(_mm256_slli_epi16(_mm256_cvtepu8_epi16(_mm_loadu_si128(p)), 8));
}

FX_INLINE void store_u32(void *p, vu32 x) { _mm512_storeu_si512(p, raw(x)); }
FX_INLINE void store_u8(void *p, vu32 x) { _mm_storeu_si128(p, _mm512_cvtepi32_epi8(raw(x))); }
FX_INLINE void store_f16(void *p, vf32 x) { _mm256_storeu_si256(p, _mm512_cvtps_ph(x, 0)); }
/* Splits 32 floats into high and low halves and rounds them all at once: up if the low half, with
 * the high half's last bit joined to it, is above 0x8000. The NaNs 0x7FFF and 0xFFFF must not
 * carry; saturation stops the first and the maximum the second. (AVX512-BF16's own conversion
 * flushes subnormals.) */
FX_INLINE vu32 bf16_pair(vf32 a, vf32 b) {
    const __m512i split = _mm512_set4_epi32(0x0F0E0B0A, 0x07060302, 0x0D0C0908, 0x05040100);
    const __m512i x = _mm512_shuffle_epi8((__m512i)a, split);
    const __m512i y = _mm512_shuffle_epi8((__m512i)b, split);
    const __m512i low = _mm512_permutex2var_epi64(x, (__m512i){0, 2, 4, 6, 8, 10, 12, 14}, y);
    const __m512i high = _mm512_permutex2var_epi64(x, (__m512i){1, 3, 5, 7, 9, 11, 13, 15}, y);
    const __m512i one = _mm512_set1_epi16(1);
    const __mmask32 up = _mm512_cmpgt_epu16_mask(low | (high & one), _mm512_set1_epi16(INT16_MIN));
    return (vu32)_mm512_max_epu16(high, _mm512_mask_adds_epi16(high, up, high, one));
}
FX_INLINE void store_bf16_pair(void *p, vf32 a, vf32 b) { store_u32(p, bf16_pair(a, b)); }
FX_INLINE vu32 f16_pair(vf32 a, vf32 b) {
    const __m512i low = _mm512_castsi256_si512(_mm512_cvtps_ph(a, 0));
    return (vu32)_mm512_inserti64x4(low, _mm512_cvtps_ph(b, 0), 1);
}
FX_INLINE void stream_line(void *to, const void *from) {
    _mm512_stream_si512(to, _mm512_loadu_si512(from));
}
/* Streams the lanes that `window` picks from the 32 of a and b. */
FX_INLINE void stream_window(float *line, vf32 a, vf32 b, vu32 window) {
    _mm512_stream_ps(line, _mm512_permutex2var_ps(a, raw(window), b));
}
FX_INLINE void stream_fence(void) { _mm_sfence(); }

FX_INLINE vf32 lookup_f32(const float table[16], vu32 index) {
    return permute(_mm512_loadu_ps(table), index);
}
FX_INLINE vf32 lookup_sign_magnitude(const float table[16], vu32 index) {
    return lookup_f32(table, index);
}
/* table[index], by permutes of 32 entries and a tree of choices among them. */
FX_INLINE vu32 lookup_256(const uint32_t table[256], vu32 index) {
    __m512i x[8];
    FX_UNROLL
    for (int i = 0; i < 8; i++)
        x[i] = _mm512_permutex2var_epi32(raw(load_u32(table + 32 * i)), raw(index),
                                         raw(load_u32(table + 32 * i + 16)));
    FX_UNROLL
    for (int n = 4; n; n /= 2) {
        const __mmask16 upper = _mm512_test_epi32_mask(raw(index), _mm512_set1_epi32(32 * n));
        FX_UNROLL
        for (int i = 0; i < n; i++) x[i] = _mm512_mask_blend_epi32(upper, x[i], x[i + n]);
    }
    return (vu32)x[0];
}
/* In halves: the chains are shorter, there are masks enough, and Zen 4 does half the work. */
FX_INLINE vu32 load_words(const uint32_t *const p[16]) {
    __m256i low = _mm256_set1_epi32((int)*p[0]), high = _mm256_set1_epi32((int)*p[8]);
    FX_UNROLL
    for (int l = 1; l < 8; l++) {
        low = _mm256_mask_set1_epi32(low, 1 << l, (int)*p[l]);
        high = _mm256_mask_set1_epi32(high, 1 << l, (int)*p[l + 8]);
    }
    return (vu32)_mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1);
}
FX_INLINE vu32 load_word_pairs(const uint32_t *const p[8]) {
    const int64_t *const *pair = (const int64_t *const *)p;
    __m256i low = _mm256_set1_epi64x(*pair[0]), high = _mm256_set1_epi64x(*pair[4]);
    FX_UNROLL
    for (int l = 1; l < 4; l++) {
        low = _mm256_mask_set1_epi64(low, 1 << l, *pair[l]);
        high = _mm256_mask_set1_epi64(high, 1 << l, *pair[l + 4]);
    }
    return (vu32)_mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1);
}

FX_INLINE vu32 add_bytes(vu32 a, vu32 b) { return (vu32)_mm512_add_epi8(raw(a), raw(b)); }
FX_INLINE vu32 negate_bytes(vu32 quad) { return (vu32)_mm512_sub_epi8((__m512i){0}, raw(quad)); }
FX_INLINE __m512i add_neighbours(__m512i a, __m512i b) {
    const __m512i one = _mm512_set1_epi8(1);
    return _mm512_packus_epi16(_mm512_maddubs_epi16(a, one), _mm512_maddubs_epi16(b, one));
}
FX_INLINE vu32 sums_of_bytes(vu32 a, vu32 b, vu32 c, vu32 d) {
    const __m512i sums =
        add_neighbours(add_neighbours(raw(a), raw(b)), add_neighbours(raw(c), raw(d)));
    return (vu32)_mm512_shuffle_epi8(sums, raw(lane_numbers() % 4 * 0x01010101 + 0x0C080400));
}
FX_INLINE vu32 choose_bytes(vu32 quad, vu32 bits, vu32 yes, vu32 no) {
    return (vu32)_mm512_mask_blend_epi8(_mm512_test_epi8_mask(raw(quad), raw(bits)), raw(no),
                                        raw(yes));
}

FX_INLINE vu32 load_window(const void *p) {
    return (vu32)_mm512_broadcast_i32x4(_mm_loadu_si128(p));
}
FX_INLINE vu32 load_windows(const uint8_t *p, vu32 start) {
    const uint32_t a = start[0], b = start[4], c = start[8], d = start[12];
    const void *first = p + a, *second = p + b, *third = p + c, *fourth = p + d;
    if (b == a + 16 && c == a + 32 && d == a + 48) return load_u32(first);
    if (b == a + 16 && d == c + 16) {
        const __m512i low = _mm512_broadcast_i64x4(_mm256_loadu_si256(first));
        return (vu32)(c == a ? low : _mm512_inserti64x4(low, _mm256_loadu_si256(third), 1));
    }
    __m512i x = raw(load_window(first));
    if (b != a)
        x = _mm512_mask_broadcast_i32x4(x, d == b ? 0xF0F0 : 0x00F0, _mm_loadu_si128(second));
    if (c != a)
        x = _mm512_mask_broadcast_i32x4(x, d == c ? 0xFF00 : 0x0F00, _mm_loadu_si128(third));
    if (d != a && d != b && d != c) x = _mm512_inserti32x4(x, _mm_loadu_si128(fourth), 3);
    return (vu32)x;
}
FX_INLINE vu32 shuffle_windows(vu32 windows, vu32 control) {
    return (vu32)_mm512_shuffle_epi8(raw(windows), raw(control));
}
