/* Error feedback for integers and small floats, whose scales have been chosen already. */
#include "strip.h"

#include "floatx/encode/rounding.h"

/* Adding a number whose last place is one step, and taking it away, does the rounding. */
FX_INLINE vf32 nearest_level(const fx_levels *levels, vf32 x) {
    x = clamp(x, levels->lowest, levels->highest);
    const vf32 step =
        maximum(as_f32(as_u32(x) & 0x7F800000) * levels->precision, splat(levels->step));
    const vf32 rounder = step * 0x1.8p23f;
    return x + rounder - rounder;
}

static void round_run(void *state, fx_run *run) {
    const fx_feedback_job *job = state;
    const fx_levels *levels = job->levels;
    const int64_t cols = job->feedback.cols, n_groups = FX_CEIL_DIV(cols, levels->group);
    for (int j = 0; j < run->n; j++) {
        const int64_t col = job->feedback.order[run->place + j], group = col / levels->group;
        const vf32 scale = fx_column(levels->scales, n_groups, run->rows, group);
        const vf32 bias =
            levels->biases ? fx_column(levels->biases, n_groups, run->rows, group) : splat(0);
        const vf32 wanted = (fx_aim(&run->coupling, j, run->x[j]) - bias) / scale;
        const vf32 level = nearest_level(levels, choose(is_nan(wanted), splat(0), wanted));
        run->coupling.errors[j] = run->x[j] - multiply_add(level, scale, bias);

        float lanes[FX_LANES];
        store_f32(lanes, level);
        for (int l = 0; l < run->rows.n; l++)
            job->out[(run->rows.first + l) * cols + col] = lanes[l];
    }
}

void FX_KERNEL(fx_feed_levels_chunk)(void *context, int64_t strip) {
    fx_feed_back(context, strip, FX_MAX_RUN, round_run, context);
}
