/* tcq3 and tcq2: trellis-coded groups of 128 values, with k = 3 or 2 new bits for each value. The
 * layout is that of turbo3_tcq and turbo2_tcq in the llama.cpp fork spiritbuun/buun-llama-cpp.
 *
 *     bytes 0, 1           the scale d, float16
 *     bytes 2 to 2 + 16k   a string of 6 + 128k bits, low bit first; the two spare bits are 0
 *     byte 3 + 16k         0
 *
 * The state s[t] is the k + 6 bits from bit kt on, and picks a level from the codebook C.
 *
 * What follows fixes every rounding, so that all back ends give the same bits. Each operation is
 * one float32 operation, to nearest even, subnormals kept. Nothing is fused but the one fma.
 *
 * H(v)       Seven passes, h = 1, 2, 4, ..., 64 in that order: each pair (v[j], v[j + h]) with bit
 *            h of j clear becomes (v[j] + v[j + h], v[j] - v[j + h]).
 * rotate     R(u)    = b * (H(a * u) * r), with the signs a and b below, and r = FX_TCQ_R.
 * unrotate   R^-1(z) = a * (H(b * z) * r)
 * length(v)  For l = 0..31, w[l] = ((v[l]^2 + v[l + 32]^2) + v[l + 64]^2) + v[l + 96]^2. Then for
 *            h = 16, 8, 4, 2, 1 in that order, every w[l] becomes w[l] + w[l ^ h]. The length is
 *            sqrt(w[0]). In a warp, lane l holds those four values, and ^ is a shuffle.
 *
 * Decoding   z[t] = C[s[t]] * d in the rotated domain, and x = R^-1(z).
 *
 * Encoding   n = length(x)
 *            y = R(x * (n > FX_TCQ_TINY ? 1 / n : 0)), the whitened vector
 *            M_0[g] = 0 for the 64 survivors g; then for t = 0..127 and each state s:
 *                e = y[t] - C[s]
 *                J_t[s] = fma(e, e, M_t[s % 64])
 *                M_{t+1}[h] = the least J_t[s] with s >> k == h
 *            s[127] has the least J_127, and s[t - 1] the least J_{t-1} among the states with
 *            s >> k == s[t] % 64. The lowest state wins every tie.
 *            m = length(C[s[0]], ..., C[s[127]])
 *            d = float16(alpha * (m > FX_TCQ_TINY ? n / m : n))
 *            The group cannot be encoded if n or d is not finite.
 *
 * With the float64 option, encoding takes the same steps in float64, but J_t[s] is the unfused
 * e * e + M_t[s % 64]. x, C, r, FX_TCQ_TINY and alpha keep their float32 values, and d is rounded
 * to float32 on its way to float16. */
#ifndef FLOATX_TCQ_H
#define FLOATX_TCQ_H

#include "../base.h"

#define FX_TCQ_GROUP 128
#define FX_TCQ_SURVIVORS 64
#define FX_TCQ_STATES(k) (FX_TCQ_SURVIVORS << (k))
#define FX_TCQ_BYTES(k) (4 + 16 * (k))
#define FX_TCQ_STRING 2 /* the bit string's first byte */

#define FX_TCQ_R 0.08838834764831845f /* 1 / sqrt(128) */
#define FX_TCQ_TINY 1e-10f

/* Slots of an fx_tensor. */
enum {
    FX_TCQ_LEVELS = 0,  /* side: the codebook, as aligned float32 */
    FX_TCQ_PAIRS = 1,   /* side, on the CPU: C[s[t]] and C[s[t + 1]] for each 2k + 6 bits */
    FX_TCQ_ROTATED = 0, /* parameter: if not 0, decoding stops at z */
};

/* What can be done to groups of floats: R, R^-1, and x to y. */
typedef enum { FX_TCQ_ROTATE, FX_TCQ_UNROTATE, FX_TCQ_WHITEN } fx_tcq_map;

/* Bit l of word j is set where element 32j + l is -1. */
FX_TABLE uint32_t fx_tcq_signs_a[4] = {0xE46A0359, 0x42F85949, 0xA4C63BBB, 0x49F250A9};
FX_TABLE uint32_t fx_tcq_signs_b[4] = {0x16ACEE90, 0x3F628FDC, 0xB7A5357A, 0xBEA56562};

/* s[t], which always lies within two bytes. */
FX_INLINE uint32_t fx_tcq_state(const uint8_t *block, int k, int t) {
    const uint8_t *pair = block + FX_TCQ_STRING + k * t / 8;
    return (uint32_t)(pair[0] | pair[1] << 8) >> k * t % 8 & (FX_TCQ_STATES(k) - 1);
}

#endif
