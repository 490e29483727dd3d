/* The encoders' part of the C API (floatx.h). Callers check the arguments.
 *
 * A `source` may have any format. A `target` has the same rows and columns, and its data is
 * contiguous and is written to. A value that cannot be encoded lowers `*fault` to its position in
 * C order, and leaves the target's bytes meaningless. */
#ifndef FLOATX_ENCODE_H
#define FLOATX_ENCODE_H

#include "floatx.h"
#include "scale_rules.h"

/* Raises each of the target's float32 scales to the largest of the source's values in its block.
 * NaN and infinity are faults. */
void fx_block_maxima(const fx_tensor *source, const fx_tensor *target, fx_maximum_of of,
                     int64_t *fault, int threads);

/* Turns n maxima into scales, in the rule's format, and overwrites them with the factors that
 * fx_encode_elements is to apply. */
void fx_compute_scales(float *maxima, int64_t n, fx_scale_rule rule, fx_format element,
                       float global_scale, void *scales, int threads);

typedef struct {
    bool saturate;
    bool through_bf16; /* round the scaled values to bfloat16 first */
} fx_element_options;

/* Rounds to the target's element format. If the target has scales, each value first goes through
 * the arithmetic that decoding would apply to a code, and NaN and infinity are faults. */
void fx_encode_elements(const fx_tensor *source, const fx_tensor *target,
                        fx_element_options options, int64_t *fault, int threads);

/* The GGUF formats that have an encoder. */
#define FX_GGUF_ENCODERS                                                                 \
    "q4_0 q4_1 q5_0 q5_1 q8_0 q2_k q3_k q4_k q5_k q6_k iq4_nl iq4_xs iq2_k iq3_k iq4_k " \
    "iq5_k iq6_k iq2_xxs iq3_xxs"

/* Encodes to one of those. `importance` is NULL, or float32 with the source's rows and columns,
 * finite and not negative. Faults are NaN, infinity and values too large for a float16 scale. */
void fx_encode_gguf(const fx_tensor *source, const fx_tensor *target, const fx_tensor *importance,
                    int64_t *fault, int threads);

#endif
