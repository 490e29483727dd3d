/* The GGUF block formats of llama.cpp and ik_llama.cpp, in lanes (to be included first).
 *
 * A row is an optional prefix and then blocks, all little-endian and unaligned. Each format is one
 * function, unpack_<name>(at), which gives the four values from position `at` as an fx_unpacked. A
 * kernel asks for the scales with lanes 16 values apart and for the levels with lanes 4 apart, and
 * the compiler drops the half that is not used. The same form feeds decoding and dot products.
 *
 * Above each format stands its layout: `name[n]@o` is n bytes at offset o, and d is a float16. */
#ifndef FLOATX_GGUF_H
#define FLOATX_GGUF_H

#include "gguf/fields.h"
#include "unpacked.h"

#include "gguf/codebook.h"
#include "gguf/generated.h"
#include "gguf/k_quants.h"
#include "gguf/nonlinear.h"
#include "gguf/plain.h"

#endif
