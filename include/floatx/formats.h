/* The one list of formats, with all that C, CUDA and Python ask about each. The dispatch tables,
 * the registry and through it the tests, the benchmarks and the table in the docs all come from
 * here.
 *
 *     X(name,
 *       family,    whose reader and encoder serve it
 *       values,    in a block
 *       bytes,     of a block
 *       extra,     bytes that each row has besides its blocks
 *       gguf,      its number in GGUF files, or -1
 *       scales,    where they are: an fx_scale_place
 *       encodes,   where `quantize` runs, and `set_rows` unless it is in PARTS: an fx_devices
 *       traits)
 *
 * The verbs that only read take every format on both devices. Positions in the list are not stored
 * anywhere and may change. */
#ifndef FLOATX_FORMATS_H
#define FLOATX_FORMATS_H

#include "base.h"

typedef enum {
    FX_SCALES_NONE,
    FX_SCALES_BESIDE, /* in arrays of the caller's, if there are any */
    FX_SCALES_INSIDE, /* among each row's bytes */
    FX_SCALES_PARTS,  /* in another library's arrays, where a row is not a run of bytes */
} fx_scale_place;

typedef enum { FX_ON_NEITHER, FX_ON_CPU, FX_ON_BOTH } fx_devices;

enum {
    FX_INTEGER_LEVELS = 1, /* it unpacks to int8 (formats/unpacked.h), for integer dot products */
    FX_ROTATED = 2,        /* it holds rotated values, so a product may rotate x instead */
    FX_CODEBOOK = 4,       /* its levels come with the tensor */
    FX_FP8 = 8,
    FX_SCALES_OF_16 = 16,  /* a block's scales may change every 16 values, and not only every 32 */
    FX_SCALING_FIRST = 32, /* a fused row's scale and bias come before its codes */
};

// clang-format off
#define FX_DENSE_FORMATS(X)                                               \
    X(float32,          dense,        1,   4, 0,   0, NONE,   NEITHER, 0) \
    X(float16,          dense,        1,   2, 0,   1, NONE,   NEITHER, 0) \
    X(bfloat16,         dense,        1,   2, 0,  30, NONE,   NEITHER, 0) \
    X(float64,          dense,        1,   8, 0,  28, NONE,   NEITHER, 0)

#define FX_GGUF_FORMATS(X)                                                                      \
    X(q4_0,       gguf,  32,  18, 0,   2, INSIDE, BOTH,    FX_INTEGER_LEVELS)                   \
    X(q4_1,       gguf,  32,  20, 0,   3, INSIDE, BOTH,    FX_INTEGER_LEVELS)                   \
    X(q5_0,       gguf,  32,  22, 0,   6, INSIDE, BOTH,    FX_INTEGER_LEVELS)                   \
    X(q5_1,       gguf,  32,  24, 0,   7, INSIDE, BOTH,    FX_INTEGER_LEVELS)                   \
    X(q8_0,       gguf,  32,  34, 0,   8, INSIDE, BOTH,    FX_INTEGER_LEVELS)                   \
    X(q8_1,       gguf,  32,  36, 0,   9, INSIDE, NEITHER, FX_INTEGER_LEVELS)                   \
    X(q2_k,       gguf, 256,  84, 0,  10, INSIDE, CPU,     FX_INTEGER_LEVELS | FX_SCALES_OF_16) \
    X(q3_k,       gguf, 256, 110, 0,  11, INSIDE, CPU,     FX_INTEGER_LEVELS | FX_SCALES_OF_16) \
    X(q4_k,       gguf, 256, 144, 0,  12, INSIDE, CPU,     FX_INTEGER_LEVELS)                   \
    X(q5_k,       gguf, 256, 176, 0,  13, INSIDE, CPU,     FX_INTEGER_LEVELS)                   \
    X(q6_k,       gguf, 256, 210, 0,  14, INSIDE, CPU,     FX_INTEGER_LEVELS | FX_SCALES_OF_16) \
    X(q8_k,       gguf, 256, 292, 0,  15, INSIDE, NEITHER, FX_INTEGER_LEVELS)                   \
    X(iq2_xxs,    gguf, 256,  66, 0,  16, INSIDE, CPU,     FX_INTEGER_LEVELS)                   \
    X(iq2_xs,     gguf, 256,  74, 0,  17, INSIDE, CPU,     FX_INTEGER_LEVELS | FX_SCALES_OF_16) \
    X(iq3_xxs,    gguf, 256,  98, 0,  18, INSIDE, CPU,     FX_INTEGER_LEVELS)                   \
    X(iq1_s,      gguf, 256,  50, 0,  19, INSIDE, CPU,     FX_INTEGER_LEVELS)                   \
    X(iq4_nl,     gguf,  32,  18, 0,  20, INSIDE, CPU,     FX_INTEGER_LEVELS)                   \
    X(iq3_s,      gguf, 256, 110, 0,  21, INSIDE, CPU,     FX_INTEGER_LEVELS)                   \
    X(iq2_s,      gguf, 256,  82, 0,  22, INSIDE, CPU,     FX_INTEGER_LEVELS | FX_SCALES_OF_16) \
    X(iq4_xs,     gguf, 256, 136, 0,  23, INSIDE, CPU,     FX_INTEGER_LEVELS)                   \
    X(iq1_m,      gguf, 256,  56, 0,  29, INSIDE, CPU,     FX_INTEGER_LEVELS | FX_SCALES_OF_16) \
    X(tq1_0,      gguf, 256,  54, 0,  34, INSIDE, NEITHER, FX_INTEGER_LEVELS)                   \
    X(tq2_0,      gguf, 256,  66, 0,  35, INSIDE, NEITHER, FX_INTEGER_LEVELS)                   \
    X(gguf_mxfp4, gguf,  32,  17, 0,  39, INSIDE, NEITHER, FX_INTEGER_LEVELS)                   \
    X(gguf_nvfp4, gguf,  64,  36, 0,  40, INSIDE, NEITHER, FX_INTEGER_LEVELS | FX_SCALES_OF_16) \
    X(q1_0,       gguf, 128,  18, 0,  41, INSIDE, NEITHER, FX_INTEGER_LEVELS)                   \
    X(q2_0,       gguf,  64,  18, 0,  42, INSIDE, NEITHER, FX_INTEGER_LEVELS)                   \
    X(q6_0,       gguf,  32,  26, 0, 133, INSIDE, NEITHER, FX_INTEGER_LEVELS)                   \
    X(iq2_k,      gguf, 256,  76, 0, 137, INSIDE, CPU,     FX_INTEGER_LEVELS | FX_SCALES_OF_16) \
    X(iq3_k,      gguf, 256, 110, 0, 138, INSIDE, CPU,     FX_INTEGER_LEVELS | FX_SCALES_OF_16) \
    X(iq4_k,      gguf, 256, 144, 0, 139, INSIDE, CPU,     FX_INTEGER_LEVELS | FX_SCALES_OF_16) \
    X(iq5_k,      gguf, 256, 176, 0, 140, INSIDE, CPU,     FX_INTEGER_LEVELS | FX_SCALES_OF_16) \
    X(iq6_k,      gguf, 256, 212, 0, 141, INSIDE, CPU,     0)                                   \
    X(iq4_ks,     gguf, 256, 136, 4, 144, INSIDE, NEITHER, FX_INTEGER_LEVELS)                   \
    X(iq2_ks,     gguf, 256,  70, 2, 145, INSIDE, NEITHER, FX_INTEGER_LEVELS)                   \
    X(iq4_kss,    gguf, 256, 128, 4, 146, INSIDE, NEITHER, FX_INTEGER_LEVELS)                   \
    X(iq5_ks,     gguf, 256, 168, 4, 152, INSIDE, NEITHER, FX_INTEGER_LEVELS)                   \
    X(iq2_kt,     gguf, 256,  68, 4, 153, INSIDE, NEITHER, FX_INTEGER_LEVELS)                   \
    X(iq3_kt,     gguf, 256, 100, 4, 154, INSIDE, NEITHER, FX_INTEGER_LEVELS)                   \
    X(iq4_kt,     gguf, 256, 128, 4, 155, INSIDE, NEITHER, FX_INTEGER_LEVELS)                   \
    X(iq3_ks,     gguf, 256, 102, 2, 156, INSIDE, NEITHER, FX_INTEGER_LEVELS)                   \
    X(iq2_kl,     gguf, 256,  86, 2, 157, INSIDE, NEITHER, FX_INTEGER_LEVELS)                   \
    X(iq1_kt,     gguf, 256,  56, 4, 158, INSIDE, NEITHER, FX_INTEGER_LEVELS)

#define FX_ELEMENT_FORMATS(X)                                                             \
    X(float8_e4m3fn,    element,      1,   1, 0,  -1, BESIDE, BOTH,    FX_FP8)            \
    X(float8_e5m2,      element,      1,   1, 0,  -1, BESIDE, BOTH,    FX_FP8)            \
    X(float8_e4m3fnuz,  element,      1,   1, 0,  -1, BESIDE, BOTH,    FX_FP8)            \
    X(float8_e5m2fnuz,  element,      1,   1, 0,  -1, BESIDE, BOTH,    FX_FP8)            \
    X(float8_e8m0fnu,   element,      1,   1, 0,  -1, BESIDE, BOTH,    FX_FP8)            \
    X(int8,             element,      1,   1, 0,  -1, BESIDE, BOTH,    FX_INTEGER_LEVELS) \
    X(uint8,            element,      1,   1, 0,  -1, BESIDE, BOTH,    FX_INTEGER_LEVELS) \
    X(float4_e2m1fn_x2, element,      2,   1, 0,  -1, BESIDE, BOTH,    FX_INTEGER_LEVELS) \
    X(uint4_x2,         element,      2,   1, 0,  -1, BESIDE, BOTH,    FX_INTEGER_LEVELS)

#define FX_ROWWISE_FORMATS(X)                                                             \
    X(rowwise8, rowwise, 1, 1, 8, -1, INSIDE, BOTH, FX_INTEGER_LEVELS)                    \
    X(rowwise4, rowwise, 2, 1, 4, -1, INSIDE, BOTH, FX_INTEGER_LEVELS)                    \
    X(rowwise2, rowwise, 4, 1, 4, -1, INSIDE, BOTH, FX_INTEGER_LEVELS)                    \
    X(fbgemm8,  rowwise, 1, 1, 4, -1, INSIDE, BOTH, FX_INTEGER_LEVELS | FX_SCALING_FIRST) \
    X(fbgemm4,  rowwise, 2, 1, 4, -1, INSIDE, BOTH, FX_INTEGER_LEVELS | FX_SCALING_FIRST) \
    X(fbgemm2,  rowwise, 4, 1, 4, -1, INSIDE, BOTH, FX_INTEGER_LEVELS | FX_SCALING_FIRST)

#define FX_TRELLIS_FORMATS(X)                                                                    \
    X(tcq3,             trellis,    128,  52, 0,  -1, INSIDE, BOTH,    FX_ROTATED | FX_CODEBOOK) \
    X(tcq2,             trellis,    128,  36, 0,  -1, INSIDE, BOTH,    FX_ROTATED | FX_CODEBOOK)

/* Their sizes are nominal: each tensor states its own. */
#define FX_CHECKPOINT_FORMATS(X)                                                          \
    X(packed_int,       checkpoint,   2,   1, 0,  -1, PARTS,  CPU,     FX_INTEGER_LEVELS) \
    X(bnb4,             checkpoint,   2,   1, 0,  -1, PARTS,  NEITHER, 0)                 \
    X(bnb8,             checkpoint,   1,   1, 0,  -1, PARTS,  NEITHER, FX_INTEGER_LEVELS) \
    X(mxfp4_transposed, checkpoint,   2,   1, 0,  -1, PARTS,  NEITHER, 0)                 \
    X(nvfp4_transposed, checkpoint,   2,   1, 0,  -1, PARTS,  NEITHER, 0)

#define FX_FORMATS(X)     \
    FX_ROWWISE_FORMATS(X) \
    FX_TRELLIS_FORMATS(X) \
    FX_DENSE_FORMATS(X)   \
    FX_ELEMENT_FORMATS(X) \
    FX_GGUF_FORMATS(X)    \
    FX_CHECKPOINT_FORMATS(X)

/* Names for special cases of those. Kernels see only the format, whose traits a variant has too.
 *
 *     X(name, format, values to a scale or 0 if that is free, format of the scale)
 */
#define FX_VARIANTS(X)                                      \
    X(mxfp8,      float8_e4m3fn,    32, float8_e8m0fnu)     \
    X(mxfp4,      float4_e2m1fn_x2, 32, float8_e8m0fnu)     \
    X(nvfp4,      float4_e2m1fn_x2, 16, float8_e4m3fn)      \
    /* These have no default codebook. */                   \
    X(turbo3_tcq, tcq3,              0, any)                \
    X(turbo2_tcq, tcq2,              0, any)                \
    /* These are stored by columns, and have no encoder. */ \
    X(gptq,       packed_int,        0, any)                \
    X(awq,        packed_int,        0, any)
// clang-format on

#define FX_FORMAT_ID(name, ...) FX_##name,
typedef enum { FX_FORMATS(FX_FORMAT_ID) } fx_format;
#undef FX_FORMAT_ID

#define FX_COUNT_FORMAT(...) +1
enum { FX_FORMAT_COUNT = FX_FORMATS(FX_COUNT_FORMAT) };
#undef FX_COUNT_FORMAT

typedef enum {
    FX_FAMILY_dense,
    FX_FAMILY_gguf,
    FX_FAMILY_element,
    FX_FAMILY_rowwise,
    FX_FAMILY_trellis,
    FX_FAMILY_checkpoint,
} fx_family;

typedef struct {
    fx_family family;
    int block_values, block_bytes, row_extra_bytes, gguf_type;
    fx_scale_place scales;
    fx_devices encodes;
    int traits;
} fx_format_info;

/* Where the format is a constant, the compiler reads this. */
#define FX_DESCRIBE(name, family, values, bytes, extra, gguf, scales, encodes, traits) \
    {FX_FAMILY_##family, values, bytes, extra, gguf, FX_SCALES_##scales, FX_ON_##encodes, traits},
FX_TABLE fx_format_info fx_formats[] = {FX_FORMATS(FX_DESCRIBE)};
#undef FX_DESCRIBE

FX_INLINE bool fx_has_trait(int format, int trait) { return fx_formats[format].traits & trait; }

/* For a format whose values all have as many. */
FX_INLINE int fx_value_bits(int format) {
    return 8 * fx_formats[format].block_bytes / fx_formats[format].block_values;
}

#endif
