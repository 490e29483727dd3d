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

/* Where the blocks of the first n lanes start among the source's values, in C order. */
typedef struct {
    int64_t first, step;
    int n;
} fx_places;

/* Reports the first block's fault, if any has one. */
FX_INLINE bool fx_require_encodable(const fx_search *search, const vf32 *x, int n, fx_places places,
                                    fx_fault *fault) {
    if (!mask_bits(fx_may_be_unencodable(x, n))) return true;

    const fx_reach reach = {search->alphabet->lowest, search->alphabet->highest,
                            FX_MAX(-search->s.least, search->s.most), search->has_min};
    uint32_t culprits[FX_LANES];
    store_f32(culprits, fx_unencodable(reach, x, n));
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
