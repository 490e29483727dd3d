/* The one list of formats. The dispatch tables, the Python registry and through it the tests, the
 * benchmarks and the support table in the docs all come from here.
 *
 *     X(name, family, values per block, bytes per block, extra bytes per row, GGUF type id or -1)
 *
 * Positions in the list are not stored anywhere and may change. */
#ifndef FLOATX_FORMATS_H
#define FLOATX_FORMATS_H

// clang-format off
#define FX_DENSE_FORMATS(X)                          \
    X(float32,          dense,     1,   4, 0,   0)   \
    X(float16,          dense,     1,   2, 0,   1)   \
    X(bfloat16,         dense,     1,   2, 0,  30)   \
    X(float64,          dense,     1,   8, 0,  28)

#define FX_ELEMENT_FORMATS(X)                        \
    X(float8_e4m3fn,    element,   1,   1, 0,  -1)   \
    X(float8_e5m2,      element,   1,   1, 0,  -1)   \
    X(float8_e4m3fnuz,  element,   1,   1, 0,  -1)   \
    X(float8_e5m2fnuz,  element,   1,   1, 0,  -1)   \
    X(float8_e8m0fnu,   element,   1,   1, 0,  -1)   \
    X(int8,             element,   1,   1, 0,  -1)   \
    X(uint8,            element,   1,   1, 0,  -1)   \
    X(float4_e2m1fn_x2, element,   2,   1, 0,  -1)   \
    X(uint4_x2,         element,   2,   1, 0,  -1)

#define FX_FORMATS(X)       \
    FX_DENSE_FORMATS(X)     \
    FX_ELEMENT_FORMATS(X)
// clang-format on

#define FX_FORMAT_ID(name, ...) FX_##name,
typedef enum { FX_FORMATS(FX_FORMAT_ID) FX_FORMAT_COUNT } fx_format;
#undef FX_FORMAT_ID

#endif
