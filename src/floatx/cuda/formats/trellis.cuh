/* Reads the trellis formats.
 *
 *     JIT_ROTATED   in their rotated domain */
#ifndef FLOATX_CUDA_TRELLIS_CUH
#define FLOATX_CUDA_TRELLIS_CUH

#include "formats/rotation.cuh"
#include "tiles/tile.cuh"

FX_INLINE fx_quad read_trellis(const fx_tile &tile, uint32_t i) {
    const int k = fx_value_bits(JIT_FORMAT);
    const float *levels = (const float *)tile.tensor->side[FX_TCQ_LEVELS];
    const uint8_t *block =
        tile.row + (tile.col / FX_TCQ_GROUP + i / FX_TCQ_GROUP) * FX_TCQ_BYTES(k);
    /* The quad's four states, 4k + 6 bits, lie in the two halfwords where the first begins. */
    const uint32_t bit = i % FX_TCQ_GROUP * k;
    const uint8_t *pair = block + FX_TCQ_STRING + bit / 16 * 2;
    const vu32 states = (load_u16(pair) | load_u16(pair + 2) << 16) >> bit % 16;
    const vf32 d = load_f16(block);
    fx_quad z;
    FOR_QUAD(j) z[j] = load_aligned<float>(levels + (states >> k * j) % FX_TCQ_STATES(k)) * d;
    if (!JIT_ROTATED) unrotate(z);
    return z;
}

#endif
