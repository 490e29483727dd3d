/* A panel of tokens, as the products load it.
 *
 * Any format can be decoded to floats, which pays when many rows of queries meet it. For a few, the
 * products finish the decoding themselves: that spares a store and a load for each vector, and a
 * trellis's look-ups then overlap the arithmetic. */
#ifndef FLOATX_ATTENTION_TOKENS_H
#define FLOATX_ATTENTION_TOKENS_H

#include "formats/trellis.h"
#include "tiles/panel.h"

/* Products take tokens in multiples of PANEL_STEP. */
enum { PANEL_STEP = 16, PANEL_TOKENS = 2 * PANEL_STEP };

/* In the trellis forms a group is one token, or if PAIRED two. */
#define FOR_FORMS(X) X(FLOATS) X(LEVELS) X(TCQ2) X(TCQ3) X(TCQ2_PAIRED) X(TCQ3_PAIRED)
#define FORM_NAME(name) name,
typedef enum { FOR_FORMS(FORM_NAME) } token_form;

typedef struct {
    token_form form;
    int64_t width; /* of a token, in whole vectors */
    float *floats; /* with room for a tile more */
    fx_panel levels;
    uintptr_t next; /* where the next panel is likely to be stored, but for FLOATS */
    int token_bytes;

    const uint8_t *groups;
    const double *pairs;
    float scales[PANEL_TOKENS];    /* which loads leave out */
    float signs[FX_TCQ_GROUP / 2]; /* of a pair's second run */
} token_panel;

FX_INLINE bool is_trellis(token_form form) { return form >= TCQ2; }

/* How many tokens a load gives. */
FX_INLINE int tokens_at_once(token_form form) { return form >= TCQ2_PAIRED ? 2 : 1; }

FX_INLINE int64_t width_of(const token_panel *p, token_form form) {
    return is_trellis(form) ? FX_TCQ_GROUP / tokens_at_once(form) : p->width;
}

/* Loops advance by units of so many channels, by which every address grows evenly. */
FX_INLINE int unit_of(token_form form) {
    return form == FLOATS ? FX_LANES : FX_MAX(form == LEVELS ? FX_GROUP : 8, FX_LANES);
}

/* Vector j, a constant, from that unit on. `item` numbers the tokens, or their pairs. */
FX_INLINE void load_tokens(const token_panel *p, token_form form, int64_t item, int64_t unit, int j,
                           vf32 *v) {
    const int later = j * FX_LANES, k = form == TCQ2 || form == TCQ2_PAIRED ? 2 : 3;
    const int64_t channel = unit * unit_of(form) + later;
    if (form == FLOATS) {
        *v = load_f32(p->floats + item * p->width + channel);
    } else if (form == LEVELS) {
        const int64_t group =
            item * (p->width >> __builtin_ctz(FX_GROUP)) + unit + later / FX_GROUP;
        *v = multiply_add(to_f32(load_i8(p->levels.levels + group * FX_GROUP + later % FX_GROUP)),
                          splat(p->levels.scale[group]), splat(p->levels.offset[group]));
    } else {
        const uint8_t *block = p->groups + item * FX_TCQ_BYTES(k);
        const int64_t eight = unit * (unit_of(form) / 8);
        load_levels(block, k, p->pairs, eight, later, FX_LANES, v);
        if (tokens_at_once(form) == 1) return;
        vf32 first = *v, second, signs = load_f32(p->signs + channel); /* as in decode_runs */
        load_levels(block, k, p->pairs, eight, later + 64, FX_LANES, &second);
        v[0] = multiply_add(second, signs, first), v[1] = multiply_add(-second, signs, first);
    }
}

/* Products ask for the next panel bit by bit. All at once, it would stall them. */
FX_INLINE void prefetch_next(const token_panel *p, token_form form, int64_t first, int n_bytes) {
    for (int i = 0; form != FLOATS && i < n_bytes; i += FX_LINE)
        __builtin_prefetch((const void *)(p->next + first + i));
}

FX_INLINE void open_tokens(token_panel *p, float *floats) {
    p->floats = floats, p->token_bytes = 0, p->levels.may_borrow = false;
    FOR_VECTORS(i, 64)
        store_f32(p->signs + i, with_signs_of_run(splat(1), 64, (64 + i) / FX_LANES));
}

FX_INLINE void lend_groups(token_panel *p, const fx_reader *reader) {
    const bool is_tcq3 = reader->tensor->format == FX_tcq3, is_paired = p->width < FX_TCQ_GROUP;
    const int group_bytes = fx_formats[reader->tensor->format].block_bytes;
    const int n_groups = (int)(reader->cols / FX_TCQ_GROUP);
    p->form = is_paired ? (is_tcq3 ? TCQ3_PAIRED : TCQ2_PAIRED) : (is_tcq3 ? TCQ3 : TCQ2);
    p->groups = reader->row, p->pairs = reader->tensor->side[FX_TCQ_PAIRS];
    for (int g = 0; g < n_groups; g++) {
        const float scale = first_lane(load_f16(p->groups + g * group_bytes));
        p->scales[g << is_paired] = p->scales[(g << is_paired) + is_paired] = scale;
    }
}

/* Takes the reader's run, of n tokens in whole steps, in a form other than FLOATS if it has one. */
FX_INLINE bool take_undecoded(token_panel *p, fx_reader *reader, int n) {
    const fx_format_info *format = &fx_formats[reader->tensor->format];
    if (FX_LANES == 1 || reader->cols > FX_PANEL || reader->tensor->adjustments.any) return false;
    if (reader->rotated_run == p->width && p->width >= 64) {
        lend_groups(p, reader);
    } else if (format->gguf_type >= 0 && format->traits & FX_INTEGER_LEVELS) {
        p->form = LEVELS;
        fx_panel_function_of(reader->tensor->format)(reader, (int)reader->cols, &p->levels, 0);
    } else {
        return false;
    }
    p->token_bytes = (int)p->width * format->block_bytes / format->block_values;
    p->next = (uintptr_t)reader->row + n * p->token_bytes;
    return true;
}

#endif
