/* Encodes GGUF blocks, FX_LANES consecutive ones at a time (encoder.h). */
#include <stdlib.h>

#include "blocks.h"
#include "ops/quantize/source.h"

#include "floatx/encode/direct.h"

/* Consecutive blocks that wait to be encoded together. It is too large for a small stack. */
typedef struct {
    const fx_encode_job *job;
    const fx_encoder *encoder;
    int block_values, block_bytes;
    int n;            /* blocks */
    int64_t position; /* of the first value, in C order */
    const uint8_t *values[FX_LANES], *importance[FX_LANES];
    _Alignas(64) float copies[FX_LANES][FX_MAX_BLOCK]; /* of values that cannot be read in place */

    /* A block to each lane. */
    vf32 x[FX_MAX_BLOCK], weights[FX_MAX_BLOCK];
    fx_fields fields;
} batch;

/* Encodes the batch and empties it, or reports a fault. */
static bool flush(batch *b) {
    const fx_encoder *e = b->encoder;
    const int n = b->block_values;
    for (int l = b->n; l < FX_LANES; l++)
        b->values[l] = b->values[0], b->importance[l] = b->importance[0];

    fx_load_lanes(b->values, n, b->x);
    const fx_places places = {b->position, n, b->n};
    if (!fx_require_encodable(&e->search, b->x, n, places, b->job->fault)) return false;

    const fx_format format = b->job->target->format;
    if (!b->job->importance && fx_direct_bits(format)) {
        const fx_direct_scales scales = fx_round_directly(format, b->x, b->fields.codes);
        b->fields.d = scales.d, b->fields.dmin = -scales.min;
    } else {
        if (b->job->importance)
            fx_load_lanes(b->importance, n, b->weights);
        else
            for (int i = 0; i < n; i++) b->weights[i] = splat(1);
        fx_search_block(&e->search, n, b->x, b->weights, &b->fields);
    }

    uint8_t bytes[FX_LANES * FX_MAX_BLOCK];
    fx_pack_lanes(e, &b->fields, b->block_bytes, bytes);
    memcpy((uint8_t *)b->job->target->data + b->position / n * b->block_bytes, bytes,
           (size_t)b->n * b->block_bytes);
    b->position += b->n * n, b->n = 0;
    return true;
}

static void encode_chunk(const fx_encode_job *job, int64_t chunk, batch *b) {
    const fx_format format = job->target->format;
    fx_source source;
    fx_open_source(&source, job, chunk);

    b->job = job, b->encoder = &fx_encoders[format], b->n = 0, b->position = fx_position(&source);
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
    uint8_t *room = malloc(sizeof(batch) + FX_SLACK);
    if (room)
        encode_chunk(job, chunk, fx_aligned(room));
    else
        fx_report_fault(job->fault, FX_NO_MEMORY);
    free(room);
}
