/* Computes scales and codes in one launch, where a block lies within a row. It gives the bits of
 * block_maxima, compute_scales and encode_elements in turn, and reads memory once: its second pass
 * over a block finds that in the cache. The position of a fault means nothing.
 *
 *     JIT_LANES                        how many threads share a block
 *     JIT_RULE                         an fx_scale_rule
 *     JIT_MULTIPLIES, JIT_THROUGH_BF16 as in the recipe, whose minimum is the target's bias if any
 *     JIT_TARGET_*                     the target's format, fx_scaling and alignment */
#include "tiles/reader.cuh"

#include "ops/quantize/stores.cuh"
#include "tiles/places.cuh"

FX_ROOMY_KERNEL(8)
encode_blocks(FX_ARGUMENT fx_tensor source, FX_ARGUMENT fx_tensor target,
              FX_ARGUMENT fx_places places) {
    const bool has_bias = JIT_TARGET_BIAS != FX_ABSENT;
    const uint32_t run = JIT_TARGET_RUN ? JIT_TARGET_RUN : FX_MIN(target.run, target.cols);
    const fx_share mine = fx_my_share(source.cols, run, JIT_LANES);
    const bool exists = mine.row < (uint64_t)source.rows;
    const uint32_t n = exists ? FX_MIN(source.cols - mine.col, run) : 0;
    const fx_row from = fx_locate(source, exists ? mine.row : 0);
    const auto read = [&](uint32_t i) { return fx_read_in(source, from, mine.row, mine.col + i); };

    vf32 high = -infinity(), negated = high;
    bool is_good = true;
#pragma unroll 4
    for (uint32_t i = mine.first; i < n; i += 4 * JIT_LANES) {
        const fx_quad x = read(i);
        FOR_QUAD(j) {
            is_good &= is_finite(x[j]);
            high = maximum(high, measured(x[j], has_bias ? FX_OF_VALUES : FX_OF_MAGNITUDES));
            negated = maximum(negated, measured(x[j], FX_OF_NEGATED));
        }
    }
    high = greatest_over(high, JIT_LANES);
    if (has_bias) negated = greatest_over(negated, JIT_LANES), high = high + negated;
    if (!exists) return;

    const fx_format format = (fx_format)JIT_TARGET_FORMAT;
    const vf32 global =
        JIT_TARGET_GLOBAL_SCALE == FX_ABSENT ? 1.0f : load_aligned<float>(target.global_scale.data);
    const fx_block_scale scale = block_scale((fx_scale_rule)JIT_RULE, high, format, global);
    is_good &= is_finite(high) && less(0x1p-117f, global) && less(global, 0x1p117f);
    if (!is_good) fx_report_fault(places.fault, 0);
    const fx_destination destination = fx_destination_of(places, mine.row);
    if (!destination.is_written) return;

    const fx_row to = fx_locate(target, destination.row, FX_SCALING(JIT_TARGET));
#pragma unroll 4
    for (uint32_t i = mine.first; i < n; i += 4 * JIT_LANES) {
        fx_quad y = read(i);
        FOR_QUAD(j) {
            if (has_bias) y[j] = y[j] - -negated;
            y[j] = JIT_MULTIPLIES ? y[j] * scale.factor : y[j] / scale.factor;
            if (JIT_THROUGH_BF16) y[j] = round_to_bf16(y[j]);
        }
        store_codes(to.data, mine.col + i, y, n - i, format, true, JIT_TARGET_ALIGNMENT);
    }
    if (mine.first) return;
    const int64_t index = to.first_scale + mine.col / run;
    store_scale(target.scale.data, index, scale.stored, JIT_TARGET_SCALE);
    if (has_bias) store_scale(target.bias.data, index, -negated, FX_float32);
}
