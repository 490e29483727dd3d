/* Decodes whole bands of gptq, awq and mxfp4_transposed, whose neighbouring codes are in
 * neighbouring rows. */
#ifndef FLOATX_TRANSPOSED_H
#define FLOATX_TRANSPOSED_H

#include "decode.h"

/* The rows whose 4-bit codes fill a cache line. */
#define FX_BAND_ROWS 128

/* A chunk is one band of one matrix. */
typedef struct {
    const fx_tensor *tensor;
    uint8_t *out;
    fx_format dtype;
    int64_t matrix_rows, bands_per_matrix;
} fx_transposed_job;

/* As fx_decode of all rows. The tensor's last axis must step through consecutive stored rows. */
void fx_decode_transposed(const fx_tensor *tensor, uint8_t *out, fx_format dtype, int threads);

#endif
