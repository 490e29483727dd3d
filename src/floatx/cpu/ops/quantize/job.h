/* The encoders of elements, GGUF blocks, fused rows and packed integers.
 *
 * A `source` may have any format. A `target` has the same rows and columns, and its data is
 * contiguous and is written to. Those that return a number give an fx_fault. */
#ifndef FLOATX_QUANTIZE_JOB_H
#define FLOATX_QUANTIZE_JOB_H

#include "floatx/encode/scale_rules.h"
#include "runtime/fault.h"
#include "tiles/tile.h"

/* Raises each of the target's float32 scales to the largest of the source's values in its block.
 * NaN and infinity are faults. */
int64_t fx_block_maxima(const fx_tensor *source, const fx_tensor *target, fx_maximum_of of,
                        int threads);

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
int64_t fx_encode_elements(const fx_tensor *source, const fx_tensor *target,
                           fx_element_options options, int threads);

/* `importance` is NULL, or float32 with the source's rows and columns, finite and not negative.
 * Faults are NaN, infinity and values too large for a float16 scale. */
int64_t fx_encode_gguf(const fx_tensor *source, const fx_tensor *target,
                       const fx_tensor *importance, int threads);

/* A fault is the start of a row that the format cannot hold. */
int64_t fx_encode_rowwise(const fx_tensor *source, const fx_tensor *target, int threads);

typedef struct {
    bool searches;               /* or else follows compressed-tensors, or with biases MLX */
    const fx_tensor *importance; /* as for fx_encode_gguf */
} fx_integer_options;

/* Writes the scales of a packed_int target, and its biases if it has any. Faults are NaN, infinity
 * and values too large for their dtype. */
int64_t fx_integer_scales(const fx_tensor *source, const fx_tensor *target,
                          fx_integer_options options, int threads);

/* Writes its codes. Each (value - bias) / scale is rounded to `quotient_format` on the way. NaN and
 * infinity are faults. */
int64_t fx_round_integers(const fx_tensor *source, const fx_tensor *target,
                          fx_format quotient_format, int threads);

/* How a Hessian has columns make up for each other's errors. Column order[j] is rounded j-th, after
 * pull[j][i] times the error of each earlier one has been added to it. What its own rounding then
 * adds to the layer's error is its square times costs[order[j]]. */
typedef struct {
    int64_t cols; /* below 2^27 */
    const int32_t *order;
    const float *pull, *costs;
} fx_feedback;

/* For a GGUF type, `order` must keep each sub-block together, and within it the values that are
 * rounded as one, in their own order. */
typedef struct {
    int sub_block, together;
} fx_gguf_runs;

fx_gguf_runs fx_runs_of_gguf(fx_format format);

/* As fx_encode_gguf, with feedback. The values are contiguous. */
int64_t fx_feed_gguf(const float *values, const fx_tensor *target, fx_feedback feedback,
                     int threads);

/* A value stands for level * scale + bias. Levels lie `precision` times the power of two below them
 * apart, but at least `step`. Each row has a scale and a bias for every `group` columns. */
typedef struct {
    float lowest, highest, precision, step;
    const float *scales, *biases; /* the latter may be NULL */
    int64_t group;
} fx_levels;

/* Finds the level of each value, with feedback. The values are finite. */
int64_t fx_feed_levels(const float *values, int64_t rows, const fx_levels *levels,
                       fx_feedback feedback, float *out, int threads);

/* Those calls, as their threads see them. */
typedef struct {
    const fx_tensor *source, *target;
    fx_fault *fault;
    union {
        fx_integer_options integers;
        fx_format quotient_format;
        fx_maximum_of maximum_of;
        fx_element_options elements;
        const fx_tensor *importance;
    };
    /* A chunk is some whole rows, or else whole tiles of one. */
    int64_t chunk_rows, chunk_cols, chunks_per_row;
} fx_encode_job;

enum { FX_FEEDBACK_ROWS = 48 }; /* in a chunk */

typedef struct {
    const float *values;
    int64_t rows;
    fx_feedback feedback;
    fx_fault *fault;
    union {
        struct {
            fx_format format;
            uint8_t *blocks;
        };
        struct {
            const fx_levels *levels;
            float *out;
        };
    };
} fx_feedback_job;

enum { FX_SCALES_PER_CHUNK = 1 << 17 };

typedef struct {
    float *maxima;
    int64_t n;
    fx_scale_rule rule;
    fx_format element;
    float global_scale;
    uint8_t *scales;
} fx_scales_job;

#endif
