/* Eight lanes of AVX2, with F16C and FMA. lanes/scalar.h says what each function means. */
#include <immintrin.h>

#define FX_LANES 8

typedef float vf32 __attribute__((vector_size(32)));
typedef int32_t vi32 __attribute__((vector_size(32)));
typedef uint32_t vu32 __attribute__((vector_size(32)));
typedef vi32 vmask;

FX_INLINE __m256i raw(vu32 x) { return (__m256i)x; }
FX_INLINE __m128i pack_to_u16(vu32 x) {
    return _mm_packus_epi32(_mm256_castsi256_si128(raw(x)), _mm256_extracti128_si256(raw(x), 1));
}

FX_INLINE vf32 splat(float x) { return _mm256_set1_ps(x); }
FX_INLINE vu32 splat_u32(uint32_t x) { return (vu32){0} + x; }
FX_INLINE vu32 lane_numbers(void) { return (vu32){0, 1, 2, 3, 4, 5, 6, 7}; }
FX_INLINE vf32 as_f32(vu32 bits) { return (vf32)bits; }
FX_INLINE vu32 as_u32(vf32 x) { return (vu32)x; }
FX_INLINE vf32 to_f32(vi32 x) { return __builtin_convertvector(x, vf32); }
FX_INLINE vi32 round_to_i32(vf32 x) { return (vi32)_mm256_cvtps_epi32(x); }
FX_INLINE vf32 from_f16(vu32 half) { return _mm256_cvtph_ps(pack_to_u16(half)); }
FX_INLINE vu32 to_f16(vf32 x) { return (vu32)_mm256_cvtepu16_epi32(_mm256_cvtps_ph(x, 0)); }

FX_INLINE vf32 fmadd(vf32 a, vf32 b, vf32 c) { return _mm256_fmadd_ps(a, b, c); }
FX_INLINE vf32 minimum(vf32 a, vf32 b) { return _mm256_min_ps(a, b); }
FX_INLINE vf32 maximum(vf32 a, vf32 b) { return _mm256_max_ps(a, b); }
FX_INLINE vi32 minimum_i32(vi32 a, vi32 b) {
    return (vi32)_mm256_min_epi32((__m256i)a, (__m256i)b);
}
FX_INLINE vi32 maximum_i32(vi32 a, vi32 b) {
    return (vi32)_mm256_max_epi32((__m256i)a, (__m256i)b);
}

FX_INLINE vf32 add(vf32 a, vf32 b) { return a + b; }
FX_INLINE float fold_lanes(vf32 x, vf32 (*combine)(vf32, vf32)) {
    x = combine(x, _mm256_permute2f128_ps(x, x, 1));
    x = combine(x, _mm256_permute_ps(x, 0x4E));
    return combine(x, _mm256_permute_ps(x, 0xB1))[0];
}
FX_INLINE float sum_of_lanes(vf32 x) { return fold_lanes(x, add); }
FX_INLINE float least_of_lanes(vf32 x) { return fold_lanes(x, minimum); }
FX_INLINE float greatest_of_lanes(vf32 x) { return fold_lanes(x, maximum); }
FX_INLINE vf32 permute(vf32 x, vu32 index) { return _mm256_permutevar8x32_ps(x, raw(index)); }

FX_INLINE vmask equal_u32(vu32 a, vu32 b) { return a == b; }
FX_INLINE vmask less_i32(vi32 a, vi32 b) { return a < b; }
FX_INLINE vmask less(vf32 a, vf32 b) { return a < b; }
FX_INLINE vmask is_nan(vf32 x) { return (vmask)_mm256_cmp_ps(x, x, _CMP_UNORD_Q); }
FX_INLINE vf32 choose(vmask mask, vf32 yes, vf32 no) {
    return _mm256_blendv_ps(no, yes, (vf32)mask);
}
FX_INLINE unsigned mask_bits(vmask mask) { return (unsigned)_mm256_movemask_ps((vf32)mask); }

FX_INLINE vu32 load_u8(const void *p) { return (vu32)_mm256_cvtepu8_epi32(_mm_loadu_si64(p)); }
FX_INLINE vi32 load_i8(const void *p) { return (vi32)_mm256_cvtepi8_epi32(_mm_loadu_si64(p)); }
FX_INLINE vu32 load_u16(const void *p) { return (vu32)_mm256_cvtepu16_epi32(_mm_loadu_si128(p)); }
FX_INLINE vu32 load_u32(const void *p) { return (vu32)_mm256_loadu_si256(p); }
FX_INLINE vf32 load_f16(const void *p) { return _mm256_cvtph_ps(_mm_loadu_si128(p)); }
FX_INLINE vf32 splat_f16(const uint8_t *p) {
    int16_t half;
    memcpy(&half, p, 2);
    return _mm256_cvtph_ps(_mm_set1_epi16(half));
}
FX_INLINE vf32 load_f64(const void *p) {
    const __m128 low = _mm256_cvtpd_ps((__m256d)load_u32(p));
    return _mm256_set_m128(_mm256_cvtpd_ps((__m256d)load_u32((const uint8_t *)p + 32)), low);
}
FX_INLINE vu32 load_nibbles(const uint8_t *p, int i) {
    uint32_t word;
    memcpy(&word, p + (unsigned)i / 2, 4);
    return splat_u32(word) >> lane_numbers() * 4;
}
/* Derived in avx512.h. */
FX_INLINE vf32 load_e4m3fn_over_256(const void *p) {
    const __m128i x = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadu_si64(p)), 7);
    return _mm256_cvtph_ps(x ^ (_mm_add_epi16(x, _mm_set1_epi16(0x80)) & _mm_set1_epi16(0x4000)));
}
FX_INLINE void load_e4m3fn_pair_over_256(const void *p, vf32 pair[2]) {
    __m256i x = _mm256_slli_epi16(_mm256_cvtepi8_epi16(_mm_loadu_si128(p)), 7);
    x ^= _mm256_add_epi16(x, _mm256_set1_epi16(0x80)) & _mm256_set1_epi16(0x4000);
    pair[0] = _mm256_cvtph_ps(_mm256_castsi256_si128(x));
    pair[1] = _mm256_cvtph_ps(_mm256_extracti128_si256(x, 1));
}
FX_INLINE vf32 load_e5m2(const void *p) {
    return _mm256_cvtph_ps(_mm_unpacklo_epi8(_mm_setzero_si128(), _mm_loadu_si64(p)));
}

FX_INLINE void store_u32(void *p, vu32 x) { _mm256_storeu_si256(p, raw(x)); }
FX_INLINE void store_u8(void *p, vu32 x) {
    _mm_storel_epi64(p, _mm_packus_epi16(pack_to_u16(x), pack_to_u16(x)));
}
FX_INLINE void store_f16(void *p, vf32 x) { _mm_storeu_si128(p, _mm256_cvtps_ph(x, 0)); }
/* As in avx512.h. There is no unsigned comparison, so the low halves are averaged with 0x7FFE
 * instead, which sets the top bit of those above 0x8000. */
FX_INLINE void store_bf16_pair(void *p, vf32 a, vf32 b) {
    const __m256i split = {0x0D0C090805040100, 0x0F0E0B0A07060302, 0x0D0C090805040100,
                           0x0F0E0B0A07060302};
    const __m256i x = _mm256_shuffle_epi8((__m256i)a, split);
    const __m256i y = _mm256_shuffle_epi8((__m256i)b, split);
    const __m256i low = _mm256_unpacklo_epi64(x, y), high = _mm256_unpackhi_epi64(x, y);
    const __m256i sticky = low | (high & _mm256_set1_epi16(1));
    const __m256i up = _mm256_srli_epi16(_mm256_avg_epu16(sticky, _mm256_set1_epi16(0x7FFE)), 15);
    const __m256i rounded = _mm256_max_epu16(high, _mm256_adds_epi16(high, up));
    _mm256_storeu_si256(p, _mm256_permute4x64_epi64(rounded, 0xD8));
}
FX_INLINE void stream_line(void *to, const void *from) {
    _mm256_stream_si256(to, raw(load_u32(from)));
    _mm256_stream_si256((__m256i *)to + 1, raw(load_u32((const uint8_t *)from + 32)));
}
/* Streams the lanes that `window` picks from the 16 of a and b. */
FX_INLINE void stream_window(float *to, vf32 a, vf32 b, vu32 window) {
    _mm256_stream_ps(
        to, _mm256_blendv_ps(permute(a, window), permute(b, window), (vf32)(window << 28)));
}
FX_INLINE void stream_fence(void) { _mm_sfence(); }

FX_INLINE vf32 lookup_f32(const float table[16], vu32 index) {
    const vf32 low = permute(_mm256_loadu_ps(table), index);
    return _mm256_blendv_ps(low, permute(_mm256_loadu_ps(table + 8), index), as_f32(index << 28));
}
/* One exclusive or brings in the sign, and with it three index bits that the table cancels. */
FX_INLINE vf32 lookup_sign_magnitude(const float table[16], vu32 index) {
    const vf32 marked = as_f32(load_u32(table) ^ lane_numbers() << 28);
    return as_f32(as_u32(permute(marked, index)) ^ index << 28);
}
FX_INLINE vu32 load_words(const uint32_t *const p[8]) {
    return (vu32){*p[0], *p[1], *p[2], *p[3], *p[4], *p[5], *p[6], *p[7]};
}
FX_INLINE vu32 load_word_pairs(const uint32_t *const p[4]) {
    const int64_t *const *pair = (const int64_t *const *)p;
    return (vu32)(__m256i){*pair[0], *pair[1], *pair[2], *pair[3]};
}

FX_INLINE vu32 add_bytes(vu32 a, vu32 b) { return (vu32)_mm256_add_epi8(raw(a), raw(b)); }
FX_INLINE vu32 negate_bytes(vu32 quad) { return (vu32)_mm256_sub_epi8((__m256i){0}, raw(quad)); }
FX_INLINE __m256i add_neighbours(__m256i a, __m256i b) {
    const __m256i one = _mm256_set1_epi8(1);
    return _mm256_packus_epi16(_mm256_maddubs_epi16(a, one), _mm256_maddubs_epi16(b, one));
}
FX_INLINE vu32 sums_of_bytes(vu32 a, vu32 b, vu32 c, vu32 d) {
    const __m256i sums =
        add_neighbours(add_neighbours(raw(a), raw(b)), add_neighbours(raw(c), raw(d)));
    return (vu32)_mm256_shuffle_epi8(sums, raw(lane_numbers() % 4 * 0x01010101 + 0x0C080400));
}
FX_INLINE vu32 choose_bytes(vu32 quad, vu32 bits, vu32 yes, vu32 no) {
    const vu32 mask = (vu32)_mm256_cmpeq_epi8(raw(quad & bits), raw(bits));
    return no ^ ((yes ^ no) & mask);
}
/* Negates byte i < 7 of each eight by bit i of `repeated`, and the last so that an even number is
 * negated. With c signs of 255 among 1s, their sum is 254 c + 8, whose second bit is c's parity. */
FX_INLINE vu32 with_even_signs(vu32 bytes, vu32 repeated) {
    const __m256i bits = raw(repeated) & _mm256_set1_epi64x(0x0040201008040201);
    const __m256i seven =
        _mm256_cmpeq_epi8(bits, _mm256_set1_epi64x(0x0140201008040201)) | _mm256_set1_epi8(1);
    const __m256i last = _mm256_slli_epi64(_mm256_sad_epu8(seven, (__m256i){0}), 62);
    return (vu32)_mm256_sign_epi8(raw(bytes), seven | last);
}

FX_INLINE vu32 load_window(const void *p) {
    return (vu32)_mm256_broadcastsi128_si256(_mm_loadu_si128(p));
}
FX_INLINE vu32 load_windows(const uint8_t *p, vu32 start) {
    const void *first = p + start[0], *second = p + start[4];
    if (start[4] == start[0]) return load_window(first);
    if (start[4] == start[0] + 16) return load_u32(first);
    return (vu32)_mm256_set_m128i(_mm_loadu_si128(second), _mm_loadu_si128(first));
}
FX_INLINE vu32 shuffle_windows(vu32 windows, vu32 control) {
    return (vu32)_mm256_shuffle_epi8(raw(windows), raw(control));
}
