/* Reading bytes and bit fields out of blocks.
 *
 * Nearly every packing is a stripe. With fields of w bits and stripes of n bytes, n consecutive
 * fields take the lowest w bits of n bytes, the next n take the next w bits of the same bytes, and
 * when those are full the next n bytes begin. So n = 1 is plain packing, low bits first. */
#ifndef FLOATX_GGUF_FIELDS_H
#define FLOATX_GGUF_FIELDS_H

/* A whole number of blocks in every format. */
#define FX_SPAN 256

/* Lane l stands at value first + step * l of a span. With several lanes, all but the pointers
 * should be known at compile time, and the whole span must be readable. */
typedef struct {
    const uint8_t *span, *row;
    int first, step, block_values, block_bytes;
} fx_at;

FX_INLINE vu32 position_in_span(fx_at at) {
    return (uint32_t)at.first + (uint32_t)at.step * lane_numbers();
}
FX_INLINE vu32 position(fx_at at) { return position_in_span(at) % (uint32_t)at.block_values; }

/* What a lane's four bytes are, counted from the offset; 0x80 is zero. */
#define FX_BYTE 0x80808000u
#define FX_HALFWORD 0x80800100u
#define FX_WORD 0x03020100u
#define FX_BYTE_FOUR_TIMES 0x00000000u
#define FX_TWO_BYTES_TWICE 0x01010000u

#if FX_LANES == 1
FX_INLINE vu32 fetch_bytes(const uint8_t *span, int span_bytes, vu32 address, uint32_t pattern) {
    (void)span_bytes;
    if (pattern == FX_WORD) return load_u32(span + address);
    if (pattern == FX_BYTE) return load_u8(span + address);
    if (pattern == FX_BYTE_FOUR_TIMES) return repeat_byte(load_u8(span + address));
    const vu32 two = load_u16(span + address);
    return pattern == FX_HALFWORD ? two : (two & 0xFF) * 0x0101 + (two >> 8) * 0x01010000;
}
FX_INLINE vu32 gather_by_byte(const uint32_t *table, int width, const uint8_t *p, vu32 address,
                              vu32 half) {
    return width == 1 ? gather_u32(table, load_u8(p + address))
                      : gather_pairs(table, load_u8(p + address), half);
}
FX_INLINE vf32 splat_f16(const uint8_t *p) { return load_f16(p); }
FX_INLINE vf32 splat_f32(const uint8_t *p) { return load_f32(p); }
#endif

/* Bytes from `offset` in each lane's own block. */
FX_INLINE vu32 fetch(fx_at at, vu32 offset, uint32_t pattern) {
    const vu32 block = position_in_span(at) / (uint32_t)at.block_values * (uint32_t)at.block_bytes;
    return fetch_bytes(at.span, FX_SPAN / at.block_values * at.block_bytes, block + offset,
                       pattern);
}

FX_INLINE vu32 byte_at(fx_at at, vu32 offset) { return fetch(at, offset, FX_BYTE); }
FX_INLINE vu32 halfword_at(fx_at at, vu32 offset) { return fetch(at, offset, FX_HALFWORD); }
FX_INLINE vu32 word_at(fx_at at, vu32 offset) { return fetch(at, offset, FX_WORD); }

FX_INLINE vf32 f16_at(fx_at at, uint32_t offset) {
    if (at.block_values == FX_SPAN) return splat_f16(at.span + offset);
    return from_f16(halfword_at(at, splat_u32(offset)));
}

/* Field k of a striped array, in the low bits, with whatever lies above it. */
FX_INLINE vu32 stripe(fx_at at, uint32_t offset, uint32_t w, uint32_t n, vu32 k, uint32_t pattern) {
    const uint32_t per_byte = 8 / w;
    return fetch(at, offset + k / (n * per_byte) * n + k % n, pattern) >> w * (k / n % per_byte);
}

FX_INLINE vu32 field(fx_at at, uint32_t offset, uint32_t w, uint32_t n, vu32 k) {
    return stripe(at, offset, w, n, k, FX_BYTE) & ((1u << w) - 1);
}
FX_INLINE vu32 bit(fx_at at, uint32_t offset, vu32 k) { return field(at, offset, 1, 1, k); }

/* The fields of the lane's four values, one to a byte. Stripes are 4 bytes or more. */
FX_INLINE vu32 codes(fx_at at, uint32_t offset, uint32_t w, uint32_t n) {
    return stripe(at, offset, w, n, position(at), FX_WORD) & ((1u << w) - 1) * 0x01010101;
}

/* For each of the lane's values i, byte `yes` if bit i % 8 of `repeated` is set, or else `no`. */
FX_INLINE vu32 by_bit(fx_at at, vu32 repeated, vu32 yes, vu32 no) {
    return choose_bytes(repeated, splat_u32(0x08040201) << position(at) % 8, yes, no);
}

/* The same, by a plain array of one bit a value. */
FX_INLINE vu32 by_bit_at(fx_at at, uint32_t offset, vu32 yes, vu32 no) {
    return by_bit(at, fetch(at, offset + position(at) / 8, FX_BYTE_FOUR_TIMES), yes, no);
}

/* `condition` is 0 or 1. Unlike choose_u32, this folds away when it is a constant. */
FX_INLINE vu32 pick(vu32 condition, vu32 yes, vu32 no) { return no ^ ((yes ^ no) & -condition); }

FX_INLINE vu32 four_times(uint32_t byte) { return splat_u32(byte * 0x01010101); }

/* Each byte must be below 32. */
FX_INLINE vu32 lookup_bytes_32(const int8_t table[32], vu32 quad) {
    const vu32 low = quad & 0x0F0F0F0F;
    return choose_bytes(quad, four_times(16), lookup_bytes(table + 16, low),
                        lookup_bytes(table, low));
}

#endif
