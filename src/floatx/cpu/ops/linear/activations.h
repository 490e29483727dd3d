/* What the layouts of x share. */
#ifndef FLOATX_LINEAR_ACTIVATIONS_H
#define FLOATX_LINEAR_ACTIVATIONS_H

#include "job.h"
#include "tiles/reader.h"

FX_INLINE void fx_open_x_row(fx_reader *reader, const fx_linear_job *job, int64_t row) {
    fx_open_reader(reader, job->x, FX_float32);
    fx_seek(reader, job->first_x_row + row, 0);
}

/* Rounds 32 values to codes and returns their scale, which is NaN if any is not finite. */
FX_INLINE float fx_round_block(const float *x, int8_t *codes) {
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

#endif
