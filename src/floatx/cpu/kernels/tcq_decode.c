/* Tile functions of the trellis formats.
 *
 * Gathers are slow on most CPUs, and a codebook is too large for shuffles. But two neighbouring
 * states span only 2k + 6 bits, so one plain load from a table of pairs fetches both levels. */
#include "reader.h"
#include "tcq_group.h"

/* C[s[t]] for the 16 values from `first` on. Their states lie within one 64-bit word. */
FX_INLINE void load_levels(const uint8_t *block, int k, const double *pairs, int first, vf32 *v) {
    const int byte = FX_TCQ_STRING + k * first / 8, start = FX_MIN(byte, FX_TCQ_BYTES(k) - 8);
    uint64_t word;
    memcpy(&word, block + start, 8);
    size_t index[8];
    FX_UNROLL
    for (int i = 0; i < 8; i++)
        index[i] = word >> (8 * (byte - start) + 2 * k * i) & ((FX_TCQ_STATES(k) << k) - 1);
#if FX_LANES == 1
    for (int i = 0; i < 8; i++) memcpy(v + 2 * i, pairs + index[i], 8);
#else
    FX_UNROLL
    for (int i = 0; i < 16 / FX_LANES; i++) v[i] = load_pairs(pairs, index + i * FX_LANES / 2);
#endif
}

FX_INLINE void decode_groups(fx_reader *reader, int n, float *out, int k) {
    const double *pairs = reader->tensor->side[FX_TCQ_PAIRS];
    const bool rotated = reader->tensor->parameter[FX_TCQ_ROTATED];
    const uint8_t *block = reader->row + (uint64_t)reader->col / FX_TCQ_GROUP * FX_TCQ_BYTES(k);
    fx_prefetch(reader, block, FX_TILE / FX_TCQ_GROUP * FX_TCQ_BYTES(k));

    for (const float *end = out + n; out < end; out += FX_TCQ_GROUP, block += FX_TCQ_BYTES(k)) {
        vf32 v[GROUP_VECTORS];
        FX_UNROLL
        for (int t = 0; t < FX_TCQ_GROUP; t += 16)
            load_levels(block, k, pairs, t, v + t / FX_LANES);
        const float d = first_lane(load_f16(block));
        FX_UNROLL
        for (int i = 0; i < GROUP_VECTORS; i++) v[i] *= d;
        if (!rotated) unrotate(v);
        store_group(out, v);
    }
}

void FX_KERNEL(fx_decode_tcq3)(fx_reader *reader, int n, float *out) {
    decode_groups(reader, n, out, 3);
}

void FX_KERNEL(fx_decode_tcq2)(fx_reader *reader, int n, float *out) {
    decode_groups(reader, n, out, 2);
}
