/* Table look-ups by separate loads or, for a small table on AVX-512, by permutes. The gather
 * instructions of x86 measured up to four times slower on Ice Lake, and NEON has none. */
#ifndef FLOATX_SIMD_GATHER_H
#define FLOATX_SIMD_GATHER_H

/* Entries of `width` words, 1 or 2, each filling that many lanes. */
FX_INLINE vu32 gather_entries(const uint32_t *table, int width, vu32 index) {
    const uint32_t *entry[FX_LANES];
    uint32_t numbers[FX_LANES];
#if FX_LANES == 16 /* in halves, as Intel's cores are slow to forward the rest of a whole store */
    _mm256_storeu_si256((void *)numbers, _mm512_castsi512_si256(raw(index)));
    __m256i upper = _mm512_extracti64x4_epi64(raw(index), 1);
    FX_KEEP_IN_REGISTER(upper);
    _mm256_storeu_si256((void *)(numbers + 8), upper);
#else
    store_u32(numbers, index);
#endif
    FX_KEEP_IN_MEMORY(numbers);
    FX_UNROLL
    for (int l = 0; l < FX_LANES; l += width) entry[l / width] = table + (size_t)width * numbers[l];
    return width == 1 ? load_words(entry) : load_word_pairs(entry);
}

FX_INLINE vu32 gather_u32(const uint32_t *table, vu32 index) {
    return gather_entries(table, 1, index);
}
FX_INLINE vu32 gather_pairs(const uint32_t *table, vu32 index, vu32 half) {
    return (void)half, gather_entries(table, 2, index);
}

/* The same where the index is the byte p[address], and `address` is known at compile time. */
FX_INLINE vu32 gather_by_byte(const uint32_t *table, int width, const uint8_t *p, vu32 address,
                              vu32 half) {
    (void)half;
#if FX_LANES == 16
    if (width == 1 && address[15] == address[0] + 15)
        return lookup_256(table, load_u8(p + address[0]));
#endif
    const uint32_t *entry[FX_LANES];
    FX_UNROLL
    for (int l = 0; l < FX_LANES; l += width)
        entry[l / width] = table + (size_t)width * p[address[l]];
    return width == 1 ? load_words(entry) : load_word_pairs(entry);
}

#endif
