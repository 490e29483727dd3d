/* Scattered bytes into lanes, for addresses that are known at compile time. All the arithmetic on
 * them folds away, and what is left is a few 16-byte loads and at most two shuffles. */
#ifndef FLOATX_SIMD_FETCH_H
#define FLOATX_SIMD_FETCH_H

/* Fills `n_lanes` lanes of each window, from lane `first`, and zeroes the others. Their bytes must
 * lie within 16, with the first lane's lowest and the last lane's highest. */
FX_INLINE vu32 fetch_into_lanes(const uint8_t *p, int n_bytes, vu32 address, uint32_t pattern,
                                int first, int n_lanes) {
    const uint32_t extent = pattern == 0x03020100 ? 4 : pattern & 0x01000100 ? 2 : 1;
    vu32 start = {0};
    uint32_t window = 0;
    bool in_place = pattern == 0x03020100 && n_lanes == 4;
    FX_UNROLL
    for (int w = 0; w < FX_LANES; w += 4) {
        const uint32_t low = address[w + first], high = address[w + first + n_lanes - 1];
        if (w == 0 || low < window || high + extent > window + 16)
            window = FX_MIN(low, n_bytes - 16u);
        in_place &= low == window && address[w + 1] == low + 4 && address[w + 2] == low + 8 &&
                    high == low + 12;
        start += window & (vu32)(lane_numbers() / 4 == (uint32_t)w / 4);
    }
    const vu32 windows = load_windows(p, start);
    const vu32 unwanted = (vu32)(lane_numbers() % 4 - (uint32_t)first >= (uint32_t)n_lanes);
    return in_place
               ? windows
               : shuffle_windows(windows, ((address - start) * 0x01010101 + pattern) | unwanted);
}

/* Byte j of lane l is p[address[l] + byte j of `pattern`], or zero where that byte is 0x80. It may
 * read any of the n_bytes >= 16 at p. */
FX_INLINE vu32 fetch_bytes(const uint8_t *p, int n_bytes, vu32 address, uint32_t pattern) {
    if (FX_LANES == 8 && pattern == 0x03020100 && address[FX_LANES - 1] == address[0] &&
        address[FX_LANES / 2 - 1] == address[0]) {
        uint32_t word;
        memcpy(&word, p + address[0], 4);
        return splat_u32(word);
    }
    if (address[3] - address[0] <= 12) return fetch_into_lanes(p, n_bytes, address, pattern, 0, 4);
    return fetch_into_lanes(p, n_bytes, address, pattern, 0, 2) |
           fetch_into_lanes(p, n_bytes, address, pattern, 2, 2);
}

#endif
