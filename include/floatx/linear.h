/* The C API of products with quantised weights. */
#ifndef FLOATX_LINEAR_H
#define FLOATX_LINEAR_H

#include "floatx.h"

/* out[m][n] = the dot product of row m of `x` and row n of `weights`, summed in float32 in an order
 * that does not depend on `threads`. With `int8`, x is first rounded to 8 bits if the weights have
 * integer levels. Returns false if memory runs out. */
bool fx_linear(const fx_tensor *x, const fx_tensor *weights, float *out, bool int8, int threads);

#endif
