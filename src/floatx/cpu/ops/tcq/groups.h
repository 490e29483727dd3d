/* Hands a kernel the groups of one chunk of an fx_tcq_job, as float32. */
#ifndef FLOATX_TCQ_SOURCE_H
#define FLOATX_TCQ_SOURCE_H

#include "tiles/reader.h"
#include "job.h"

typedef struct {
    fx_tcq_job *job;
    fx_reader reader;
    int64_t tiles_left;
    int64_t group; /* the number of the one last handed out */
    int n_values, n_taken;
    _Alignas(64) float tile[FX_TILE];
} fx_group_source;

FX_INLINE void fx_open_groups(fx_group_source *source, fx_tcq_job *job, int64_t chunk) {
    const int64_t tile = chunk * job->chunk_tiles;
    const int64_t row = tile / job->tiles_per_row, col = tile % job->tiles_per_row * FX_TILE;
    source->job = job;
    source->tiles_left = FX_MIN(job->chunk_tiles, job->n_tiles - tile);
    source->group = (row * job->x->cols + col) / FX_TCQ_GROUP - 1;
    source->n_values = source->n_taken = 0;
    fx_open_reader(&source->reader, job->x, FX_float32);
    fx_seek(&source->reader, row, col);
}

/* NULL at the end of the chunk, or once an earlier group has been refused. */
FX_INLINE const float *fx_next_group(fx_group_source *source) {
    if (source->group * FX_TCQ_GROUP >= source->job->fault) return NULL;
    if (source->n_taken == source->n_values) {
        if (!source->tiles_left) return NULL;
        fx_reader *reader = &source->reader;
        const int64_t cols = reader->tensor->cols;
        if (reader->col == cols) fx_seek(reader, reader->row_number + 1, 0);
        source->n_values = (int)FX_MIN(cols - reader->col, FX_TILE), source->n_taken = 0;
        fx_read(reader, source->n_values, source->tile);
        source->tiles_left--;
    }
    source->group++, source->n_taken += FX_TCQ_GROUP;
    return source->tile + source->n_taken - FX_TCQ_GROUP;
}

FX_INLINE void fx_refuse_group(fx_tcq_job *job, int64_t group) {
    fx_report_fault(&job->fault, group * FX_TCQ_GROUP);
}

/* Rounds d into the group's block, or refuses the group. */
FX_INLINE void fx_store_group_scale(fx_tcq_job *job, int64_t group, float d) {
    if (!(d < 65520)) fx_refuse_group(job, group); /* which would round to infinity */
    uint16_t halves[FX_LANES];
    store_f16(halves, splat(d));
    memcpy(job->out + group * FX_TCQ_BYTES(job->options.k), halves, 2);
}

#endif
