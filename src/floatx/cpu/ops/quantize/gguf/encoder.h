/* What the parts of the GGUF encoder share.
 *
 * Each lane encodes a block of its own, and no lane ever looks at another. So the code reads as if
 * it were scalar, and the bytes cannot depend on the ISA or on which blocks are encoded together.
 *
 *     types.c           the formats
 *     blocks.c          encodes each block for itself
 *     with_feedback.c   encodes rows, in which each value makes up for the errors of others
 *     blocks.h          moves blocks into lanes and bytes out of them
 *     search.c          finds the scales, for every format
 *     levels.c          rounds values one by one, given the scales
 *     grids.c           rounds them eight at a time, to a codebook
 *     nearest.h         finds the nearest entry of a codebook
 *     pack.h            lays the result out in bytes */
#ifndef FLOATX_GGUF_ENCODER_H
#define FLOATX_GGUF_ENCODER_H

#include "ops/quantize/feedback/strip.h"

#include "floatx/encode/extent.h"

enum { FX_MAX_BLOCK = 256, FX_MAX_SUB_BLOCKS = 16 };

/* A block's fields. A value decodes to d * s * (level of its code + lift) - dmin * m. */
typedef struct {
    vf32 d, dmin; /* float16 numbers */
    vi32 s[FX_MAX_SUB_BLOCKS], m[FX_MAX_SUB_BLOCKS];
    vu32 lifted[FX_MAX_SUB_BLOCKS]; /* 0 or 1 */
    vu32 codes[FX_MAX_BLOCK];
} fx_fields;

/* Values, and the weight of each one's squared error. */
typedef struct {
    const vf32 *x, *w;
    int n;
    fx_coupling *coupling; /* if each value is to make up for the errors of those before it */
} fx_sub_block;

/* Maps a level to the value scale * (level + lift) - min. No format has both lift and min. */
typedef struct {
    vf32 scale, lift, min;
} fx_line;

/* Weighted sums over a sub-block, where v is level + lift, and r is x less its decoded value. */
typedef struct {
    vf32 rr, rv, vv, v;
} fx_sums;

FX_INLINE void fx_add_value(fx_sums *sums, vf32 w, vf32 v, vf32 r) {
    const vf32 wv = w * v;
    sums->rr = fmadd(w * r, r, sums->rr);
    sums->rv = fmadd(wv, r, sums->rv);
    sums->vv = fmadd(wv, v, sums->vv);
    sums->v += wv;
}

/* The two sums that give the best scale for some codes, xv / vv. */
typedef struct {
    vf32 xv, vv;
} fx_products;

/* What codes can stand for. */
typedef struct fx_alphabet fx_alphabet;
struct fx_alphabet {
    /* Finds the codes that come nearest to the values. Stores them, or sums if `codes` is NULL. */
    fx_sums (*round)(const fx_alphabet *, fx_sub_block, const fx_line *, vu32 *codes);
    int together;          /* values that are rounded as one */
    float lowest, highest; /* levels */
    float lift;            /* what a sub-block's flag adds to its levels; 0 without flags */
    /* Optional: a quicker `round` for trial scales, which may pick the second nearest code. */
    fx_products (*round_roughly)(fx_sub_block, vf32 scale);
};

#define FX_ALPHABET(name) FX_KERNEL(fx_alphabet_##name)
extern const fx_alphabet FX_ALPHABET(two_bits), FX_ALPHABET(four_bits), FX_ALPHABET(five_bits);
extern const fx_alphabet FX_ALPHABET(signed_three_bits), FX_ALPHABET(signed_four_bits),
    FX_ALPHABET(signed_five_bits), FX_ALPHABET(signed_six_bits), FX_ALPHABET(signed_eight_bits);
extern const fx_alphabet FX_ALPHABET(iq2), FX_ALPHABET(iq3), FX_ALPHABET(iq4),
    FX_ALPHABET(iq4_without_lift), FX_ALPHABET(iq5), FX_ALPHABET(iq6);
extern const fx_alphabet FX_ALPHABET(iq1_s), FX_ALPHABET(iq1_m), FX_ALPHABET(iq2_xxs),
    FX_ALPHABET(iq2_xs), FX_ALPHABET(iq2_s), FX_ALPHABET(iq3_xxs), FX_ALPHABET(iq3_s);

/* The integers from `least` to `most`, `step` apart. */
typedef struct {
    int least, most, step;
} fx_integers;

/* `n` numbers to try, between `from` and `to`. */
typedef struct {
    int n;
    float from, to;
} fx_trials;

/* A format as the search sees it. */
typedef struct {
    const fx_alphabet *alphabet;
    int sub_block; /* in values */
    fx_integers s;
    bool has_min; /* m has the range of s */

    /* How hard to search; search.c explains each. */
    fx_trials reach, block_scale;
    int n_kept, n_neighbours;
    float discount;
} fx_search;

/* Encodes the n values of a block. Both inputs are overwritten. Lanes that hold a value which is
 * not finite, or is too large for the format, come out meaningless. */
#define fx_search_block FX_KERNEL(fx_search_block)
void fx_search_block(const fx_search *search, int n, vf32 *x, vf32 *importance, fx_fields *out);

/* The same in two steps, for error feedback. This one sets d and dmin, for a format whose blocks
 * have several sub-blocks, from values that are yet to move. */
#define fx_guess_block_scales FX_KERNEL(fx_guess_block_scales)
void fx_guess_block_scales(const fx_search *search, int n, vf32 *x, vf32 *importance,
                           fx_fields *out);

/* This one encodes a run as sub-block j. Its codes come apart, as its values are in another order.
 */
#define fx_search_run FX_KERNEL(fx_search_run)
void fx_search_run(const fx_search *search, fx_run *run, vf32 *importance, int j, fx_fields *out,
                   vu32 *codes);

/* Added to a float below 2^22, this rounds it to an integer, which the sum's low bits then hold. */
#define FX_ROUNDER 0x1.8p23f

#endif
