/* Finishes the sums of a chunk's rows. Adding up one vector's lanes takes as long as a short row's
 * products, so FX_LANES rows wait to be added up together. */
#ifndef FLOATX_LINEAR_TOTALS_H
#define FLOATX_LINEAR_TOTALS_H

#include "job.h"
#include "simd/transpose.h"

/* For one row of x. A chunk starts at a multiple of FX_LANES rows. */
typedef struct {
    vf32 waiting[FX_LANES];
} fx_totals;

FX_INLINE vf32 *fx_total_of(fx_totals *totals, int64_t row) {
    return &totals->waiting[(uint64_t)row % FX_LANES];
}

/* Says that a row's total is complete. Rows come in order. */
FX_INLINE void fx_finish_row(const fx_totals *totals, int64_t row, float *out) {
    if ((uint64_t)row % FX_LANES == FX_LANES - 1)
        store_f32(out + row - (FX_LANES - 1), sum_each(totals->waiting));
}

/* After the row before `end`. */
FX_INLINE void fx_finish_chunk(fx_totals *totals, int64_t end, float *out) {
    const int n = (uint64_t)end % FX_LANES;
    if (!n) return;
    for (int i = n; i < FX_LANES; i++) totals->waiting[i] = splat(0);
    const vf32 sums = sum_each(totals->waiting);
    memcpy(out + end - n, &sums, n * sizeof *out);
}

/* The lanes that hold the last of n >= 1 numbers, when they are loaded in whole vectors. */
FX_INLINE vmask fx_last_lanes(int n) {
    return less_i32((vi32)lane_numbers(), (vi32)splat_u32((n - 1u) % FX_LANES + 1));
}

#endif
