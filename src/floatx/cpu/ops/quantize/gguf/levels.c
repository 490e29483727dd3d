/* The alphabets in which each value has a code of its own. */
#include "encoder.h"

#include "floatx/formats/gguf/levels.h"

FX_INLINE vf32 aimed(fx_sub_block sub, int i) {
    return sub.coupling ? fx_aim(sub.coupling, i, sub.x[i]) : sub.x[i];
}

/* Tells the compiler so, which then makes a loop without the coupling. */
FX_INLINE fx_sub_block uncoupled(fx_sub_block sub) {
    return (fx_sub_block){sub.x, sub.w, sub.n, NULL};
}

/* ---- Consecutive integers. Codes count from the lowest. ---- */

FX_INLINE fx_sums round_to_integers(const fx_alphabet *alphabet, fx_sub_block sub,
                                    const fx_line *line, vu32 *codes) {
    const vf32 scale = line->scale, inverse = inverse_or_zero(scale), min = line->min;
    const vf32 lowest = splat(FX_ROUNDER + alphabet->lowest);
    const vf32 highest = splat(FX_ROUNDER + alphabet->highest);
    fx_sums sums = {0};
    for (int i = 0; i < sub.n; i++) {
        const vf32 x = aimed(sub, i) + min;
        const vf32 sum = minimum(maximum(fmadd(x, inverse, splat(FX_ROUNDER)), lowest), highest);
        const vf32 v = sum - FX_ROUNDER;
        if (sub.coupling) sub.coupling->errors[i] = fmadd(-scale, v, sub.x[i] + min);
        if (codes)
            codes[i] = as_u32(sum) - as_u32(lowest);
        else
            fx_add_value(&sums, sub.w[i], v, fmadd(-scale, v, x));
    }
    return sums;
}

static fx_sums round_evenly(const fx_alphabet *alphabet, fx_sub_block sub, const fx_line *line,
                            vu32 *codes) {
    if (sub.coupling) return round_to_integers(alphabet, sub, line, codes);
    return round_to_integers(alphabet, uncoupled(sub), line, codes);
}

const fx_alphabet FX_ALPHABET(two_bits) = {round_evenly, 1, 0, 3, 0, NULL};
const fx_alphabet FX_ALPHABET(four_bits) = {round_evenly, 1, 0, 15, 0, NULL};
const fx_alphabet FX_ALPHABET(five_bits) = {round_evenly, 1, 0, 31, 0, NULL};
const fx_alphabet FX_ALPHABET(signed_three_bits) = {round_evenly, 1, -4, 3, 0, NULL};
const fx_alphabet FX_ALPHABET(signed_four_bits) = {round_evenly, 1, -8, 7, 0, NULL};
const fx_alphabet FX_ALPHABET(signed_five_bits) = {round_evenly, 1, -16, 15, 0, NULL};
const fx_alphabet FX_ALPHABET(signed_six_bits) = {round_evenly, 1, -32, 31, 0, NULL};
/* Without -128, whose sign some dot products cannot flip. */
const fx_alphabet FX_ALPHABET(signed_eight_bits) = {round_evenly, 1, -127, 127, 0, NULL};

/* ---- Tables ----
 *
 * With t counted from `origin`, the curve centre + t * (slope + bend * |t|) takes the point between
 * levels k and k + 1 to within a half of k. Rounding it thus names two levels, of which one is the
 * nearest to t. */

typedef struct {
    const int8_t *levels;
    int n;
    float origin, centre, slope, bend;
} level_table;

FX_INLINE vf32 lookup(const float *table, int n, vu32 index) {
    vf32 found = lookup_f32(table, index);
    FX_UNROLL
    for (int first = 16; first < n; first += 16) {
        const vmask past = less_i32((vi32)splat_u32(first - 1), (vi32)(index & 255));
        found = choose(past, lookup_f32(table + first, index), found);
    }
    return found;
}

FX_INLINE fx_sums round_to_table(level_table table, fx_sub_block sub, const fx_line *line,
                                 vu32 *codes) {
    float levels[64] = {0}, between[64] = {0};
    FX_UNROLL
    for (int k = 0; k < table.n; k++) {
        levels[k] = table.levels[k] - table.origin;
        if (k) between[k - 1] = (levels[k - 1] + levels[k]) / 2;
    }

    const vf32 scale = line->scale, inverse = inverse_or_zero(scale);
    const vf32 lift = line->lift + table.origin;
    fx_sums sums = {0};
    for (int i = 0; i < sub.n; i++) {
        const vf32 x = aimed(sub, i), t = fmadd(x, inverse, -lift);
        const vf32 inside = clamp(t, between[0], between[table.n - 2]);
        const vf32 slope = table.bend
                               ? fmadd(splat(table.bend), absolute(inside), splat(table.slope))
                               : splat(table.slope);
        const vu32 k = as_u32(fmadd(inside, slope, splat(table.centre)) + FX_ROUNDER);
        const vu32 code = choose_u32(less(lookup(between, table.n, k), t), k + 1, k);
        const vf32 v = lookup(levels, table.n, code) + lift;
        if (sub.coupling) sub.coupling->errors[i] = fmadd(-scale, v, sub.x[i]);
        if (codes)
            codes[i] = code & 255;
        else
            fx_add_value(&sums, sub.w[i], v, fmadd(-scale, v, x));
    }
    return sums;
}

/* For IQ4's levels such a curve is good to a few hundredths, so it can name a level by itself. It
 * turns back at |t| = 195, beyond the reach of any trial. */
static fx_products round_roughly_to_iq4(fx_sub_block sub, vf32 scale) {
    float levels[16];
    FX_UNROLL
    for (int k = 0; k < 16; k++) levels[k] = fx_iq4_levels[k];

    const vf32 inverse = inverse_or_zero(scale);
    const vf32 slope = 0.08972f * inverse, bend = -0.00023f * inverse * absolute(inverse);
    fx_products sums = {0};
    for (int i = 0; i < sub.n; i++) {
        const vf32 x = sub.x[i];
        const vf32 place = fmadd(x, fmadd(bend, absolute(x), slope), splat(7.88f));
        const vf32 v = lookup_f32(levels, (vu32)round_to_i32(clamp(place, 0, 15)));
        const vf32 wv = sub.w[i] * v;
        sums.xv = fmadd(wv, x, sums.xv), sums.vv = fmadd(wv, v, sums.vv);
    }
    return sums;
}

#define ROUND_TO_TABLE(name, ...)                                                 \
    static fx_sums round_to_##name(const fx_alphabet *alphabet, fx_sub_block sub, \
                                   const fx_line *line, vu32 *codes) {            \
        (void)alphabet;                                                           \
        const level_table table = {fx_##name##_levels, __VA_ARGS__};              \
        if (sub.coupling) return round_to_table(table, sub, line, codes);         \
        return round_to_table(table, uncoupled(sub), line, codes);                \
    }

ROUND_TO_TABLE(iq2, 4, 0, 1.403f, 0.06452f, 0)
ROUND_TO_TABLE(iq3, 8, 0, 3.361f, 0.06944f, 0)
ROUND_TO_TABLE(iq4, 16, 0, 7.344f, 0.08985f, -0.0002316f)
ROUND_TO_TABLE(iq5, 32, 0, 15.42f, 0.179f, -0.0004368f)
ROUND_TO_TABLE(iq6, 64, -5, 30.63f, 0.3732f, -0.0009744f)

const fx_alphabet FX_ALPHABET(iq2) = {round_to_iq2, 1, -31, 17, FX_IQ2_LIFT, NULL};
const fx_alphabet FX_ALPHABET(iq3) = {round_to_iq3, 1, -63, 47, FX_IQ3_LIFT, NULL};
const fx_alphabet FX_ALPHABET(iq4) = {round_to_iq4, 1, -127, 113, FX_IQ4_LIFT, NULL};
const fx_alphabet FX_ALPHABET(iq4_without_lift) = {round_to_iq4, 1, -127,
                                                   113,          0, round_roughly_to_iq4};
const fx_alphabet FX_ALPHABET(iq5) = {round_to_iq5, 1, -126, 121, FX_IQ5_LIFT, NULL};
const fx_alphabet FX_ALPHABET(iq6) = {round_to_iq6, 1, -127, 121, FX_IQ6_LIFT, NULL};
