/* The C API of the CPU back end. Callers check the arguments; these functions assume them good. */
#ifndef FLOATX_H
#define FLOATX_H

#include "cpu.h"
#include "tensor.h"

typedef struct {
    const char *name, *family;
    int block_values, block_bytes, row_extra_bytes, gguf_type;
} fx_format_info;

extern const fx_format_info fx_formats[FX_FORMAT_COUNT];

typedef struct {
    fx_format dtype;     /* float32, float16 or bfloat16 */
    bool round_operands; /* round code and scale to `dtype` first */
    bool fresh;          /* `out` has just been allocated */
    int threads;
} fx_decode_options;

/* Decodes the rows that `indices` names, or rows 0 to n_rows - 1 if it is NULL, into the contiguous
 * array `out`, which may have any alignment. */
void fx_decode(const fx_tensor *tensor, const int64_t *indices, int64_t n_rows, void *out,
               fx_decode_options options);

#endif
