/* The GGUF types that encode: how each is searched, and how it is packed. */
#include "blocks.h"
#include "pack.h"

#define SEARCH(name, alphabet, ...) \
    [FX_##name] = {pack_##name, {&FX_ALPHABET(alphabet), __VA_ARGS__}}

// clang-format off
const fx_encoder fx_encoders[FX_FORMAT_COUNT] = {
    /*     format   alphabet           sub s               min    reach                block_scale         kept  neighbours  discount */
    SEARCH(q4_0,    signed_four_bits,  32, {1, 1, 1},      false, {16, 0.85f, 1.2f},   {0},                1,    1,          0),
    SEARCH(q4_1,    four_bits,         32, {1, 1, 1},      true,  {32, 0.85f, 1.15f},  {0},                1,    1,          0),
    SEARCH(q5_0,    signed_five_bits,  32, {1, 1, 1},      false, {16, 0.85f, 1.1f},   {0},                1,    1,          0),
    SEARCH(q5_1,    five_bits,         32, {1, 1, 1},      true,  {32, 0.9f, 1.08f},   {0},                1,    1,          0),
    SEARCH(q8_0,    signed_eight_bits, 32, {1, 1, 1},      false, {16, 0.92f, 1.005f}, {0},                1,    1,          0),
    SEARCH(q2_k,    two_bits,          16, {0, 15, 1},     true,  {32, 0.55f, 1.6f},   {16, 0.85f, 1.1f},  4,    1,          0),
    SEARCH(q3_k,    signed_three_bits, 16, {-32, 31, 1},   false, {12, 0.7f, 1.3f},    {8, 0.95f, 1.1f},   4,    1,          0),
    SEARCH(q4_k,    four_bits,         32, {0, 63, 1},     true,  {32, 0.85f, 1.15f},  {16, 0.97f, 1.1f},  4,    1,          0),
    SEARCH(q5_k,    five_bits,         32, {0, 63, 1},     true,  {32, 0.9f, 1.08f},   {16, 0.97f, 1.1f},  4,    1,          0),
    SEARCH(q6_k,    signed_six_bits,   16, {-128, 127, 1}, false, {16, 0.78f, 1.03f},  {8, 1, 1.1f},       2,    1,          0),
    SEARCH(iq4_nl,  iq4_without_lift,  32, {1, 1, 1},      false, {24, 0.8f, 1.2f},    {0},                1,    1,          0),
    SEARCH(iq4_xs,  iq4_without_lift,  32, {-32, 31, 1},   false, {6, 0.93f, 1.14f},   {2, 0.98f, 1.04f},  1,    0,          0),
    SEARCH(iq2_k,   iq2,               16, {-8, 7, 1},     false, {16, 0.7f, 1.6f},    {16, 0.85f, 1.15f}, 4,    2,          0),
    SEARCH(iq3_k,   iq3,               16, {-31, 31, 2},   false, {24, 0.75f, 1.3f},   {16, 0.95f, 1.15f}, 4,    1,          0),
    SEARCH(iq4_k,   iq4,               16, {-32, 31, 1},   false, {32, 0.8f, 1.15f},   {16, 0.97f, 1.15f}, 4,    1,          0),
    SEARCH(iq5_k,   iq5,               16, {-32, 31, 1},   false, {32, 0.85f, 1.08f},  {16, 0.97f, 1.15f}, 4,    1,          0),
    SEARCH(iq6_k,   iq6,               16, {-128, 127, 1}, false, {32, 0.88f, 1.04f},  {8, 1, 1.1f},       4,    1,          0),
    SEARCH(iq1_s,   iq1_s,             32, {1, 15, 2},     false, {4, 1.05f, 2.8f},    {12, 0.85f, 1.2f},  2,    1,          0.25f),
    SEARCH(iq1_m,   iq1_m,             16, {1, 15, 2},     false, {4, 0.6f, 2.6f},     {12, 0.8f, 1.2f},   2,    1,          0.25f),
    SEARCH(iq2_xxs, iq2_xxs,           32, {1, 31, 2},     false, {4, 0.7f, 1.4f},     {8, 0.9f, 1.1f},    2,    1,          0),
    SEARCH(iq2_xs,  iq2_xs,            16, {1, 31, 2},     false, {4, 0.48f, 1.8f},    {12, 0.9f, 1.15f},  2,    1,          0.25f),
    SEARCH(iq2_s,   iq2_s,             16, {1, 31, 2},     false, {4, 0.5f, 1.7f},     {12, 0.9f, 1.2f},   2,    1,          0.25f),
    SEARCH(iq3_xxs, iq3_xxs,           32, {1, 31, 2},     false, {6, 0.7f, 1.3f},     {8, 0.9f, 1.1f},    2,    1,          0),
    SEARCH(iq3_s,   iq3_s,             32, {1, 31, 2},     false, {4, 0.62f, 1.25f},   {12, 0.95f, 1.2f},  2,    1,          0.25f),
};
// clang-format on
