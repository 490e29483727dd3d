/* Q4_0 to Q8_0, by the rules that the CPU follows. A thread takes a block.
 *
 *     JIT_TARGET_*   the target's format and alignment */
#include "tiles/places.cuh"
#include "tiles/reader.cuh"

#include "floatx/encode/direct.h"

/* After the scales: a word of fifth bits if there are any, and then the rest of the codes. */
FX_INLINE void store_codes(uint8_t *p, const vu32 *codes, int bits) {
    const auto store = [&](vu32 word) {
        store_bytes(p, {{word}}, 4, 4, JIT_TARGET_ALIGNMENT), p += 4;
    };
    if (bits == 5) {
        vu32 fifth_bits = 0;
        FX_UNROLL
        for (int i = 0; i < FX_DIRECT_BLOCK; i++) fifth_bits |= codes[i] >> 4 << i;
        store(fifth_bits);
    }
    FX_UNROLL
    for (int i = 0; i < FX_DIRECT_BLOCK; i += 4) {
        if (bits < 8 && i == 16) break;
        quad_of<vu32> bytes;
        FOR_QUAD(j) {
            const vu32 code = codes[i + j], partner = codes[(i + j + 16) % FX_DIRECT_BLOCK];
            bytes[j] = bits == 8 ? (code - 127) & 255 : (code & 15) | (partner & 15) << 4;
        }
        store(in_bytes(bytes));
    }
}

/* A block that cannot be encoded decodes to NaN. */
FX_KERNEL encode_gguf(FX_ARGUMENT fx_tensor source, FX_ARGUMENT fx_tensor target,
                      FX_ARGUMENT fx_places places) {
    const int format = JIT_TARGET_FORMAT;
    const fx_share mine = fx_my_share(source.cols, FX_DIRECT_BLOCK, 1);
    if (mine.row >= (uint64_t)source.rows) return;
    const fx_tile tile = fx_seek(source, mine.row, mine.col - mine.col % FX_TILE);
    vf32 x[FX_DIRECT_BLOCK];
    FX_UNROLL
    for (int i = 0; i < FX_DIRECT_BLOCK; i += 4) {
        const fx_quad quad = fx_read(tile, mine.col % FX_TILE | i);
        FOR_QUAD(j) x[i + j] = quad[j];
    }

    vu32 codes[FX_DIRECT_BLOCK];
    fx_direct_scales scales = fx_round_directly(format, x, codes);
    if (fx_may_be_unencodable(x, FX_DIRECT_BLOCK)) {
        const vu32 culprit = as_u32(fx_unencodable(fx_direct_reach(format), x, FX_DIRECT_BLOCK));
        int first = 0;
        FX_UNROLL
        for (int i = FX_DIRECT_BLOCK - 1; i >= 0; i--) first = as_u32(x[i]) == culprit ? i : first;
        if (culprit) fx_report_fault(places.fault, mine.row * source.cols + mine.col + first);
        scales.d = nan_where(culprit, scales.d);
    }

    const fx_destination destination = fx_destination_of(places, mine.row);
    if (!destination.is_written) return;
    uint8_t *block = (uint8_t *)fx_locate(target, destination.row, FX_SCALING(JIT_TARGET)).data +
                     mine.col / FX_DIRECT_BLOCK * fx_formats[format].block_bytes;
    const int n_bytes = fx_direct_has_min(format) ? 4 : 2;
    store_bytes(block, {{narrow_pair(FX_float16, scales.d, scales.min)}}, n_bytes, n_bytes,
                JIT_TARGET_ALIGNMENT);
    store_codes(block + n_bytes, codes, fx_direct_bits(format));
}
