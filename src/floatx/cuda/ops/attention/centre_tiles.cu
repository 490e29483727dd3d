/* Scales each tile of a cache by a power of two and takes out its mean, with the roundings of
 * _ops/attention/tiles.py. A warp takes a tile, and a lane a quad of channels. */
#include "ops/attention/work.cuh"
#include "tiles/reader.cuh"

FX_KERNEL centre_tiles(FX_ARGUMENT fx_tensor tokens, int64_t peak_bits, int64_t least_exponent,
                       fx_aligned_quad *out, uint16_t *centres) {
    const uint64_t tile = fx_warp(), size = tokens.cols;
    if (tile * FX_TOKEN_TILE >= (uint64_t)tokens.rows) return;
    const fx_line rows = fx_line_from(tokens, tile * FX_TOKEN_TILE);
    const auto for_each_token = [&](uint64_t channel, auto visit) {
#pragma unroll 8
        for (uint32_t t = 0; t < FX_TOKEN_TILE; t++)
            visit(t, fx_read_along(tokens, rows, t, channel));
    };

    vi32 peak = 0;
    for (uint64_t channel = 4 * fx_lane(); channel < size; channel += 4 * FX_WARP)
        for_each_token(channel, [&](uint32_t, fx_quad x) {
            FOR_QUAD(j) peak = maximum_i32(peak, (vi32)as_u32(absolute(x[j])));
        });
    peak = reduce(peak, FX_WARP, maximum_i32);
    const vi32 exponent = FX_MAX((peak ? (peak >> 23) - 126 : 0) - peak_bits, least_exponent);
    const vf32 factor = fx_power_of_two(-exponent);
    centres += tile * (size + 1);
    if (fx_lane() == 0) centres[size] = (uint16_t)to_f16(to_f32(exponent));

    for (uint64_t channel = 4 * fx_lane(); channel < size; channel += 4 * FX_WARP) {
        fx_quad mean = same_four(0.0f);
        for_each_token(channel, [&](uint32_t, fx_quad x) {
            FOR_QUAD(j) mean[j] = mean[j] + x[j] * factor;
        });
        FOR_QUAD(j) {
            const vu32 half = to_f16(mean[j] * (1.0f / FX_TOKEN_TILE));
            centres[channel + j] = (uint16_t)half, mean[j] = from_f16(half);
        }
        for_each_token(channel, [&](uint32_t t, fx_quad x) {
            FOR_QUAD(j) x[j] = x[j] * factor - mean[j];
            out[((tile * FX_TOKEN_TILE + t) * size + channel) / 4] = {x};
        });
    }
}
