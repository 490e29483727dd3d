/* A block of queries on a piece of the context, a tile of tokens at a time: the scores, the running
 * softmax, and the weighted sum of the values. */
#include <stdlib.h>

#include "side.h"
#include "visible.h"

#include "floatx/lanes/exp.h"

typedef struct {
    const fx_attention *call;
    int64_t head, first_row; /* among all heads' rows */
    int n_rows;
    side keys, values;
    fx_softmax softmaxes[FX_QUERY_BLOCK];
    sight sights[FX_QUERY_BLOCK];
    tile_scores *scores, *biases; /* the scores then become weights */
    token_panel panel;
} block;

/* Returns what to free, or NULL if memory runs out. */
static void *allocate(block *b) {
    const fx_attention *call = b->call;
    bool rotated_keys = false, rotated_values = false;
    for (int64_t i = 0; i < call->n_segments; i++) {
        rotated_keys |= is_rotated(call->segments[i].keys);
        rotated_values |= is_rotated(call->segments[i].values);
    }
    size_side(&b->keys, call->key_size, b->n_rows, rotated_keys);
    size_side(&b->values, call->value_size, b->n_rows, rotated_values);

    const int64_t per_row = 2 * FX_TOKEN_TILE + b->keys.plain.step + b->values.plain.step;
    const int64_t panel =
        FX_MAX(b->keys.panel_tokens * b->keys.width, b->values.panel_tokens * b->values.width);
    uint8_t *room = calloc(b->n_rows * per_row + panel + FX_TILE + FX_LINE, sizeof(float));
    if (!room) return NULL;
    b->scores = (tile_scores *)(room + -(uintptr_t)room % FX_LINE);
    b->biases = b->scores + b->n_rows;
    place_side(&b->keys, (float *)(b->biases + b->n_rows));
    place_side(&b->values, plain_row(&b->keys, b->n_rows));
    open_tokens(&b->panel, plain_row(&b->values, b->n_rows));
    return room;
}

static void begin_row(block *b, int r) {
    const int64_t size = b->call->key_size;
    float *query = plain_row(&b->keys, r);
    memcpy(query, (const uint8_t *)b->call->queries + (b->first_row + r) * size * sizeof *query,
           size * sizeof *query);
    FOR_VECTORS(i, size) store_f32(query + i, load_f32(query + i) * b->call->scale);
    rotate_row(&b->keys, r);
    b->softmaxes[r] = (fx_softmax){HIDDEN, 0};
}

__attribute__((noinline)) static void score_tile(block *b, int64_t token, int n) {
    side *keys = &b->keys;
    for (int t = 0; t < n; t += keys->panel_tokens) {
        const int n_panel = FX_MIN(n - t, keys->panel_tokens);
        fill_panel(keys, token + t, n_panel, &b->panel);
        fx_score_panel(keys->rows, &b->panel, n_panel, b->scores, t);
    }
}

/* Brings in the keys' centre, the cap and the mask, and returns the greatest score. */
FX_INLINE float finish_scores(block *b, int r, int n, tile_centre centre) {
    const float *query = plain_row(&b->keys, r), cap = b->call->softcap;
    const float *bias = b->sights[r] == SEES_SOME ? b->biases[r] : NULL;
    float *scores = b->scores[r];
    vf32 lanes = splat(0), peak = splat(HIDDEN);
    FOR_VECTORS(i, centre.size)
        lanes = multiply_add(load_f32(query + i), load_f16(centre.mean + 2 * i), lanes);
    const float of_mean = sum_of_lanes(lanes);
    FOR_VECTORS(t, n) {
        vf32 score = (load_f32(scores + t) + of_mean) * centre.factor;
        if (cap) score = hyperbolic_tangent(score / cap) * cap;
        if (bias) score = biased(score, load_f32(bias + t));
        store_f32(scores + t, score);
        peak = maximum(score, peak);
    }
    return greatest_of_lanes(peak);
}

FX_INLINE void raise_peak(block *b, int r, float peak) {
    const float shrink = first_lane(exponential(splat(b->softmaxes[r].peak - peak)));
    float *sums = plain_row(&b->values, r);
    FOR_VECTORS(i, b->values.plain.step) store_f32(sums + i, load_f32(sums + i) * shrink);
    b->softmaxes[r] = (fx_softmax){peak, b->softmaxes[r].total * shrink};
}

/* Turns the scores into the weights of the stored values, and adds those values' centre. */
FX_INLINE void weigh_scores(block *b, int r, int n, tile_centre centre) {
    const float peak = b->softmaxes[r].peak == HIDDEN ? 0 : b->softmaxes[r].peak;
    float *scores = b->scores[r], *sums = plain_row(&b->values, r);
    vf32 lanes = splat(0);
    FOR_VECTORS(t, n) {
        const vf32 weight = exponential(load_f32(scores + t) - peak);
        store_f32(scores + t, weight * centre.factor);
        lanes += weight;
    }
    const float total = sum_of_lanes(lanes);
    const vf32 of_mean = splat(total * centre.factor);
    b->softmaxes[r].total += total;
    FOR_VECTORS(i, centre.size)
        store_f32(sums + i,
                  multiply_add(of_mean, load_f16(centre.mean + 2 * i), load_f32(sums + i)));
}

__attribute__((noinline)) static void advance_softmax(block *b, int64_t token, int n) {
    const tile_centre of_keys = centre_at(&b->keys, token),
                      of_values = centre_at(&b->values, token);
    for (int r = 0; r < b->n_rows; r++) {
        if (b->sights[r] == SEES_NONE) continue;
        const float peak = finish_scores(b, r, n, of_keys);
        if (peak > b->softmaxes[r].peak) raise_peak(b, r, peak);
    }
    for (int r = 0; r < b->n_rows; r++) {
        if (b->sights[r] == SEES_NONE)
            memset(b->scores[r], 0, sizeof *b->scores);
        else
            weigh_scores(b, r, n, of_values);
    }
}

__attribute__((noinline)) static void add_tile(block *b, int64_t token, int n) {
    side *values = &b->values;
    for (int t = 0; t < n; t += values->panel_tokens) {
        const int n_panel = FX_MIN(n - t, values->panel_tokens);
        fill_panel(values, token + t, n_panel, &b->panel);
        fx_add_panel(values->rows, &b->panel, n_panel, b->scores, t);
    }
}

/* The segment's tiles that begin from one position of the context up to another. */
static void attend_to_segment(block *b, const fx_segment *segment, int64_t begin, int64_t end) {
    const fx_attention *call = b->call;
    begin = FX_CEIL_DIV(FX_MAX(begin - segment->position, 0), FX_TOKEN_TILE) * FX_TOKEN_TILE;
    end = FX_MIN(end - segment->position, segment->n_tokens);
    if (begin >= end) return;
    enter_segment(&b->keys, segment->keys, segment->skip, b->head, call->n_heads);
    enter_segment(&b->values, segment->values, segment->skip, b->head, call->n_heads);
    for (int64_t token = begin; token < end; token += FX_TOKEN_TILE) {
        const int n = (int)FX_MIN(segment->n_tokens - token, FX_TOKEN_TILE);
        bool is_seen = false;
        for (int r = 0; r < b->n_rows; r++) {
            b->sights[r] =
                find_visible(call, b->first_row + r, segment->position + token, n, b->biases[r]);
            is_seen |= b->sights[r] != SEES_NONE;
        }
        if (!is_seen) continue;
        score_tile(b, token, n);
        advance_softmax(b, token, n);
        add_tile(b, token, n);
    }
}

void FX_KERNEL(fx_attention_chunk)(void *context, int64_t chunk) {
    fx_attention_job *job = context;
    const fx_attention *call = &job->call;
    const int64_t piece = chunk % job->n_pieces, number = chunk / job->n_pieces;
    const int64_t row_in_head = number % job->n_blocks * FX_QUERY_BLOCK;
    block b;
    b.call = call, b.head = number / job->n_blocks;
    b.first_row = b.head * call->n_rows + row_in_head;
    b.n_rows = (int)FX_MIN(call->n_rows - row_in_head, FX_QUERY_BLOCK);
    void *room = allocate(&b);
    if (!room) {
        job->lacks_memory = true;
        return;
    }
    for (int r = 0; r < b.n_rows; r++) begin_row(&b, r);
    for (int64_t i = 0; i < call->n_segments; i++)
        attend_to_segment(&b, &call->segments[i], piece * job->piece_tokens,
                          (piece + 1) * job->piece_tokens);
    for (int r = 0; r < b.n_rows; r++) {
        unrotate_row(&b.values, r);
        memcpy(fx_piece_sums(job, piece, b.first_row + r), plain_row(&b.values, r),
               call->value_size * sizeof(float));
        *fx_piece_softmax(job, piece, b.first_row + r) = b.softmaxes[r];
    }
    free(room);
}
