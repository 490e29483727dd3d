/* Lays a row of x out in whole tiles, for the products. */
#include "activations.h"

#include "simd/dot.h"

void FX_KERNEL(fx_lay_out_float32_row)(void *context, int64_t row) {
    const fx_linear_job *job = context;
    float (*tiles)[FX_TILE] = (float (*)[FX_TILE])fx_float32_x(job, row);
    fx_reader reader;
    fx_open_x_row(&reader, job, row);
    for (int64_t t = 0; t < job->tiles_per_row; t++) fx_read_padded(&reader, tiles[t]);
}

FX_INLINE void round_tile(const float *values, fx_int8_row x, int64_t first) {
    for (int64_t g = first; g < first + FX_GROUPS; g += 2, values += 2 * FX_GROUP)
        x.scale[g] = x.scale[g + 1] = fx_round_block(values, x.codes + FX_GROUP * g);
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
    fx_open_x_row(&reader, job, row);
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
