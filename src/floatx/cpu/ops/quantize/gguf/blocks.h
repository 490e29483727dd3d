/* Moves blocks into lanes and their bytes out of them. */
#ifndef FLOATX_GGUF_BLOCKS_H
#define FLOATX_GGUF_BLOCKS_H

#include "encoder.h"
#include "simd/transpose.h"

typedef struct {
    void (*pack)(const fx_fields *, vu32 *block);
    fx_search search;
} fx_encoder;

#define fx_encoders FX_KERNEL(fx_encoders)
extern const fx_encoder fx_encoders[FX_FORMAT_COUNT];

/* Lane l of out[i] gets float i of block l. */
FX_INLINE void fx_load_lanes(const uint8_t *const blocks[FX_LANES], int n, vf32 *out) {
    for (int i = 0; i < n; i += FX_LANES) {
        vf32 square[FX_LANES];
        FX_UNROLL
        for (int l = 0; l < FX_LANES; l++) square[l] = load_f32(blocks[l] + 4 * i);
        transpose(square);
        FX_UNROLL
        for (int l = 0; l < FX_LANES; l++) out[i + l] = square[l];
    }
}

/* The lanes' blocks, end to end, in FX_LANES * FX_MAX_BLOCK bytes. Going backwards lets each
 * block's start overwrite what the one before spilt. */
FX_INLINE void fx_pack_lanes(const fx_encoder *encoder, const fx_fields *fields, int block_bytes,
                             uint8_t *bytes) {
    const int n_words = FX_CEIL_DIV(block_bytes, 4 * FX_LANES) * FX_LANES;
    vu32 words[FX_MAX_BLOCK / 4];
    for (int i = 0; i < n_words; i++) words[i] = splat_u32(0);
    encoder->pack(fields, words);
    for (int i = n_words - FX_LANES; i >= 0; i -= FX_LANES) {
        vf32 square[FX_LANES];
        FX_UNROLL
        for (int l = 0; l < FX_LANES; l++) square[l] = as_f32(words[i + l]);
        transpose(square);
        FX_UNROLL
        for (int l = 0; l < FX_LANES; l++) store_f32(bytes + l * block_bytes + 4 * i, square[l]);
    }
}

/* The least number that rounds to a float16 infinity. */
#define F16_OVERFLOW 65520.0f

/* In each lane, a value that the format cannot hold, or else zero. That is the first which is not
 * finite, or one that would need d or dmin to overflow. */
static vf32 unencodable(const fx_search *search, const vf32 *x, int n) {
    const float most_s = FX_MAX(-search->s.least, search->s.most);
    const fx_extent extent = fx_extent_of(x, n);
    vf32 culprit = splat(0), d = extent.extreme / search->alphabet->lowest;
    if (search->has_min) {
        const vf32 low = most_s > 1 ? minimum(extent.low, splat(0)) : extent.low;
        d = (extent.high - low) / search->alphabet->highest;
        culprit = choose(less(absolute(low), splat(F16_OVERFLOW * most_s)), culprit, low);
    }
    culprit = choose(less(absolute(d), splat(F16_OVERFLOW * most_s)), culprit, extent.extreme);
    for (int i = n - 1; i >= 0; i--) culprit = choose(is_not_finite(x[i]), x[i], culprit);
    return culprit;
}

/* Where the blocks of the first n lanes start among the source's values, in C order. */
typedef struct {
    int64_t first, step;
    int n;
} fx_places;

/* Reports the first block's fault, if any has one. */
FX_INLINE bool fx_require_encodable(const fx_search *search, const vf32 *x, int n, fx_places places,
                                    fx_fault *fault) {
    vi32 largest = (vi32)splat_u32(0);
    for (int i = 0; i < n; i++) largest = maximum_i32(largest, (vi32)as_u32(absolute(x[i])));
    if (!mask_bits(less_i32((vi32)as_u32(splat(65504)), largest))) return true;

    uint32_t culprits[FX_LANES];
    store_f32(culprits, unencodable(search, x, n));
    for (int l = 0; l < places.n; l++) {
        if (!culprits[l]) continue;
        int i = 0;
        while (i < n - 1 && memcmp((const float *)&x[i] + l, &culprits[l], 4)) i++;
        fx_report_fault(fault, places.first + l * places.step + i);
        return false;
    }
    return true;
}

#endif
