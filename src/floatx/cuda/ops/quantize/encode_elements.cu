/* Rounds values to the codes of an element format.
 *
 *     JIT_LANES                        how many threads share a tile
 *     JIT_SATURATE, JIT_THROUGH_BF16   as in fx_element_options
 *     JIT_CHECKS_SCALES                a scale that is zero or not finite is a fault
 *     JIT_TARGET_*                     the target's format, fx_scaling and alignment */
#include "tiles/places.cuh"
#include "tiles/reader.cuh"

#include "ops/quantize/stores.cuh"

/* Cut short, with the last bit set if that was inexact. Rounding this to a much narrower format
 * gives what rounding `wide` once would. */
FX_INLINE vf32 round_to_odd(double wide) {
    const float x = ptx::from_f64_toward_zero(wide);
    return as_f32(as_u32(x) | (ptx::to_f64(x) != wide));
}

/* What a plain cast starts from, where x was read from that column. A GPU's conversions drop the
 * sign of a NaN, which FP8 keeps. */
FX_INLINE vf32 to_cast(vf32 x, const uint8_t *row, uint64_t col) {
    if (JIT_FORMAT != FX_float16 && JIT_FORMAT != FX_float64) return x;
    const int size = fx_value_bits(JIT_FORMAT) / 8;
    if (is_nan(x)) return as_f32(FX_QUIET_NAN | load_u8(row + size * col + size - 1) >> 7 << 31);
    return JIT_FORMAT == FX_float64 ? round_to_odd(load_double(row + size * col)) : x;
}

/* Only set_rows leaves it to the kernel to check the scales that it is given. */
FX_INLINE bool is_usable(const fx_tile &scales, uint32_t i) {
    if (!JIT_CHECKS_SCALES) return true;
    const vf32 scale = load_scale(scales, fx_scale_index(scales, i));
    return is_finite(scale) && as_u32(absolute(scale));
}

FX_ROOMY_KERNEL(8)
encode_elements(FX_ARGUMENT fx_tensor source, FX_ARGUMENT fx_tensor target,
                FX_ARGUMENT fx_places places) {
    const fx_share mine = fx_my_share(source.cols, FX_TILE, JIT_LANES);
    if (mine.row >= (uint64_t)source.rows) return;
    const fx_tile tile = fx_seek(source, mine.row, mine.col);
    const fx_destination destination = fx_destination_of(places, mine.row);
    const fx_tile scales = fx_seek(target, destination.row, mine.col, FX_SCALING(JIT_TARGET));
    const bool is_cast = JIT_TARGET_SCALE == FX_ABSENT;
    const fx_format format = (fx_format)JIT_TARGET_FORMAT;

    uint32_t refused = FX_TILE;
#pragma unroll 4
    for (uint32_t i = mine.first; i < tile.n; i += 4 * JIT_LANES) {
        fx_quad x = fx_read(tile, i);
        if (is_cast)
            FOR_QUAD(j) x[j] = to_cast(x[j], tile.row, tile.col + fx_within(tile, i, j));
        fx_quad y = scaled_quad(scales, x, i);
        FOR_QUAD(j) {
            const uint32_t at = fx_within(tile, i, j);
            if (JIT_THROUGH_BF16) y[j] = round_to_bf16(y[j]);
            const bool is_bad = !is_cast && !(is_finite(x[j]) && is_usable(scales, at));
            if (is_bad || lacks_code(y[j], format, JIT_SATURATE)) refused = FX_MIN(refused, at);
        }
        if (destination.is_written)
            store_codes(scales.row, mine.col + i, y, tile.n - i, format, JIT_SATURATE,
                        JIT_TARGET_ALIGNMENT);
    }
    if (refused < FX_TILE)
        fx_report_fault(places.fault, mine.row * source.cols + mine.col + refused);
}
