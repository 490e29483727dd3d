/* Encodes fused rows (floatx/formats/rowwise.h): one pass for a row's extremes, and one for its
 * codes.
 *
 *     JIT_LANES      how many threads share a row
 *     JIT_TARGET_*   the target's format and alignment */
#include "tiles/places.cuh"
#include "tiles/reader.cuh"

/* Calls visit(x, col) for this thread's quads of a row. */
template <typename F> FX_INLINE void for_my_quads(const fx_tensor &source, uint64_t row, F visit) {
    for (int64_t col = 0; col < source.cols; col += FX_TILE) {
        const fx_tile tile = fx_seek(source, row, col);
#pragma unroll 2
        for (uint32_t i = 4 * (threadIdx.x % JIT_LANES); i < tile.n; i += 4 * JIT_LANES)
            visit(fx_read(tile, i), col + i);
    }
}

FX_INLINE vf32 float_of_key(vi32 key) { return as_f32((vu32)rowwise_sort_key(key)); }

/* A row that cannot be encoded decodes to NaN. */
FX_ROOMY_KERNEL(8)
encode_rowwise(FX_ARGUMENT fx_tensor source, FX_ARGUMENT fx_tensor target,
               FX_ARGUMENT fx_places places) {
    const int format = JIT_TARGET_FORMAT;
    const int bits = fx_value_bits(format), number_bytes = rowwise_number_bytes(format);
    const uint64_t row = fx_thread() / JIT_LANES;
    const bool exists = row < (uint64_t)source.rows;

    vi32 low = 0x7FFFFFFF, high = ~low;
    if (exists)
        for_my_quads(source, row, [&](fx_quad x, int64_t) {
            FOR_QUAD(j) {
                const vi32 key = rowwise_sort_key((vi32)as_u32(x[j]));
                low = minimum_i32(low, key), high = maximum_i32(high, key);
            }
        });
    low = reduce(low, JIT_LANES, minimum_i32), high = reduce(high, JIT_LANES, maximum_i32);
    if (!exists) return;
    fx_rowwise_fit fit = rowwise_fit(float_of_key(low), float_of_key(high), format);

    if (!rowwise_fits(fit)) fx_report_fault(places.fault, row * source.cols);
    const fx_destination destination = fx_destination_of(places, row);
    if (!destination.is_written) return;
    uint8_t *out = (uint8_t *)fx_locate(target, destination.row, FX_SCALING(JIT_TARGET)).data;
    uint8_t *codes = out + rowwise_codes_at(format);
    for_my_quads(source, row, [&](fx_quad x, int64_t col) {
        vu32 word = 0;
        FOR_QUAD(j) word |= rowwise_code(x[j], fit.bias, fit.codes_per_unit, format) << bits * j;
        const int n_bytes = (int)FX_MIN(source.cols - col, 4) * bits / 8;
        store_bytes(codes + rowwise_offset(col, bits), {{word}}, n_bytes, bits / 2,
                    JIT_TARGET_ALIGNMENT);
    });

    if (threadIdx.x % JIT_LANES) return;
    fit.scale = nan_where(!rowwise_fits(fit), fit.scale);
    quad_of<vu32> numbers = {{as_u32(fit.scale), as_u32(fit.bias)}};
    if (number_bytes == 2) numbers[0] = narrow_pair(FX_float16, fit.scale, fit.bias);
    store_bytes(out + rowwise_scale_at(format, source.cols), numbers, 2 * number_bytes,
                2 * number_bytes, JIT_TARGET_ALIGNMENT);
}
