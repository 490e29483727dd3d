/* The rules by which a block's largest magnitude becomes its scale. recipes.h defines them.
 *
 *     X(name, format of the stored scale)
 */
#ifndef FLOATX_SCALE_RULES_H
#define FLOATX_SCALE_RULES_H

// clang-format off
#define FX_SCALE_RULES(X)                      \
    X(quotient,             float32)           \
    X(reciprocal,           float32)           \
    X(power_of_two,         float32)           \
    X(bf16_quotient,        bfloat16)          \
    X(mx_floor,             float8_e8m0fnu)    \
    X(mx_ceil,              float8_e8m0fnu)    \
    X(mx_even,              float8_e8m0fnu)    \
    X(mx_seven_quarters,    float8_e8m0fnu)    \
    X(nvfp4_global,         float32)           \
    X(nvfp4,                float8_e4m3fn)     \
    X(nvfp4_bf16_global,    float32)           \
    X(nvfp4_bf16,           float8_e4m3fn)
// clang-format on

#define FX_SCALE_RULE_ID(name, ...) FX_RULE_##name,
typedef enum { FX_SCALE_RULES(FX_SCALE_RULE_ID) } fx_scale_rule;
#undef FX_SCALE_RULE_ID

/* What is taken for a block's largest: max |x|, max x or max -x. */
typedef enum { FX_OF_MAGNITUDES, FX_OF_VALUES, FX_OF_NEGATED } fx_maximum_of;

#endif
