/* Tile functions of the trellis formats. */
#include "reader.h"
#include "tcq_group.h"

/* The states of the i-th vector of a block. */
FX_INLINE vu32 load_states(const uint8_t *block, int k, int i) {
#if FX_LANES == 1
    return fx_tcq_state(block, k, i);
#else
    const int start = FX_MIN(FX_TCQ_STRING + k * i * FX_LANES / 8, FX_TCQ_BYTES(k) - 16);
    const vu32 bit = (lane_numbers() + i * FX_LANES) * k + 8 * (FX_TCQ_STRING - start);
    const vu32 pairs = shuffle_windows(load_window(block + start), bit / 8 * 0x0101 + 0x0100);
    return pairs >> bit % 8 & (FX_TCQ_STATES(k) - 1);
#endif
}

FX_INLINE void decode_groups(fx_reader *reader, int n, float *out, int k) {
    const uint32_t *levels = reader->tensor->side[FX_TCQ_LEVELS];
    const bool rotated = reader->tensor->parameter[FX_TCQ_ROTATED];
    const uint8_t *block = reader->row + (uint64_t)reader->col / FX_TCQ_GROUP * FX_TCQ_BYTES(k);
    fx_prefetch(reader, block, FX_TILE / FX_TCQ_GROUP * FX_TCQ_BYTES(k));

    for (int first = 0; first < n; first += FX_TCQ_GROUP, block += FX_TCQ_BYTES(k)) {
        const vf32 d = from_f16(splat_u32(block[0] | block[1] << 8));
        vf32 v[GROUP_VECTORS];
        FOR_VECTORS(i, GROUP_VECTORS)
            v[i] = as_f32(gather_u32(levels, load_states(block, k, i))) * d;
        if (!rotated) unrotate(v);
        store_group(out + first, v);
    }
}

void FX_KERNEL(fx_decode_tcq3)(fx_reader *reader, int n, float *out) {
    decode_groups(reader, n, out, 3);
}

void FX_KERNEL(fx_decode_tcq2)(fx_reader *reader, int n, float *out) {
    decode_groups(reader, n, out, 2);
}
