/* A tile straight from a format's definition: all that one lane needs, and the way out for cases
 * that are too rare for vector code. */
#ifndef FLOATX_DEFINED_H
#define FLOATX_DEFINED_H

#include "tiles/reader.h"

typedef float fx_value_function(const fx_tensor *t, int64_t row, int64_t col);

FX_INLINE void fx_decode_by_definition(const fx_reader *reader, int n, float *out,
                                       fx_value_function *value) {
    for (int i = 0; i < n; i++) out[i] = value(reader->tensor, reader->stored_row, reader->col + i);
}

#endif
