/* dot_groups(levels, codes): the exact product of each group of 16 in four vectors of levels from 0
 * to 63. Lane l has the group group_order()[l]. Adding that much in integers spares three in four
 * of the conversions and scalings. */
#ifndef FLOATX_SIMD_DOT_GROUPS_H
#define FLOATX_SIMD_DOT_GROUPS_H

#include "dot.h"

FX_INLINE vu32 group_order(void) {
    return lane_numbers() % 4 * (FX_LANES / 4) + lane_numbers() / 4;
}

#if FX_LANES >= 8

#if FX_LANES == 16
#define FX_X86(name) _mm512_##name
#else
#define FX_X86(name) _mm256_##name
#endif

/* In each window: lanes a and b of x, then lanes c and d of y. */
#define FX_PICK(x, a, b, y, c, d) \
    raw(as_u32(FX_X86(shuffle_ps)((vf32)(x), (vf32)(y), a | b << 2 | c << 4 | d << 6)))

/* Each vector fills half of every window. Four products of 63 and 127 fit in 16 bits. */
FX_INLINE vi32 dot_two_vectors(const vu32 levels[2], const int8_t *codes) {
    vi32 pairs[2];
    for (int j = 0; j < 2; j++)
        pairs[j] =
            (vi32)FX_X86(maddubs_epi16)(raw(levels[j]), raw(load_u32(codes + 4 * FX_LANES * j)));
    const vu32 fours = (vu32)FX_X86(add_epi16)(FX_PICK(pairs[0], 0, 1, pairs[1], 2, 3),
                                               FX_PICK(pairs[0], 2, 3, pairs[1], 0, 1));
    return (vi32)FX_X86(madd_epi16)(raw(fours), FX_X86(set1_epi16)(1));
}

FX_INLINE vi32 dot_groups(const vu32 levels[4], const int8_t *codes) {
    const vi32 x = dot_two_vectors(levels, codes);
    const vi32 y = dot_two_vectors(levels + 2, codes + 8 * FX_LANES);
    return (vi32)FX_PICK(x, 0, 2, y, 0, 2) + (vi32)FX_PICK(x, 1, 3, y, 1, 3);
}

#else

FX_INLINE vi32 dot_groups(const vu32 levels[4], const int8_t *codes) {
    vi32 dots[4];
    for (int j = 0; j < 4; j++)
        dots[j] = dot_quads(levels[j], false, load_u32(codes + 4 * FX_LANES * j), splat_u32(0));
#if FX_LANES == 4
    return vpaddq_s32(vpaddq_s32(dots[0], dots[1]), vpaddq_s32(dots[2], dots[3]));
#else
    return dots[0] + dots[1] + dots[2] + dots[3];
#endif
}

#endif

#endif
