/* Lays a row of x out in whole tiles, for the products. */
#include "job.h"
#include "simd/dot.h"
#include "tiles/reader.h"

FX_INLINE void open_row(fx_reader *reader, const fx_linear_job *job, int64_t row) {
    fx_open_reader(reader, job->x, FX_float32);
    fx_seek(reader, job->first_x_row + row, 0);
}

void FX_KERNEL(fx_lay_out_float32_row)(void *context, int64_t row) {
    const fx_linear_job *job = context;
    float (*tiles)[FX_TILE] = (float (*)[FX_TILE])fx_float32_x(job, row);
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

FX_INLINE void round_tile(const float *values, fx_int8_row x, int64_t first) {
    for (int64_t g = first; g < first + FX_GROUPS; g += 2, values += 2 * FX_GROUP)
        x.scale[g] = x.scale[g + 1] = round_block(values, x.codes + FX_GROUP * g);
    for (int64_t quad = 4 * first; quad < 4 * (first + FX_GROUPS); quad += FX_LANES) {
        const vi32 sums =
            dot_quads(splat_u32(0x01010101), false, load_u32(x.codes + 4 * quad), splat_u32(0));
        store_u32(x.excess + quad, (vu32)(sums * -128));
        store_f32(x.quad_sum + quad, to_f32(sums));
    }
    for (int64_t g = first; g < first + FX_GROUPS; g++) {
        const float *sums = x.quad_sum + 4 * g;
        x.sum[g] = ((sums[0] + sums[1]) + (sums[2] + sums[3])) * x.scale[g];
    }
}

void FX_KERNEL(fx_lay_out_int8_row)(void *context, int64_t row) {
    const fx_linear_job *job = context;
    const fx_int8_row x = fx_int8_x(job, row);
    fx_reader reader;
    open_row(&reader, job, row);
    for (int64_t t = 0; t < job->tiles_per_row; t++) {
        _Alignas(FX_LINE) float values[FX_TILE];
        fx_read_padded(&reader, values);
        round_tile(values, x, t * FX_GROUPS);
    }
    const int64_t n_groups = fx_padded_groups(job->x->cols, 4 * FX_LANES);
    for (int64_t from = 0, to = n_groups; from < FX_GROUPS; from++, to++) {
        memcpy(x.codes + FX_GROUP * to, x.codes + FX_GROUP * from, FX_GROUP);
        memcpy(x.excess + 4 * to, x.excess + 4 * from, 4 * sizeof *x.excess);
        memcpy(x.quad_sum + 4 * to, x.quad_sum + 4 * from, 4 * sizeof *x.quad_sum);
        x.scale[to] = x.scale[from], x.sum[to] = x.sum[from];
    }
}
