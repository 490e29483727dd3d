/* Finds the scales that give a block the least weighted squared error.
 *
 * 1. Round each sub-block at many trial scales. Once its codes are fixed, its error is a parabola
 *    in the scale, a `fit`. Keep the few fits with the lowest vertices.
 * 2. Try block scales d. The parabolas tell what each would cost, with no more rounding of values.
 * 3. Round each sub-block at the scales d * s that lie nearest its fits, and keep the best s.
 *    With `n_neighbours` at 0, the parabola alone decides; that is for one fit and no minimum.
 * 4. Fit d to all of those codes by least squares, and round once more.
 *
 * Formats with a minimum do the same in two dimensions.
 *
 * With error feedback, d is guessed first. Each sub-block then takes steps 1 and 3 alone, and the
 * roundings of step 3 have the feedback in them. */
#include "encoder.h"

enum { MAX_KEPT = 8 };

#define LARGEST_F16 65504.0f
#define NO_FIT 0x1p127f /* above any error */

/* With the minimum moved by u and the scale by t, the error is
 *
 *     error + min_curvature * u^2 + curvature * (t - coupling * u)^2 */
typedef struct {
    fx_line line;
    vf32 error, curvature, min_curvature, coupling;
} fit;

typedef struct {
    fx_sub_block values;
    vf32 w, wx, wxx; /* sums */
    fx_extent extent;
    fit kept[MAX_KEPT];
} part;

typedef struct {
    vf32 d, dmin;
} block_scales;

/* ---- Small tools ---- */

FX_INLINE vf32 negative_where(vf32 x, vf32 sign) {
    return as_f32(as_u32(x) ^ (as_u32(sign) & 0x80000000));
}

/* a / b, where b is not negative and is zero only if a is. */
FX_INLINE vf32 quotient(vf32 a, vf32 b) { return a / maximum(b, splat(0x1p-100f)); }

/* Zeros come out positive. */
FX_INLINE vf32 nearest_f16(vf32 x) {
    return from_f16(to_f16(clamp(x, -LARGEST_F16, LARGEST_F16))) + 0;
}

/* Among the subnormal float16s, where small weights put d, rounding down could clip a whole block.
 */
FX_INLINE vf32 f16_no_smaller(vf32 x) {
    const vf32 half_step = choose(less(splat(0), absolute(x)), splat(0x1.0002p-25f), splat(0));
    return nearest_f16(x + negative_where(half_step, x));
}

FX_INLINE vf32 nearest_integer(fx_integers range, vf32 x) {
    const vf32 steps =
        (clamp(x, range.least, range.most) - (float)range.least) * (1.0f / range.step);
    return fmadd(steps + FX_ROUNDER - FX_ROUNDER, splat(range.step), splat(range.least));
}

FX_INLINE float far_end(fx_integers range) {
    return -range.least > range.most ? range.least : range.most;
}

FX_INLINE float trial_at(fx_trials trials, float share) {
    return trials.from + share * (trials.to - trials.from);
}

FX_INLINE float nth_trial(fx_trials trials, int t) {
    return trial_at(trials, (t + 0.5f) / trials.n);
}

/* A second coordinate. Steps of the golden ratio spread any number of pairs evenly over a square.
 */
FX_INLINE float nth_cotrial(fx_trials trials, int t) {
    return trial_at(trials, (uint16_t)(40503 * t + 32768) * 0x1p-16f);
}

FX_INLINE bool has_sub_scales(const fx_search *search) { return search->s.most > 1; }

FX_INLINE bool has_positive_scales(const fx_search *search) {
    return search->s.least > 0 && has_sub_scales(search);
}

FX_INLINE fx_sums round_part(const fx_search *search, const part *p, fx_line line, vu32 *codes) {
    return search->alphabet->round(search->alphabet, p->values, &line, codes);
}

FX_INLINE vf32 sum_of_residuals(const part *p, fx_line line, fx_sums sums) {
    return fmadd(-line.scale, sums.v, fmadd(p->w, line.min, p->wx));
}

/* ---- Weights ---- */

FX_INLINE vf32 greatest(const vf32 *x, int n) {
    vf32 most = x[0];
    for (int i = 1; i < n; i++) most = maximum(most, x[i]);
    return most;
}

/* Turns importance, whose greatest in the block is `most`, into weights. These have a floor, which
 * makes zeros count as equals and keeps the sums well conditioned. ggml also gives large values
 * more weight; with this search that does not improve GPT-2.
 *
 * Values that no float16 scale can reach become +0, so that nothing below underflows, and `minimum`
 * and `maximum` never meet two kinds of zero. */
FX_INLINE void open_part(part *p, vf32 *x, vf32 *w, int n, vf32 most) {
    const vf32 unit = inverse_or_zero(most);
    const vf32 least = choose(less(splat(0), unit), splat(0x1p-20f), splat(1));
    vf32 sum_w = splat(0), sum_wx = sum_w, sum_wxx = sum_w, low = splat(NO_FIT), high = -low;
    for (int i = 0; i < n; i++) {
        const vf32 value = choose(less(absolute(x[i]), splat(0x1p-30f)), splat(0), x[i]);
        const vf32 weight = maximum(choose(less(w[i], most), w[i] * unit, splat(1)), least);
        x[i] = value, w[i] = weight;
        sum_w += weight, sum_wx += weight * value;
        sum_wxx = fmadd(weight * value, value, sum_wxx);
        low = minimum(low, value), high = maximum(high, value);
    }
    p->values = (fx_sub_block){x, w, n, NULL};
    p->w = sum_w, p->wx = sum_wx, p->wxx = sum_wxx;
    p->extent = (fx_extent){choose(less(high, -low), low, high), low, high};
}

/* ---- 1. Fits ---- */

/* The largest magnitude, but one that hardly matters should not set the scale. A value counts for
 * half where its weighted square is `discount` times their mean. */
static vf32 discounted_extreme(const part *p, float discount) {
    const vf32 halfway = p->wxx * (discount / p->values.n);
    vf32 extreme = splat(0);
    for (int i = 0; i < p->values.n; i++) {
        const vf32 x = absolute(p->values.x[i]), square = p->values.w[i] * x * x;
        extreme = maximum(extreme, x * quotient(square, square + halfway));
    }
    return extreme;
}

/* Trial t sends the extreme value to `reach` times an end of the levels, so a reach above 1 clips.
 * The ends, and lifted and plain levels, take turns where they give different shapes. */
FX_INLINE fx_line trial_line(const fx_search *search, fx_extent extent, int t) {
    const fx_alphabet *a = search->alphabet;
    const bool lopsided = a->lowest + a->highest < -1;
    const float lift = t & 2 ? a->lift : 0,
                end = (lopsided && t & 1 ? a->highest : a->lowest) + lift;
    const vf32 scale = extent.extreme * (1 / (end * nth_trial(search->reach, t)));
    return (fx_line){has_positive_scales(search) ? absolute(scale) : scale, splat(lift), splat(0)};
}

/* The same with a minimum: each end of the range has a reach of its own, from the middle. */
FX_INLINE fx_line trial_line_with_min(const fx_search *search, fx_extent extent, int t) {
    const float half = search->alphabet->highest / 2;
    const float down = half * nth_trial(search->reach, t),
                up = half * nth_cotrial(search->reach, t);
    const vf32 scale = (extent.high - extent.low) * (1 / (down + up));
    return (fx_line){scale, splat(0), scale * (half - down) - extent.low};
}

FX_INLINE fit fit_scale(fx_line line, fx_sums sums) {
    const vf32 change = quotient(sums.rv, sums.vv);
    line.scale += change;
    return (fit){.line = line, .error = fmadd(-change, sums.rv, sums.rr), .curvature = sums.vv};
}

FX_INLINE fit fit_scale_and_min(const part *p, fx_line line, fx_sums sums) {
    const vf32 r = sum_of_residuals(p, line, sums), mean_r = r / p->w, mean_v = sums.v / p->w;
    const vf32 covariance = fmadd(-mean_v, r, sums.rv);
    /* Equal codes have no variance, and leave the scale free. */
    const vf32 variance = maximum(fmadd(-mean_v, sums.v, sums.vv), sums.vv * 0x1p-16f);
    const vf32 change = quotient(covariance, variance);
    line.scale += change;
    line.min += fmadd(change, mean_v, -mean_r);
    const vf32 coupling = quotient(sums.v, sums.vv);
    return (fit){line, sums.rr - change * covariance - r * mean_r, sums.vv,
                 maximum(fmadd(-coupling, sums.v, p->w), splat(0)), coupling};
}

/* As m has no sign, a fit that wants a negative minimum competes with what it gives at zero. */
FX_INLINE fit without_negative_min(fit f) {
    const vf32 moved = choose(less(f.line.min, splat(0)), -f.line.min, splat(0));
    f.line.min += moved;
    f.line.scale = fmadd(f.coupling, moved, f.line.scale);
    f.error = fmadd(f.min_curvature * moved, moved, f.error);
    return f;
}

/* Likewise where s has no sign. Levels that all lean away from small values can want that. */
FX_INLINE fit without_negative_scale(fit f) {
    const vf32 moved = choose(less(f.line.scale, splat(0)), -f.line.scale, splat(0));
    f.line.scale += moved;
    f.error = fmadd(f.curvature * moved, moved, f.error);
    return f;
}

FX_INLINE fit fit_near(const fx_search *search, const part *p, fx_line line) {
    if (search->alphabet->round_roughly) {
        const fx_products sums = search->alphabet->round_roughly(p->values, line.scale);
        line.scale = quotient(sums.xv, sums.vv);
        const vf32 error = fmadd(-line.scale, sums.xv, p->wxx);
        return (fit){.line = line, .error = error, .curvature = sums.vv};
    }
    const fx_sums sums = round_part(search, p, line, NULL);
    if (has_positive_scales(search)) return without_negative_scale(fit_scale(line, sums));
    if (!search->has_min) return fit_scale(line, sums);
    const fit f = fit_scale_and_min(p, line, sums);
    return has_sub_scales(search) ? without_negative_min(f) : f;
}

FX_INLINE void keep_better(fit *best, const fit *f) {
    const vmask better = less(f->error, best->error);
    best->line.scale = choose(better, f->line.scale, best->line.scale);
    best->line.lift = choose(better, f->line.lift, best->line.lift);
    best->line.min = choose(better, f->line.min, best->line.min);
    best->error = choose(better, f->error, best->error);
    best->curvature = choose(better, f->curvature, best->curvature);
    best->min_curvature = choose(better, f->min_curvature, best->min_curvature);
    best->coupling = choose(better, f->coupling, best->coupling);
}

/* Trials compete in `n_kept` heats, so that the winners differ. Returns the best of all. */
static fit find_fits(const fx_search *search, part *p) {
    fx_extent extent = p->extent;
    if (has_sub_scales(search)) /* m has no sign */
        extent.low = choose(less(extent.low, splat(0)), extent.low, splat(0));
    if (search->discount) extent.extreme = discounted_extreme(p, search->discount);

    for (int t = 0, heat = 0; t < search->reach.n; t++) {
        const fx_line line = search->has_min ? trial_line_with_min(search, extent, t)
                                             : trial_line(search, extent, t);
        const fit f = fit_near(search, p, line);
        if (t < search->n_kept)
            p->kept[heat] = f;
        else
            keep_better(&p->kept[heat], &f);
        if (++heat == search->n_kept) heat = 0;
    }
    fit best = p->kept[0];
    for (int k = 1; k < search->n_kept; k++) keep_better(&best, &p->kept[k]);
    return best;
}

/* ---- 2. The block's scales ---- */

/* The integers that come nearest to a fit, and the error that it foretells for them. */
typedef struct {
    vf32 s, m, error;
    vf32 wanted_s; /* before rounding */
} storable;

FX_INLINE storable storable_near(const fx_search *search, const fit *f, block_scales b,
                                 block_scales inverse) {
    vf32 m = splat(0), scale = f->line.scale, error = f->error;
    if (search->has_min) {
        m = nearest_integer(search->s, f->line.min * inverse.dmin);
        const vf32 moved = fmadd(b.dmin, m, -f->line.min);
        scale = fmadd(f->coupling, moved, scale);
        error = fmadd(f->min_curvature * moved, moved, error);
    }
    const vf32 wanted = scale * inverse.d, s = nearest_integer(search->s, wanted);
    const vf32 moved = fmadd(b.d, s, -scale);
    return (storable){s, m, fmadd(f->curvature * moved, moved, error), wanted};
}

FX_INLINE block_scales inverses(block_scales b) {
    return (block_scales){inverse_or_zero(b.d), inverse_or_zero(b.dmin)};
}

/* Tries `block_scale` times the d and dmin that just cover the `largest` scale and minimum. */
static block_scales find_block_scales(const fx_search *search, const part *parts, int n_parts,
                                      block_scales largest) {
    const float end = far_end(search->s);
    block_scales best = {0};
    vf32 least_error = splat(NO_FIT);
    for (int t = 0; t < search->block_scale.n; t++) {
        const block_scales b = {
            f16_no_smaller(largest.d * (nth_trial(search->block_scale, t) / end)),
            f16_no_smaller(largest.dmin * (nth_cotrial(search->block_scale, t) / end))};
        const block_scales inverse = inverses(b);
        vf32 total = splat(0);
        for (const part *p = parts; p < parts + n_parts; p++) {
            vf32 error = splat(NO_FIT);
            for (int k = 0; k < search->n_kept; k++)
                error = minimum(error, storable_near(search, &p->kept[k], b, inverse).error);
            total += error;
        }
        const vmask better = less(total, least_error);
        least_error = choose(better, total, least_error);
        best = (block_scales){choose(better, b.d, best.d), choose(better, b.dmin, best.dmin)};
    }
    return best;
}

/* ---- 3. The sub-blocks' integers ---- */

typedef struct {
    vf32 s, m, lift;
    fx_sums sums;
} choice;

FX_INLINE fx_line line_of(block_scales b, const choice *c) {
    return (fx_line){b.d * c->s, c->lift, b.dmin * c->m};
}

/* Takes the one fit at its word, and reads the sums off its parabola. */
static choice foretell_integers(const fx_search *search, const fit *f, block_scales b) {
    const storable near = storable_near(search, f, b, inverses(b));
    const vf32 rv = f->curvature * fmadd(-b.d, near.s, f->line.scale);
    return (choice){.s = near.s, .lift = f->line.lift, .sums = {.rv = rv, .vv = f->curvature}};
}

/* For each fit, tries the `n_neighbours` values of s that lie nearest. */
static choice choose_integers(const fx_search *search, const part *p, block_scales b) {
    const block_scales inverse = inverses(b);
    choice best = {.sums.rr = search->s.step == 1 ? p->wxx : splat(NO_FIT)}; /* s = 0, if allowed */
    for (const fit *f = p->kept; f < p->kept + search->n_kept; f++) {
        const storable near = storable_near(search, f, b, inverse);
        const vf32 step =
            choose(less(near.wanted_s, near.s), splat(-search->s.step), splat(search->s.step));
        for (int k = 0; k < search->n_neighbours; k++) {
            const float steps = k % 2 ? (k + 1) / 2 : -k / 2;
            choice c = {.s = nearest_integer(search->s, near.s + step * steps),
                        .m = near.m,
                        .lift = f->line.lift};
            c.sums = round_part(search, p, line_of(b, &c), NULL);

            const vmask better = less(c.sums.rr, best.sums.rr);
            best.s = choose(better, c.s, best.s);
            best.m = choose(better, c.m, best.m);
            best.lift = choose(better, c.lift, best.lift);
            best.sums.rr = choose(better, c.sums.rr, best.sums.rr);
            best.sums.rv = choose(better, c.sums.rv, best.sums.rv);
            best.sums.vv = choose(better, c.sums.vv, best.sums.vv);
            best.sums.v = choose(better, c.sums.v, best.sums.v);
        }
    }
    return best;
}

/* ---- 4. The block's scales again ---- */

/* Regresses the residuals r on p = s * v and on m. */
static block_scales refit(const part *parts, const choice *choices, int n_parts, block_scales b) {
    vf32 pp = splat(0), pm = pp, mm = pp, pr = pp, mr = pp;
    for (int j = 0; j < n_parts; j++) {
        const choice *c = &choices[j];
        pp = fmadd(c->s * c->s, c->sums.vv, pp);
        pm = fmadd(c->s * c->m, c->sums.v, pm);
        mm = fmadd(c->m * c->m, parts[j].w, mm);
        pr = fmadd(c->s, c->sums.rv, pr);
        mr = fmadd(c->m, sum_of_residuals(&parts[j], line_of(b, c), c->sums), mr);
    }
    const vf32 coupling = quotient(pm, mm);
    const vf32 variance = maximum(fmadd(-coupling, pm, pp), pp * 0x1p-10f);
    const vf32 d = nearest_f16(b.d + quotient(fmadd(-coupling, mr, pr), variance));
    return (block_scales){d, nearest_f16(b.dmin + fmadd(coupling, d - b.d, -quotient(mr, mm)))};
}

FX_INLINE block_scales larger(block_scales largest, fx_line line) {
    return (block_scales){
        choose(less(absolute(largest.d), absolute(line.scale)), line.scale, largest.d),
        choose(less(largest.dmin, line.min), line.min, largest.dmin)};
}

FX_INLINE fx_line in_f16(fx_line line) {
    return (fx_line){nearest_f16(line.scale), splat(0), nearest_f16(line.min)};
}

FX_INLINE void store_choice(const choice *c, int j, fx_fields *out) {
    out->s[j] = round_to_i32(c->s), out->m[j] = round_to_i32(c->m);
    out->lifted[j] = choose_u32(less(splat(0), c->lift), splat_u32(1), splat_u32(0));
}

void fx_search_block(const fx_search *search, int n, vf32 *x, vf32 *importance, fx_fields *out) {
    const vf32 most = greatest(importance, n);
    const int size = search->sub_block, n_parts = n / size;
    part parts[FX_MAX_SUB_BLOCKS];
    block_scales largest = {0};
    for (int j = 0; j < n_parts; j++) {
        part *p = &parts[j];
        open_part(p, x + j * size, importance + j * size, size, most);
        const fx_line line = find_fits(search, p).line;
        if (!has_sub_scales(search)) {
            const fx_line stored = in_f16(line);
            out->d = stored.scale, out->dmin = stored.min;
            round_part(search, p, stored, out->codes);
            return;
        }
        largest = larger(largest, line);
    }

    block_scales b = find_block_scales(search, parts, n_parts, largest);
    choice choices[FX_MAX_SUB_BLOCKS];
    for (int j = 0; j < n_parts; j++)
        choices[j] = search->n_neighbours ? choose_integers(search, &parts[j], b)
                                          : foretell_integers(search, parts[j].kept, b);
    b = refit(parts, choices, n_parts, b);

    for (int j = 0; j < n_parts; j++) {
        round_part(search, &parts[j], line_of(b, &choices[j]), out->codes + j * size);
        store_choice(&choices[j], j, out);
    }
    out->d = b.d, out->dmin = b.dmin;
}

/* ---- With error feedback ---- */

enum { ROUGH_TRIALS = 4 };
#define ROOM_TO_MOVE 1.08f

void fx_guess_block_scales(const fx_search *search, int n, vf32 *x, vf32 *importance,
                           fx_fields *out) {
    fx_search rough = *search;
    rough.reach.n = FX_MIN(search->reach.n, ROUGH_TRIALS), rough.n_kept = 1;
    const vf32 most = greatest(importance, n);
    block_scales largest = {0};
    for (int i = 0; i < n; i += search->sub_block) {
        part p;
        open_part(&p, x + i, importance + i, search->sub_block, most);
        largest = larger(largest, find_fits(&rough, &p).line);
    }
    out->d = f16_no_smaller(largest.d * (ROOM_TO_MOVE / far_end(search->s)));
    out->dmin = f16_no_smaller(largest.dmin * (ROOM_TO_MOVE / far_end(search->s)));
}

/* For a block that is one sub-block: the fit that rounds best. */
static fx_line choose_line(const fx_search *search, const part *p) {
    fit best = {.error = splat(NO_FIT)};
    for (int k = 0; k < search->n_kept; k++) {
        fit f = {.line = in_f16(p->kept[k].line)};
        f.error = round_part(search, p, f.line, NULL).rr;
        keep_better(&best, &f);
    }
    return best.line;
}

void fx_search_run(const fx_search *given, fx_run *run, vf32 *importance, int j, fx_fields *out,
                   vu32 *codes) {
    fx_search search = *given;
    /* Feedback makes each fit's error a fresh draw, so more are worth trying where that is cheap.
     */
    if (search.alphabet->together == 1) search.n_kept = FX_MIN(search.reach.n, MAX_KEPT);
    search.n_neighbours = FX_MAX(search.n_neighbours, 1);
    part p;
    open_part(&p, run->x, importance, run->n, greatest(importance, run->n));
    find_fits(&search, &p);
    p.values.coupling = &run->coupling;

    fx_line line;
    if (has_sub_scales(&search)) {
        const block_scales b = {out->d, out->dmin};
        const choice c = choose_integers(&search, &p, b);
        store_choice(&c, j, out);
        line = line_of(b, &c);
    } else {
        line = choose_line(&search, &p);
        out->d = line.scale, out->dmin = line.min;
    }
    round_part(&search, &p, line, codes);
}
