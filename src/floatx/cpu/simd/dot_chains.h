/* Long sums of dot_quads, for levels that are used many times and so worth preparing.
 *
 *     range = prepare_levels(levels, n, is_signed);
 *     dots = first_dots(range, excess);
 *     for each partial_depth(range) quads:
 *         partial = first_partial(range, excess);
 *         for each of them: partial = add_to_partial(partial, levels[q], codes, range);
 *         dots += widen_partial(partial);
 *
 * `excess` is -FX_RAISE times the sum of the codes. The result is exact.
 *
 * With a dot-product instruction, a partial sum has 32 bits and takes a whole block. Without one,
 * x86 adds pairs of products in 16 bits, and the smaller the levels, the more of those fit. */
#ifndef FLOATX_SIMD_DOT_CHAINS_H
#define FLOATX_SIMD_DOT_CHAINS_H

#include "dot.h"

typedef enum {
    FX_ANY_LEVELS,
    FX_RAISED, /* by FX_RAISE, which made them unsigned */
    FX_SIX_BITS,
    FX_FOUR_BITS,
} fx_level_range;

#if FX_LANES < 8
#define FX_LEVEL_RANGES(X) X(FX_ANY_LEVELS)
#define FX_RAISE 0
#define FX_HAS_SHORT_PARTIALS 0
#elif defined(FX_DOT_PRODUCT)
#define FX_LEVEL_RANGES(X) X(FX_RAISED)
#define FX_RAISE 128
#define FX_HAS_SHORT_PARTIALS 0
#else
#define FX_LEVEL_RANGES(X) X(FX_ANY_LEVELS) X(FX_RAISED) X(FX_SIX_BITS) X(FX_FOUR_BITS)
#define FX_RAISE 64
#define FX_HAS_SHORT_PARTIALS 1
#endif

FX_INLINE bool any_bits(vu32 x, uint32_t bits) {
    return mask_bits(equal_u32(x & bits, splat_u32(0))) != (1u << FX_LANES) - 1;
}

FX_INLINE fx_level_range prepare_levels(vu32 *levels, int n, bool is_signed) {
    if (!FX_RAISE) return FX_ANY_LEVELS;
    const vu32 raise = splat_u32(FX_RAISE * 0x01010101u);
    if (FX_HAS_SHORT_PARTIALS) {
        vu32 bits = splat_u32(0);
        for (int i = 0; i < n; i++) bits |= is_signed ? add_bytes(levels[i], raise) : levels[i];
        if (any_bits(bits, is_signed ? 0x80808080 : 0xC0C0C0C0)) return FX_ANY_LEVELS;
        if (!is_signed) return any_bits(bits, 0x30303030) ? FX_SIX_BITS : FX_FOUR_BITS;
    }
    for (int i = 0; i < n; i++) levels[i] = add_bytes(levels[i], raise);
    return FX_RAISED;
}

/* 2 * 127 * the largest level * the depth must be below 2^15. */
FX_INLINE int partial_depth(fx_level_range range) {
    return !FX_HAS_SHORT_PARTIALS || range == FX_FOUR_BITS ? 8 : range == FX_SIX_BITS ? 2 : 1;
}

FX_INLINE vi32 first_dots(fx_level_range range, int32_t excess) {
    return (vi32)splat_u32(FX_HAS_SHORT_PARTIALS && range == FX_RAISED ? (uint32_t)excess : 0);
}

FX_INLINE vi32 first_partial(fx_level_range range, int32_t excess) {
    return (vi32)splat_u32(!FX_HAS_SHORT_PARTIALS && range == FX_RAISED ? (uint32_t)excess : 0);
}

#if FX_HAS_SHORT_PARTIALS
typedef int16_t vi16 __attribute__((vector_size(4 * FX_LANES)));

FX_INLINE vi32 add_to_partial(vi32 partial, vu32 levels, vu32 codes, fx_level_range range) {
    return (vi32)((vi16)partial + (vi16)dot_pairs(levels, range == FX_ANY_LEVELS, codes));
}
FX_INLINE vi32 widen_partial(vi32 partial) { return sum_pairs(partial); }
#else
FX_INLINE vi32 add_to_partial(vi32 partial, vu32 levels, vu32 codes, fx_level_range range) {
    return (void)range, add_quads(partial, levels, codes);
}
FX_INLINE vi32 widen_partial(vi32 partial) { return partial; }
#endif

#endif
