/* The exponential and its kin, to about 2e-7 of the result, in lanes (which must be included
 * first). NaN stays NaN. */
#ifndef FLOATX_EXP_H
#define FLOATX_EXP_H

/* Below this, exp counts as 0. That keeps subnormals, which are slow, out of later products. */
#define FX_LEAST_EXPONENT -60.0f

/* e^x = power * (1 + rest), for x from FX_LEAST_EXPONENT to 0. */
typedef struct {
    vf32 power, rest;
} fx_exponential;

FX_INLINE fx_exponential split_exponential(vf32 x) {
    /* Floats near 1.5 * 2^23 are integers, so the sum's low bits are the power's exponent field. */
    const float rounder = 0x1.8p23f + 127;
    const vf32 field = multiply_add(x, splat(1.44269504f), splat(rounder)), n = field - rounder;
    const vf32 r = multiply_add(n, splat(2.12194440e-4f), multiply_add(n, splat(-0.693359375f), x));
    vf32 series = splat(1.0f / 720);
    series = multiply_add(series, r, splat(1.0f / 120));
    series = multiply_add(series, r, splat(1.0f / 24));
    series = multiply_add(series, r, splat(1.0f / 6));
    series = multiply_add(series, r, splat(1.0f / 2));
    const fx_exponential e = {as_f32(as_u32(field) << 23), multiply_add(series, r * r, r)};
    return e;
}

/* For x <= 0. */
FX_INLINE vf32 exponential(vf32 x) {
    const fx_exponential e = split_exponential(x);
    return choose(less(x, splat(FX_LEAST_EXPONENT)), splat(0),
                  multiply_add(e.rest, e.power, e.power));
}

FX_INLINE vf32 hyperbolic_tangent(vf32 x) {
    const vf32 twice = absolute(x) * -2.0f, least = splat(FX_LEAST_EXPONENT);
    const fx_exponential e = split_exponential(choose(less(twice, least), least, twice));
    const vf32 less_one = multiply_add(e.rest, e.power, e.power - 1.0f);
    return as_f32(as_u32(absolute(less_one / (less_one + 2.0f))) | (as_u32(x) & 0x80000000));
}

#endif
