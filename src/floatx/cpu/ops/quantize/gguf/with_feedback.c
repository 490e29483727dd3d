/* Encodes GGUF blocks with error feedback (../feedback/strip.h), a row to each lane.
 *
 * A run is a sub-block. Its scales are chosen when its turn comes, for the values as feedback has
 * left them. Only a block's own scales, which its sub-blocks share, are chosen beforehand. */
#include "blocks.h"

typedef struct {
    const fx_feedback_job *job;
    const fx_encoder *encoder;
    int block_values, block_bytes;
    int64_t n_blocks; /* in a row */
    bool is_one_run;  /* a block, which then need not wait for its neighbours */
    vf32 x[FX_MAX_BLOCK], weights[FX_MAX_BLOCK];
    fx_fields fields[];
} workspace;

FX_INLINE fx_fields *fields_of(workspace *w, fx_rows rows, int64_t block) {
    return w->fields + (w->is_one_run ? 0 : rows.vector * w->n_blocks + block);
}

/* Checks the values, and chooses the scales that its sub-blocks share. */
static bool open_block(workspace *w, fx_rows rows, int64_t block) {
    const fx_feedback *f = &w->job->feedback;
    const int n = w->block_values;
    const uint8_t *values[FX_LANES];
    for (int l = 0; l < FX_LANES; l++) {
        const int64_t row = rows.first + FX_MIN(l, rows.n - 1);
        values[l] = (const uint8_t *)(w->job->values + row * f->cols + block * n);
    }
    fx_load_lanes(values, n, w->x);
    const fx_places places = {rows.first * f->cols + block * n, f->cols, rows.n};
    if (!fx_require_encodable(&w->encoder->search, w->x, n, places, w->job->fault)) return false;
    if (!w->is_one_run) {
        for (int i = 0; i < n; i++) w->weights[i] = splat(f->costs[block * n + i]);
        fx_guess_block_scales(&w->encoder->search, n, w->x, w->weights, fields_of(w, rows, block));
    }
    return true;
}

static void close_block(workspace *w, fx_rows rows, int64_t block) {
    uint8_t bytes[FX_LANES * FX_MAX_BLOCK];
    fx_pack_lanes(w->encoder, fields_of(w, rows, block), w->block_bytes, bytes);
    for (int l = 0; l < rows.n; l++) {
        const int64_t number = (rows.first + l) * w->n_blocks + block;
        memcpy(w->job->blocks + number * w->block_bytes, bytes + l * w->block_bytes,
               w->block_bytes);
    }
}

static void round_run(void *state, fx_run *run) {
    workspace *w = state;
    const fx_feedback *f = &w->job->feedback;
    const int32_t *cols = f->order + run->place;
    const int64_t block = cols[0] / w->block_values, start = block * w->block_values;
    fx_fields *fields = fields_of(w, run->rows, block);
    vu32 codes[FX_MAX_RUN];
    for (int j = 0; j < run->n; j++) w->weights[j] = splat(f->costs[cols[j]]);
    fx_search_run(&w->encoder->search, run, w->weights, (int)(cols[0] - start) / run->n, fields,
                  codes);
    for (int j = 0; j < run->n; j++) fields->codes[cols[j] - start] = codes[j];
    if (w->is_one_run) close_block(w, run->rows, block);
}

static void encode_strip(workspace *w, int64_t strip) {
    const int n_vectors = fx_strip_vectors(w->job, strip);
    bool is_sound = true;
    for (int v = 0; v < n_vectors; v++)
        for (int64_t block = 0; block < w->n_blocks; block++)
            is_sound &= open_block(w, fx_rows_of(w->job, strip, v), block);
    if (!is_sound) return;
    fx_feed_back(w->job, strip, w->encoder->search.sub_block, round_run, w);
    if (w->is_one_run || *w->job->fault != FX_NO_FAULT) return;
    for (int v = 0; v < n_vectors; v++)
        for (int64_t block = 0; block < w->n_blocks; block++)
            close_block(w, fx_rows_of(w->job, strip, v), block);
}

void FX_KERNEL(fx_feed_gguf_chunk)(void *context, int64_t strip) {
    const fx_feedback_job *job = context;
    const fx_encoder *encoder = &fx_encoders[job->format];
    const fx_format_info info = fx_formats[job->format];
    const int64_t n_blocks = job->feedback.cols / info.block_values;
    const bool is_one_run = info.block_values == encoder->search.sub_block;
    const int64_t n_fields = is_one_run ? 1 : FX_STRIP_VECTORS * n_blocks;
    uint8_t *room = malloc(sizeof(workspace) + n_fields * sizeof(fx_fields) + FX_SLACK);
    if (!room) {
        fx_report_fault(job->fault, FX_NO_MEMORY);
        return;
    }
    workspace *w = fx_aligned(room);
    w->job = job, w->encoder = encoder, w->n_blocks = n_blocks, w->is_one_run = is_one_run;
    w->block_values = info.block_values, w->block_bytes = info.block_bytes;
    encode_strip(w, strip);
    free(room);
}

fx_gguf_runs FX_KERNEL(fx_runs_of)(fx_format format) {
    const fx_search *search = &fx_encoders[format].search;
    return (fx_gguf_runs){search->sub_block, search->alphabet->together};
}
