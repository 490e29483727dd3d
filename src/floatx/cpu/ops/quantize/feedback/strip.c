/* Takes a strip of rows through error feedback (strip.h). */
#include "strip.h"

#include "simd/prefetch.h"

/* The product holds COLS by VECTORS sums in registers, and SLAB errors in the first cache. */
enum { COLS = FX_LANES == 8 ? 4 : 8, VECTORS = 3, SLAB = 96 };

typedef vf32 column[FX_STRIP_VECTORS];

typedef struct {
    fx_run run;
    column shifts[FX_MAX_RUN];
    column errors[]; /* in the order of rounding */
} workspace;

FX_INLINE void add_products(const float *const pull[COLS], const column *errors, int n, int v,
                            column *shifts) {
    vf32 sums[COLS][VECTORS];
    FX_UNROLL
    for (int k = 0; k < COLS * VECTORS; k++)
        sums[k / VECTORS][k % VECTORS] = shifts[k / VECTORS][v + k % VECTORS];
    for (int64_t i = 0; i < n; i++) {
        vf32 error[VECTORS];
        FX_UNROLL
        for (int k = 0; k < VECTORS; k++) {
            error[k] = errors[i][v + k];
            FX_KEEP_IN_REGISTER(error[k]);
        }
        FX_UNROLL
        for (int j = 0; j < COLS; j++) {
            const vf32 factor = splat(pull[j][i]);
            FX_UNROLL
            for (int k = 0; k < VECTORS; k++)
                sums[j][k] = multiply_add(factor, error[k], sums[j][k]);
        }
    }
    FX_UNROLL
    for (int k = 0; k < COLS * VECTORS; k++)
        shifts[k / VECTORS][v + k % VECTORS] = sums[k / VECTORS][k % VECTORS];
}

/* What the errors of all columns before `place` add to each of the next n. */
__attribute__((noinline)) static void find_shifts(const fx_feedback *f, int64_t place, int n,
                                                  int n_vectors, workspace *w) {
    memset(w->shifts, 0, sizeof w->shifts);
    for (int64_t first = 0; first < place; first += SLAB) {
        const int n_errors = (int)FX_MIN(place - first, SLAB);
        for (int j = 0; j < n; j += COLS) {
            const float *pull[COLS];
            for (int k = 0; k < COLS; k++) {
                pull[k] = f->pull + (place + FX_MIN(j + k, n - 1)) * f->cols + first;
                for (int at = 4 * SLAB; at < 8 * SLAB; at += FX_LINE) prefetch(pull[k], at, true);
            }
            for (int v = 0; v < n_vectors; v += VECTORS)
                add_products(pull, w->errors + first, n_errors, v, w->shifts + j);
        }
    }
}

static void take_run(const fx_feedback_job *job, workspace *w, fx_round_run *round, void *state) {
    const fx_feedback *f = &job->feedback;
    fx_run *run = &w->run;
    const int v = run->rows.vector;
    column *errors = w->errors + run->place;
    for (int j = 0; j < run->n; j++) {
        const vf32 value = fx_column(job->values, f->cols, run->rows, f->order[run->place + j]);
        run->x[j] = fx_aim(&run->coupling, j, value + w->shifts[j][v]);
        errors[j][v] = run->coupling.errors[j] = value - run->x[j];
    }
    round(state, run);
    for (int j = 0; j < run->n; j++) errors[j][v] += run->coupling.errors[j];
}

void fx_feed_back(const fx_feedback_job *job, int64_t strip, int length, fx_round_run *round,
                  void *state) {
    const fx_feedback *f = &job->feedback;
    uint8_t *room = calloc(sizeof(workspace) + f->cols * sizeof(column) + FX_SLACK, 1);
    if (!room) {
        fx_report_fault(job->fault, FX_NO_MEMORY);
        return;
    }
    workspace *w = fx_aligned(room);
    fx_run *run = &w->run;
    const int n_vectors = fx_strip_vectors(job, strip);
    run->coupling.stride = f->cols;
    for (run->place = 0; run->place < f->cols; run->place += length) {
        run->n = (int)FX_MIN(f->cols - run->place, length);
        run->coupling.pull = f->pull + run->place * (f->cols + 1);
        find_shifts(f, run->place, run->n, n_vectors, w);
        for (int v = 0; v < n_vectors; v++) {
            run->rows = fx_rows_of(job, strip, v);
            take_run(job, w, round, state);
        }
    }
    free(room);
}
