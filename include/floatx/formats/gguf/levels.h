/* The level tables of the IQ formats, and how far a sub-block's flag lifts each. Tables are padded
 * to the 16 bytes that a look-up reads. */
#ifndef FLOATX_GGUF_LEVELS_H
#define FLOATX_GGUF_LEVELS_H

#include "../../base.h"

#define FX_IQ2_LIFT 5
#define FX_IQ3_LIFT 4
#define FX_IQ4_LIFT 4
#define FX_IQ5_LIFT 2
#define FX_IQ6_LIFT 1

// clang-format off
FX_TABLE int8_t fx_iq2_levels[16] = {-31, -13, 1, 17};
FX_TABLE int8_t fx_iq3_levels[16] = {-63, -40, -23, -10, 1, 13, 28, 47};
FX_TABLE int8_t fx_iq4_levels[16] = {
    -127, -104,  -83,  -65,  -49,  -35,  -22,  -10,    1,   13,   25,   38,   53,   69,   89,  113};
FX_TABLE int8_t fx_iq5_levels[32] = {
    -126, -114, -103,  -92,  -83,  -74,  -65,  -57,  -50,  -43,  -36,  -30,  -24,  -18,  -12,   -6,
      -1,    5,   11,   17,   23,   29,   36,   43,   51,   59,   68,   77,   87,   97,  109,  121};
/* IQ6_K's cubic rounded to integers, as ik_llama.cpp's matrix kernels read it. */
FX_TABLE int8_t fx_iq6_levels[64] = {
    -127, -121, -115, -109, -104,  -98,  -93,  -88,  -84,  -79,  -74,  -70,  -66,  -62,  -58,  -54,
     -51,  -47,  -44,  -40,  -37,  -34,  -31,  -28,  -25,  -22,  -19,  -16,  -13,  -11,   -8,   -5,
      -2,    0,    3,    6,    9,   12,   14,   17,   20,   23,   27,   30,   33,   36,   40,   44,
      47,   51,   55,   59,   63,   68,   72,   77,   82,   87,   92,   98,  103,  109,  115,  121};
// clang-format on

#endif
