/* Error feedback: columns are rounded in turn, and each makes up for the errors of those before.
 *
 * Rows are independent, so each has a lane, and a strip of them shares each load of the `pull`
 * matrix (job.h). The strip takes its columns in runs. What earlier runs ask of a run is one matrix
 * product, which is most of the work. A format rounds the run, and leaves its errors.
 *
 *     strip.c     that loop
 *     levels.c    rounds to levels whose scales are given
 *     ../gguf/    rounds a sub-block of a GGUF type, and chooses its scales on the way */
#ifndef FLOATX_FEEDBACK_STRIP_H
#define FLOATX_FEEDBACK_STRIP_H

#include <stdlib.h>

#include "ops/quantize/job.h"
#include "simd/simd.h"

enum { FX_STRIP_VECTORS = FX_FEEDBACK_ROWS / FX_LANES, FX_MAX_RUN = 32 };

/* The feedback within a run. */
typedef struct {
    const float *pull; /* from the run's first column to itself */
    int64_t stride;
    vf32 errors[FX_MAX_RUN]; /* of the values so far: each less what it became */
} fx_coupling;

/* What to round in place of x, which is value j of the run. */
FX_INLINE vf32 fx_aim(const fx_coupling *c, int j, vf32 x) {
    const float *pull = c->pull + j * c->stride;
    vf32 odd = splat(0);
    for (int i = 0; i + 1 < j; i += 2) {
        x = multiply_add(splat(pull[i]), c->errors[i], x);
        odd = multiply_add(splat(pull[i + 1]), c->errors[i + 1], odd);
    }
    x += odd;
    return j % 2 ? multiply_add(splat(pull[j - 1]), c->errors[j - 1], x) : x;
}

/* The rows in one vector of a strip. Lanes past the matrix's end repeat its last row. */
typedef struct {
    int vector; /* in the strip */
    int64_t first;
    int n;
} fx_rows;

FX_INLINE int fx_strip_vectors(const fx_feedback_job *job, int64_t strip) {
    const int64_t left = job->rows - strip * FX_FEEDBACK_ROWS;
    return (int)FX_MIN(FX_CEIL_DIV(left, FX_LANES), FX_STRIP_VECTORS);
}

FX_INLINE fx_rows fx_rows_of(const fx_feedback_job *job, int64_t strip, int vector) {
    const int64_t first = strip * FX_FEEDBACK_ROWS + vector * FX_LANES;
    return (fx_rows){vector, first, (int)FX_MIN(job->rows - first, FX_LANES)};
}

/* From a matrix of `cols` columns. */
FX_INLINE vf32 fx_column(const float *matrix, int64_t cols, fx_rows rows, int64_t col) {
    const vu32 row = (vu32)minimum_i32((vi32)lane_numbers(), (vi32)splat_u32(rows.n - 1));
    const uint32_t *first = (const uint32_t *)matrix + rows.first * cols + col;
    return as_f32(gather_u32(first, row * (uint32_t)cols));
}

typedef struct {
    fx_rows rows;
    int64_t place; /* of its first column, in the order of rounding */
    int n;
    vf32 x[FX_MAX_RUN]; /* what its values would best be, if they needed no rounding */
    fx_coupling coupling;
} fx_run;

/* Rounds the values in turn, each as fx_aim says, and leaves their errors in the coupling. */
typedef void fx_round_run(void *state, fx_run *run);

/* Takes a strip through all its columns, in runs of `length`. */
#define fx_feed_back FX_KERNEL(fx_feed_back)
void fx_feed_back(const fx_feedback_job *job, int64_t strip, int length, fx_round_run *round,
                  void *state);

/* Memory from malloc, of FX_SLACK more than is needed, made fit for vectors. */
enum { FX_SLACK = 64 };
FX_INLINE void *fx_aligned(uint8_t *room) { return room + -(uintptr_t)room % FX_SLACK; }

#endif
