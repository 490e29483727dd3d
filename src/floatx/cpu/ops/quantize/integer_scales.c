/* Chooses the scales and biases of packed integers, by a library's rule or by a search.
 *
 * Each lane has a group of its own and never looks at another, so all ISAs add in the same order.
 */
#include <stdlib.h>

#include "source.h"

#include "floatx/encode/recipes.h"

typedef struct {
    vf32 scale, bias;
} grid;

/* FX_LANES groups. Value i of each is in vector i of `values`, and its weight likewise. */
typedef struct {
    float *values, *weights;
    int64_t run;
    float lowest, highest; /* levels */
    fx_format dtype;
    bool has_bias;
    vf32 least, greatest;
    vf32 unit; /* errors are multiplied by this, so that their squares stay in range */
} batch;

/* float16 bounds the bias. The other bound keeps MLX's quotients finite. */
FX_INLINE float largest_value(fx_format dtype) { return dtype == FX_float16 ? 65504 : 0x1p100f; }

FX_INLINE vf32 largest_magnitude(const batch *b) {
    return maximum(absolute(b->least), absolute(b->greatest));
}

/* In the dtype, with a scale that values can be divided by. */
FX_INLINE grid as_stored(const batch *b, grid g) {
    const float top = largest_value(b->dtype);
    const vf32 size = clamp(absolute(g.scale), b->dtype == FX_float16 ? 0x1p-24f : 0x1p-126f, top);
    const vf32 scale = as_f32(as_u32(size) | (as_u32(g.scale) & 0x80000000));
    return (grid){round_to_dtype(scale, b->dtype),
                  round_to_dtype(clamp(g.bias, -top, top), b->dtype)};
}

/* ---- The libraries' rules ---- */

/* The largest magnitude lies half a step beyond the highest level. */
static grid compressed_tensors_rule(const batch *b) {
    const vf32 amax = largest_magnitude(b);
    const float epsilon = b->dtype == FX_bfloat16  ? 0x1p-7f
                          : b->dtype == FX_float16 ? 0x1p-10f
                                                   : 0x1p-23f;
    return (grid){where_zero(amax, epsilon, amax / (b->highest + 0.5f)), splat(0)};
}

/* Level 0 is the extreme of greater magnitude, and the step is stretched to put zero on a level. */
static grid mlx_rule(const batch *b) {
    const vmask from_least = less(absolute(b->greatest), absolute(b->least));
    const vf32 size = maximum((b->greatest - b->least) / b->highest, splat(1e-7f));
    const vf32 anchor = choose(from_least, b->least, b->greatest);
    const vf32 step = choose(from_least, size, -size), steps = anchor / step;
    const vf32 whole = choose(less(absolute(steps), splat(0x1p23f)),
                              to_f32(round_to_i32(clamp(steps, -0x1p23f, 0x1p23f))), steps);
    const vmask is_near_zero = less(absolute(whole), splat(1));
    return (grid){choose(is_near_zero, step, anchor / whole),
                  choose(is_near_zero, splat(0), anchor)};
}

/* ---- The search ---- */

typedef struct {
    grid grid;
    vf32 error;
} candidate;

typedef struct {
    candidate best;     /* of the grids that were tried */
    candidate promised; /* of their fits, with the error that it has if no value changes level */
    vf32 total_weight;
} search;

FX_INLINE void keep_better(candidate *kept, grid g, vf32 error) {
    const vmask wins = less(error, kept->error);
    kept->grid.scale = choose(wins, g.scale, kept->grid.scale);
    kept->grid.bias = choose(wins, g.bias, kept->grid.bias);
    kept->error = choose(wins, error, kept->error);
}

/* Measures a grid as it would be stored, and fits another to the same levels by least squares. A
 * fit that is not determined has an error of NaN or infinity, or a wild scale, and is not kept. */
static void try_grid(const batch *b, search *s, grid g) {
    g = as_stored(b, g);
    const vf32 inverse = 1.0f / g.scale, step = g.scale * b->unit, zero = splat(0);
    const float lowest = b->lowest, highest = b->highest;
    vf32 rr = zero, r1 = zero, rq = zero, q1 = zero, qq = zero; /* r is a residual, q a level */
    for (int64_t i = 0; i < b->run * FX_LANES; i += FX_LANES) {
        const vf32 exact = (load_f32(b->values + i) - g.bias) * inverse;
        const vf32 q = to_f32(round_to_i32(clamp(exact, lowest, highest))), r = (exact - q) * step;
        const vf32 w = load_f32(b->weights + i), wr = w * r, wq = w * q;
        rr += wr * r, r1 += wr, rq += wr * q, q1 += wq, qq += wq * q;
    }
    keep_better(&s->best, g, rr);

    const vf32 mean = b->has_bias ? q1 / s->total_weight : zero;
    const vf32 stretch = (rq - mean * r1) / (qq - mean * q1);
    const vf32 shift = b->has_bias ? r1 / s->total_weight - mean * stretch : zero;
    const vf32 error = rr - stretch * rq - shift * r1;
    const vmask is_tame = less(absolute(stretch), absolute(step) * 0.5f);
    keep_better(&s->promised, (grid){g.scale + stretch / b->unit, g.bias + shift / b->unit},
                choose(is_tame, error, splat(__builtin_inff())));
}

/* Brings the weights to at most 1. Padding has a negative one, which becomes 0. Returns the sum. */
static vf32 normalise_weights(const batch *b) {
    vf32 greatest = splat(0), total = splat(0);
    for (int64_t i = 0; i < b->run * FX_LANES; i += FX_LANES)
        greatest = maximum(greatest, load_f32(b->weights + i));
    for (int64_t i = 0; i < b->run * FX_LANES; i += FX_LANES) {
        const vf32 given = load_f32(b->weights + i);
        vf32 w = where_zero(absolute(greatest), 1, maximum(given / greatest, splat(0x1p-20f)));
        w = choose(less(given, splat(0)), splat(0), w);
        store_f32(b->weights + i, w), total += w;
    }
    return total;
}

/* The rule comes first, so the result is never worse. The other starts leave the extremes some
 * steps beyond the end levels, which suits every width. */
static grid searched(batch *b, grid rule) {
    const candidate none = {as_stored(b, rule), splat(__builtin_inff())};
    search s = {none, none, normalise_weights(b)};
    b->unit = 1.0f / maximum(largest_magnitude(b), splat(0x1p-100f));
    try_grid(b, &s, rule);
    for (int i = 0; i < 16; i++) {
        if (b->has_bias) {
            const float below = 0.35f * (float)(i / 4), above = 0.35f * (float)(i % 4);
            const vf32 scale = (b->greatest - b->least) / (b->highest + below + above);
            try_grid(b, &s, (grid){scale, b->least + below * scale});
        } else {
            const float beyond = 0.2f * (float)(i - 3);
            const vf32 up = b->greatest / (b->highest + beyond);
            const vf32 down = b->least / (b->lowest - beyond);
            try_grid(b, &s, (grid){absolute(maximum(up, down)), splat(0)});
        }
    }
    for (int i = 0; i < 3; i++) try_grid(b, &s, s.promised.grid);
    return s.best.grid;
}

/* ---- From rows to batches ---- */

static void store_numbers(fx_operand numbers, int64_t first, int n, vf32 x) {
    const int size = fx_formats[numbers.format].block_bytes;
    uint8_t bytes[4 * FX_LANES];
    if (numbers.format == FX_float32)
        store_f32(bytes, x);
    else if (numbers.format == FX_float16)
        store_f16(bytes, x);
    else
        store_bf16_pair(bytes, x, x);
    memcpy((uint8_t *)numbers.data + first * size, bytes, (size_t)n * size);
}

/* The batch holds n groups, from number `first` on. */
static void choose_grids(const fx_encode_job *job, batch *b, int64_t first, int n) {
    b->least = b->greatest = load_f32(b->values);
    for (int64_t i = 0; i < b->run * FX_LANES; i += FX_LANES) {
        const vf32 x = load_f32(b->values + i);
        b->least = minimum(b->least, x), b->greatest = maximum(b->greatest, x);
    }
    b->least += 0.0f, b->greatest += 0.0f; /* as ISAs differ on which zero is the extreme */

    const grid rule = b->has_bias ? mlx_rule(b) : compressed_tensors_rule(b);
    const grid chosen = job->integers.searches ? searched(b, rule) : as_stored(b, rule);
    store_numbers(job->target->scale, first, n, chosen.scale);
    if (b->has_bias) store_numbers(job->target->bias, first, n, chosen.bias);
}

/* Reports the tile's first value that is not finite or is above the limit, if it has one. */
static bool require_within(const fx_source *s, float limit) {
    FOR_VECTORS(i, s->n) {
        const vi32 magnitude = (vi32)as_u32(absolute(load_f32(s->values + 4 * i)));
        const unsigned lanes = mask_bits(less_i32((vi32)as_u32(splat(limit)), magnitude));
        if (!lanes) continue;
        fx_report_fault(s->job->fault, fx_position(s) + i + __builtin_ctz(lanes));
        return false;
    }
    return true;
}

FX_INLINE void put_in_lane(const uint8_t *from, int n, float *lane) {
    for (int i = 0; i < n; i++) memcpy(lane + i * FX_LANES, from + 4 * i, 4);
}

static void choose_in_rows(const fx_encode_job *job, int64_t chunk, batch *b) {
    const fx_tensor *importance = job->integers.importance;
    int64_t first = chunk * job->chunk_rows * job->target->packing.n_groups, filled = 0;
    int lane = 0;
    float ones[FX_TILE];
    FOR_VECTORS(i, FX_TILE) store_f32(ones + i, splat(1));

    fx_source s;
    for (fx_open_source(&s, job, chunk); fx_next_values(&s);) {
        if (!require_within(&s, largest_value(b->dtype))) return;
        const uint8_t *weights =
            importance ? fx_locate_row(importance, s.row).data + 4 * s.col : (uint8_t *)ones;
        for (int i = 0; i < s.n;) {
            const int n = (int)FX_MIN(b->run - filled, s.n - i);
            put_in_lane(s.values + 4 * i, n, b->values + filled * FX_LANES + lane);
            if (job->integers.searches)
                put_in_lane(weights + 4 * i, n, b->weights + filled * FX_LANES + lane);
            i += n, filled += n;
            if (filled < b->run && s.col + i < s.end_col) continue;

            for (; filled < b->run; filled++) { /* a row's last group may be short */
                b->values[filled * FX_LANES + lane] = b->values[lane];
                b->weights[filled * FX_LANES + lane] = -1;
            }
            filled = 0;
            if (++lane == FX_LANES) choose_grids(job, b, first, lane), first += lane, lane = 0;
        }
    }
    if (lane) choose_grids(job, b, first, lane);
}

void FX_KERNEL(fx_integer_scales_chunk)(void *context, int64_t chunk) {
    const fx_encode_job *job = context;
    const fx_tensor *target = job->target;
    const int64_t run = FX_MIN(target->run, target->cols);
    float *memory = calloc((size_t)run, 2 * sizeof(vf32));
    if (!memory) {
        fx_report_fault(job->fault, FX_NO_MEMORY);
        return;
    }
    batch b = {
        .values = memory,
        .weights = memory + run * FX_LANES,
        .run = run,
        .lowest = (float)-target->packing.zero,
        .highest = (float)((1 << target->packing.bits) - 1 - target->packing.zero),
        .dtype = target->scale.format,
        .has_bias = target->bias.data,
    };
    choose_in_rows(job, chunk, &b);
    free(memory);
}
