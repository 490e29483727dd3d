/* Spreads a stream of codes of up to 8 bits, lowest first, into a byte for each. */
#ifndef FLOATX_CODES_H
#define FLOATX_CODES_H

#include "simd/halves.h"
#include "tiles/panel.h"

#include "floatx/formats/elements.h"
#include "floatx/formats/gguf/fields.h"

enum {
    FX_CODES_PER_VECTOR = 4 * FX_LANES,
    FX_CODE_SLACK = 16, /* bytes that are read beyond a vector's own */
};

/* The codes from p on, four to a lane. `bits` is a constant. */
FX_INLINE vu32 load_code_quads(const uint8_t *p, int first_bit, uint32_t bits) {
    if (bits == 8) return load_u32(p);
#if FX_LANES > 1
    if (bits == 4) return spread_nibbles(p);
#endif
    const vu32 start = lane_numbers() * (4 * bits) + (uint32_t)first_bit;
    const int n_bytes = FX_CODES_PER_VECTOR * bits / 8 + FX_CODE_SLACK;
    const vu32 four = fetch_bytes(p, n_bytes, start / 8, FX_WORD) >> start % 8;
    const uint32_t one = ((1u << bits) - 1) * 0x00010001, two = (1u << 2 * bits) - 1;
    const vu32 pairs = (four & two) | (four >> 2 * bits & two) << 16;
    return (pairs & one) | (pairs >> bits & one) << 8;
}

/* Four codes, each in a byte, as levels. `which` tells a format, or a number of bits. */
typedef fx_unpacked fx_level_function(int which, vu32 quad);

FX_INLINE void fx_unpack_vectors(const uint8_t *stream, int lookahead, int bits, int n, int8_t *out,
                                 fx_level_function *levels, int which) {
    for (unsigned i = 0; i < (unsigned)n; i += FX_CODES_PER_VECTOR) {
        const uint8_t *p = stream + i * bits / 8;
        __builtin_prefetch((const void *)((uintptr_t)p + lookahead));
        const int first_bit = FX_LANES > 1 ? 0 : i * bits % 8;
        store_u32(out + i, levels(which, load_code_quads(p, first_bit, bits)).levels);
    }
}

/* The levels of n codes, in whole vectors. It reads nothing from `end` on. */
FX_INLINE void fx_unpack_codes(const uint8_t *stream, const uint8_t *end, int lookahead, int bits,
                               int n, int8_t *out, fx_level_function *levels, int which) {
    enum { STEP = 64 }; /* whole vectors and whole bytes */
    const int64_t step_bytes = STEP * bits / 8;
    const int n_safe = (int)FX_MIN(FX_MAX(end - stream - FX_CODE_SLACK, 0) / step_bytes * STEP, n);
    fx_unpack_vectors(stream, lookahead, bits, n_safe, out, levels, which);
    if (n_safe == n) return;
    uint8_t padded[2 * (STEP + FX_CODE_SLACK)] = {0};
    memcpy(padded, stream + n_safe * bits / 8, FX_CEIL_DIV((size_t)(n - n_safe) * bits, 8));
    fx_unpack_vectors(padded, 0, bits, n - n_safe, out + n_safe, levels, which);
}

FX_INLINE fx_unpacked unsigned_code_levels(int bits, vu32 quad) { return code_levels(quad, bits); }

/* For panel functions: lends the panel a stream of an element format's codes, if it may borrow. */
FX_INLINE bool fx_lend_codes(fx_panel *panel, const uint8_t *stream, fx_format format) {
    if (panel->may_borrow) panel->codes = stream, panel->format = format;
    return panel->may_borrow;
}

/* The same, or else unpacks n of them from that group on. */
FX_INLINE void fx_give_codes(const fx_reader *reader, const uint8_t *stream, fx_format format,
                             int n, fx_panel *panel, int group) {
    if (!fx_lend_codes(panel, stream, format))
        fx_unpack_codes(stream, reader->end, reader->lookahead, fx_value_bits(format), n,
                        fx_own_levels(panel, group), element_levels, format);
}

#endif
