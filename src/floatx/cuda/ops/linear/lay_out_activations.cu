/* Writes x as float32 for `linear`, and with JIT_INT8 also rounded to 8 bits, as on the CPU. A warp
 * takes 128 values. */
#include "ops/linear/activations.cuh"

FX_KERNEL lay_out_activations(FX_ARGUMENT fx_tensor source, float *values, uint32_t *codes,
                              fx_int8_summary *summaries) {
    const fx_share mine = fx_my_share(source.cols, 4 * FX_WARP, FX_WARP);
    if (mine.row >= (uint64_t)source.rows) return;
    const uint64_t cols = source.cols, col = mine.col + mine.first;
    const uint64_t at = mine.row * fx_padded(cols) + col;
    const bool is_stored = col < fx_padded(cols);

    fx_quad x = col < cols ? fx_read_at(source, mine.row, col) : same_four(0.0f);
    FOR_QUAD(j) x[j] = choose(col + j < cols, x[j], 0.0f);
    if (is_stored) store_quad((uint8_t *)(values + at), x, 4, FX_float32, 16);
    if (!JIT_INT8) return;

    /* As integers, NaN and infinity are larger than every number. */
    vi32 peak = 0;
    FOR_QUAD(j) peak = maximum_i32(peak, (vi32)as_u32(absolute(x[j])));
    const vf32 largest = as_f32(reduce(peak, FX_INT8_BLOCK / 4, maximum_i32));
    vu32 word = 0;
    if (is_finite(largest) &&
        as_u32(largest)) /* divided, as a tiny number's reciprocal overflows */
        FOR_QUAD(j) word |= (vu32)(uint8_t)round_to_i32(x[j] / largest * 127.0f) << 8 * j;
    const vi32 sum =
        reduce(__dp4a((vi32)word, 0x01010101, 0), 4, [](vi32 a, vi32 b) { return a + b; });
    if (!is_stored) return;
    codes[at / 4] = word;
    if (at % 16 == 0)
        summaries[at / 16] = {nan_where(!is_finite(largest), largest / 127.0f).raw, (float)sum};
}
