/* Lays a row of x out in whole tiles, for the products. */
#include "linear.h"
#include "reader.h"

FX_INLINE void open_row(fx_reader *reader, const fx_linear_job *job, int64_t row) {
    fx_open_reader(reader, job->x, FX_float32);
    fx_seek(reader, job->first_x_row + row, 0);
}

void FX_KERNEL(fx_lay_out_float32_row)(void *context, int64_t row) {
    const fx_linear_job *job = context;
    float (*tiles)[FX_TILE] = (float (*)[FX_TILE])job->tiles + row * job->tiles_per_row;
    fx_reader reader;
    open_row(&reader, job, row);
    for (int64_t t = 0; t < job->tiles_per_row; t++) fx_read_padded(&reader, tiles[t]);
}

/* Rounds 32 values to codes and returns their scale, which is NaN if any is not finite. */
FX_INLINE float round_block(const float *x, int8_t *codes) {
    vf32 peak = splat(0), zero_if_finite = splat(0);
    for (int i = 0; i < 32; i += FX_LANES) {
        peak = maximum(peak, absolute(load_f32(x + i)));
        zero_if_finite = fmadd(load_f32(x + i), splat(0), zero_if_finite);
    }
    const bool finite = !mask_bits(is_nan(zero_if_finite));
    const float largest = finite ? greatest_of_lanes(peak) : __builtin_nanf("");
    if (largest > 0) { /* divided, as the reciprocal of a tiny number overflows */
        for (int i = 0; i < 32; i += FX_LANES)
            store_u8(codes + i, (vu32)round_to_i32(load_f32(x + i) / largest * 127.0f) & 255);
    } else {
        memset(codes, 0, 32);
    }
    return largest / 127;
}

FX_INLINE void round_tile(const float *x, fx_int8_tile *tile) {
    for (int g = 0; g < FX_TILE / 16; g += 2)
        tile->scale[g] = tile->scale[g + 1] = round_block(x + 16 * g, tile->codes + 16 * g);
    for (int i = 0; i < FX_TILE / 4; i += FX_LANES) {
        const vu32 raised = load_u32(tile->codes + 4 * i) ^ 0x80808080;
        const vu32 sum = sum_bytes(raised) - 4 * 128;
        store_u32(tile->excess + i, -(sum << 7));
    }
    for (int g = 0; g < FX_TILE / 16; g++) {
        const int32_t *excess = tile->excess + 4 * g;
        tile->sum[g] =
            (float)(excess[0] + excess[1] + excess[2] + excess[3]) / -128 * tile->scale[g];
    }
}

void FX_KERNEL(fx_lay_out_int8_row)(void *context, int64_t row) {
    const fx_linear_job *job = context;
    fx_int8_tile *tiles = (fx_int8_tile *)job->tiles + row * job->tiles_per_row;
    fx_reader reader;
    open_row(&reader, job, row);
    for (int64_t t = 0; t < job->tiles_per_row; t++) {
        _Alignas(64) float x[FX_TILE];
        fx_read_padded(&reader, x);
        round_tile(x, &tiles[t]);
    }
}
