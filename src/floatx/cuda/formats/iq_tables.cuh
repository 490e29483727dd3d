/* The levels of IQ2_K, IQ3_K, IQ4_K and their kin, several codes to a look-up.
 *
 * An index holds two or four codes, and its entry their int8 levels, first code lowest. The second
 * half of each table has the lifted levels. One dp4a turns a quad's codes into an index, and the
 * result is ready for another against int8 activations. */
#ifndef FLOATX_CUDA_IQ_TABLES_CUH
#define FLOATX_CUDA_IQ_TABLES_CUH
#define FX_PACKED_IQ_TABLES

#include "lanes/lane.cuh"

#include "floatx/formats/gguf/levels.h"
#include "floatx/formats/unpacked.h"

template <typename Entry, int BITS> struct packed_table {
    static constexpr uint32_t CODES = sizeof(Entry), HALF = 1 << BITS * CODES;
    Entry entries[2 * HALF];

    __device__ constexpr packed_table(const int8_t *levels, int lift) : entries() {
        for (uint32_t index = 0; index < 2 * HALF; index++)
            for (uint32_t j = 0; j < CODES; j++) {
                const int level = levels[(index >> BITS * j) % (1 << BITS)];
                entries[index] |= (uint32_t)(uint8_t)(index < HALF ? level : level + lift) << 8 * j;
            }
    }

    /* `weights` has 1, 2^BITS and so on in the bytes of the codes that are wanted. */
    __device__ vu32 look_up(vu32 quad, vu32 weights, vu32 flag) const {
        return load_aligned<Entry>(entries + __dp4a(quad, weights, flag * HALF));
    }
};

FX_TABLE packed_table<uint32_t, 2> fx_iq2k_table(fx_iq2_levels, FX_IQ2_LIFT);
FX_TABLE packed_table<uint16_t, 3> fx_iq3k_table(fx_iq3_levels, FX_IQ3_LIFT);
FX_TABLE packed_table<uint16_t, 4> fx_iq4k_table(fx_iq4_levels, FX_IQ4_LIFT);

template <int BITS>
FX_INLINE vu32 look_up_pairs(const packed_table<uint16_t, BITS> &table, vu32 quad, vu32 flag) {
    const vu32 weights = 1 | 1 << (BITS + 8);
    return table.look_up(quad, weights, flag) | table.look_up(quad, weights << 16, flag) << 16;
}

FX_INLINE fx_unpacked iq2_levels(vf32 scale, vu32 quad, vu32 flag) {
    return signed_levels(scale, fx_iq2k_table.look_up(quad, 0x40100401, flag));
}
FX_INLINE fx_unpacked iq3_levels(vf32 scale, vu32 quad, vu32 flag) {
    return signed_levels(scale, look_up_pairs(fx_iq3k_table, quad, flag));
}
FX_INLINE fx_unpacked iq4_levels(vf32 scale, vu32 quad, vu32 flag) {
    return signed_levels(scale, look_up_pairs(fx_iq4k_table, quad, flag));
}

#endif
