/* Encodes GGUF blocks, FX_LANES of them at a time (encoder.h). */
#include <stdlib.h>

#include "direct.h"
#include "pack.h"
#include "simd/transpose.h"
#include "ops/quantize/source.h"

typedef struct {
    void (*pack)(const fx_fields *, vu32 *block);
    fx_search search;
} encoder;

#define SEARCH(name, alphabet, ...) \
    [FX_##name] = {pack_##name, {&FX_ALPHABET(alphabet), __VA_ARGS__}}

// clang-format off
static const encoder encoders[FX_FORMAT_COUNT] = {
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

/* Where a format has one, this takes the place of the search when no importance is given. */
static void (*const direct[FX_FORMAT_COUNT])(const fx_alphabet *, const vf32 *x, fx_fields *) = {
    [FX_q4_0] = round_by_extreme, [FX_q4_1] = round_by_range,     [FX_q5_0] = round_by_extreme,
    [FX_q5_1] = round_by_range,   [FX_q8_0] = round_by_magnitude,
};

/* Consecutive blocks that wait to be encoded together. It is too large for a small stack. */
typedef struct {
    const fx_encode_job *job;
    const encoder *encoder;
    int block_values, block_bytes;
    int n;            /* blocks */
    int64_t position; /* of the first value, in C order */
    const uint8_t *values[FX_LANES], *importance[FX_LANES];
    _Alignas(64) float copies[FX_LANES][FX_MAX_BLOCK]; /* of values that cannot be read in place */

    /* A block to each lane. */
    vf32 x[FX_MAX_BLOCK], weights[FX_MAX_BLOCK];
    fx_fields fields;
} batch;

/* Lane l of out[i] gets float i of block l. */
static void load_lanes(const uint8_t *const blocks[FX_LANES], int n, vf32 *out) {
    for (int i = 0; i < n; i += FX_LANES) {
        vf32 square[FX_LANES];
        FX_UNROLL
        for (int l = 0; l < FX_LANES; l++) square[l] = load_f32(blocks[l] + 4 * i);
        transpose(square);
        FX_UNROLL
        for (int l = 0; l < FX_LANES; l++) out[i + l] = square[l];
    }
}

/* The other way. Going backwards lets each block's start overwrite what the one before spilt. */
static void store_lanes(const vu32 *words, int block_bytes, int n_blocks, uint8_t *out) {
    uint8_t bytes[FX_LANES * FX_MAX_BLOCK];
    for (int i = (block_bytes - 1) / 4 / FX_LANES * FX_LANES; i >= 0; i -= FX_LANES) {
        vf32 square[FX_LANES];
        FX_UNROLL
        for (int l = 0; l < FX_LANES; l++) square[l] = as_f32(words[i + l]);
        transpose(square);
        FX_UNROLL
        for (int l = 0; l < FX_LANES; l++) store_f32(bytes + l * block_bytes + 4 * i, square[l]);
    }
    memcpy(out, bytes, (size_t)n_blocks * block_bytes);
}

/* The least number that rounds to a float16 infinity. */
#define F16_OVERFLOW 65520.0f

/* In each lane, a value that the format cannot hold, or else zero. That is the first which is not
 * finite, or one that would need d or dmin to overflow. */
static vf32 unencodable(const fx_search *search, const vf32 *x, int n) {
    const float most_s = FX_MAX(-search->s.least, search->s.most);
    const fx_extent extent = fx_extent_of(x, n);
    vf32 culprit = splat(0), d = extent.extreme / search->alphabet->lowest;
    if (search->has_min) {
        const vf32 low = most_s > 1 ? minimum(extent.low, splat(0)) : extent.low;
        d = (extent.high - low) / search->alphabet->highest;
        culprit = choose(less(absolute(low), splat(F16_OVERFLOW * most_s)), culprit, low);
    }
    culprit = choose(less(absolute(d), splat(F16_OVERFLOW * most_s)), culprit, extent.extreme);
    for (int i = n - 1; i >= 0; i--) culprit = choose(is_not_finite(x[i]), x[i], culprit);
    return culprit;
}

/* Reports the first block's fault, if any has one. */
static bool require_encodable(const batch *b) {
    const vf32 *x = b->x;
    vi32 largest = (vi32)splat_u32(0);
    for (int i = 0; i < b->block_values; i++)
        largest = maximum_i32(largest, (vi32)as_u32(absolute(x[i])));
    if (!mask_bits(less_i32((vi32)as_u32(splat(65504)), largest))) return true;

    uint32_t culprits[FX_LANES];
    store_f32(culprits, unencodable(&b->encoder->search, x, b->block_values));
    for (int l = 0; l < b->n; l++) {
        if (!culprits[l]) continue;
        int i = 0;
        while (i < b->block_values - 1 && memcmp(b->values[l] + 4 * i, &culprits[l], 4)) i++;
        fx_report_fault(b->job->fault, b->position + l * b->block_values + i);
        return false;
    }
    return true;
}

/* Encodes the batch and empties it, or reports a fault. */
static bool flush(batch *b) {
    const encoder *e = b->encoder;
    const int n = b->block_values;
    for (int l = b->n; l < FX_LANES; l++)
        b->values[l] = b->values[0], b->importance[l] = b->importance[0];

    load_lanes(b->values, n, b->x);
    if (!require_encodable(b)) return false;

    const fx_format format = b->job->target->format;
    if (!b->job->importance && direct[format]) {
        direct[format](e->search.alphabet, b->x, &b->fields);
    } else {
        if (b->job->importance)
            load_lanes(b->importance, n, b->weights);
        else
            for (int i = 0; i < n; i++) b->weights[i] = splat(1);
        fx_search_block(&e->search, n, b->x, b->weights, &b->fields);
    }

    vu32 words[FX_MAX_BLOCK / 4];
    for (int i = 0; i < FX_CEIL_DIV(b->block_bytes, 4 * FX_LANES) * FX_LANES; i++)
        words[i] = splat_u32(0);
    e->pack(&b->fields, words);
    store_lanes(words, b->block_bytes, b->n,
                (uint8_t *)b->job->target->data + b->position / n * b->block_bytes);
    b->position += b->n * n, b->n = 0;
    return true;
}

static void encode_chunk(const fx_encode_job *job, int64_t chunk, batch *b) {
    const fx_format format = job->target->format;
    fx_source source;
    fx_open_source(&source, job, chunk);

    b->job = job, b->encoder = &encoders[format], b->n = 0, b->position = fx_position(&source);
    b->block_values = fx_formats[format].block_values;
    b->block_bytes = fx_formats[format].block_bytes;
    const uint8_t *row_importance = NULL;
    while (fx_next_values(&source)) {
        if (job->importance && fx_starts_row(&source))
            row_importance = fx_locate_row(job->importance, source.row).data;
        for (int i = 0; i < source.n; i += b->block_values) {
            b->values[b->n] = source.values + 4 * i;
            if (source.values == (const uint8_t *)source.tile) {
                FOR_VECTORS(k, b->block_values)
                    store_f32(b->copies[b->n] + k, load_f32(source.tile + i + k));
                b->values[b->n] = (const uint8_t *)b->copies[b->n];
            }
            b->importance[b->n] = row_importance ? row_importance + 4 * (source.col + i) : NULL;
            if (++b->n == FX_LANES && !flush(b)) return;
        }
    }
    if (b->n) flush(b);
}

void FX_KERNEL(fx_encode_gguf_chunk)(void *context, int64_t chunk) {
    const fx_encode_job *job = context;
    uint8_t *room = malloc(sizeof(batch) + _Alignof(batch));
    if (room)
        encode_chunk(job, chunk, (batch *)(room + -(uintptr_t)room % _Alignof(batch)));
    else
        fx_report_fault(job->fault, FX_NO_MEMORY);
    free(room);
}
