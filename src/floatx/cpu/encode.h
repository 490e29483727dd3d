/* The calls of floatx/encode.h, as their threads see them. */
#ifndef FLOATX_CPU_ENCODE_H
#define FLOATX_CPU_ENCODE_H

#include "decode.h"
#include "floatx/encode.h"

typedef struct {
    const fx_tensor *source, *target;
    int64_t *fault;
    union {
        fx_maximum_of maximum_of;
        fx_element_options elements;
        const fx_tensor *importance;
    };
    /* A chunk is some whole rows, or else whole tiles of one. */
    int64_t chunk_rows, chunk_cols, chunks_per_row;
} fx_encode_job;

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
