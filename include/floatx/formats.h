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

#define FX_GGUF_FORMATS(X)                           \
    X(q4_0,             gguf,     32,  18, 0,   2)   \
    X(q4_1,             gguf,     32,  20, 0,   3)   \
    X(q5_0,             gguf,     32,  22, 0,   6)   \
    X(q5_1,             gguf,     32,  24, 0,   7)   \
    X(q8_0,             gguf,     32,  34, 0,   8)   \
    X(q8_1,             gguf,     32,  36, 0,   9)   \
    X(q2_k,             gguf,    256,  84, 0,  10)   \
    X(q3_k,             gguf,    256, 110, 0,  11)   \
    X(q4_k,             gguf,    256, 144, 0,  12)   \
    X(q5_k,             gguf,    256, 176, 0,  13)   \
    X(q6_k,             gguf,    256, 210, 0,  14)   \
    X(q8_k,             gguf,    256, 292, 0,  15)   \
    X(iq2_xxs,          gguf,    256,  66, 0,  16)   \
    X(iq2_xs,           gguf,    256,  74, 0,  17)   \
    X(iq3_xxs,          gguf,    256,  98, 0,  18)   \
    X(iq1_s,            gguf,    256,  50, 0,  19)   \
    X(iq4_nl,           gguf,     32,  18, 0,  20)   \
    X(iq3_s,            gguf,    256, 110, 0,  21)   \
    X(iq2_s,            gguf,    256,  82, 0,  22)   \
    X(iq4_xs,           gguf,    256, 136, 0,  23)   \
    X(iq1_m,            gguf,    256,  56, 0,  29)   \
    X(tq1_0,            gguf,    256,  54, 0,  34)   \
    X(tq2_0,            gguf,    256,  66, 0,  35)   \
    X(gguf_mxfp4,       gguf,     32,  17, 0,  39)   \
    X(gguf_nvfp4,       gguf,     64,  36, 0,  40)   \
    X(q1_0,             gguf,    128,  18, 0,  41)   \
    X(q2_0,             gguf,     64,  18, 0,  42)   \
    X(q6_0,             gguf,     32,  26, 0, 133)   \
    X(iq2_k,            gguf,    256,  76, 0, 137)   \
    X(iq3_k,            gguf,    256, 110, 0, 138)   \
    X(iq4_k,            gguf,    256, 144, 0, 139)   \
    X(iq5_k,            gguf,    256, 176, 0, 140)   \
    X(iq6_k,            gguf,    256, 212, 0, 141)   \
    X(iq4_ks,           gguf,    256, 136, 4, 144)   \
    X(iq2_ks,           gguf,    256,  70, 2, 145)   \
    X(iq4_kss,          gguf,    256, 128, 4, 146)   \
    X(iq5_ks,           gguf,    256, 168, 4, 152)   \
    X(iq2_kt,           gguf,    256,  68, 4, 153)   \
    X(iq3_kt,           gguf,    256, 100, 4, 154)   \
    X(iq4_kt,           gguf,    256, 128, 4, 155)   \
    X(iq3_ks,           gguf,    256, 102, 2, 156)   \
    X(iq2_kl,           gguf,    256,  86, 2, 157)   \
    X(iq1_kt,           gguf,    256,  56, 4, 158)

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

#define FX_ROWWISE_FORMATS(X) \
    X(rowwise8,         rowwise,   1,   1, 8,  -1) \
    X(rowwise4,         rowwise,   2,   1, 4,  -1) \
    X(rowwise2,         rowwise,   4,   1, 4,  -1)

#define FX_TRELLIS_FORMATS(X) \
    X(tcq3,             trellis, 128,  52, 0,  -1) \
    X(tcq2,             trellis, 128,  36, 0,  -1)

/* Their sizes are nominal: each tensor states its own (checkpoint.h). */
#define FX_CHECKPOINT_FORMATS(X)                     \
    X(gptq,             checkpoint, 2,  1, 0,  -1)   \
    X(awq,              checkpoint, 2,  1, 0,  -1)   \
    X(packed_int,       checkpoint, 2,  1, 0,  -1)   \
    X(bnb4,             checkpoint, 2,  1, 0,  -1)   \
    X(bnb8,             checkpoint, 1,  1, 0,  -1)   \
    X(mxfp4_transposed, checkpoint, 2,  1, 0,  -1)

#define FX_FORMATS(X)       \
    FX_ROWWISE_FORMATS(X) \
    FX_TRELLIS_FORMATS(X) \
    FX_DENSE_FORMATS(X)     \
    FX_ELEMENT_FORMATS(X)   \
    FX_GGUF_FORMATS(X)      \
    FX_CHECKPOINT_FORMATS(X)
// clang-format on

#define FX_FORMAT_ID(name, ...) FX_##name,
typedef enum { FX_FORMATS(FX_FORMAT_ID) FX_FORMAT_COUNT } fx_format;
#undef FX_FORMAT_ID

#endif
