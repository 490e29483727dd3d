#include "scales.h"

#include "formats/elements.h"
#include "formats/packed_int.h"
#include "writer.h"

static void round_to(fx_format dtype, float *values, int n) {
    uint8_t narrow[2 * FX_TILE];
    fx_narrow(values, n, dtype, narrow);
    fx_widen(dtype, narrow, FX_CEIL_DIV(n, FX_LANES) * FX_LANES, values);
}

static void widen_operand(const fx_operand *operand, int64_t first, int n, float *out) {
    if (operand->single) {
        fx_widen(operand->format, operand->data, 1, out);
        const vf32 value = splat(out[0]);
        FOR_VECTORS(i, n) store_f32(out + i, value);
    } else {
        const uint8_t *data = operand->data + first * fx_formats[operand->format].block_bytes;
        fx_widen(operand->format, data, n, out);
    }
}

void fx_fill_scale_window(fx_reader *reader) {
    const fx_tensor *tensor = reader->tensor;
    fx_scale_cursor *s = &reader->scales;
    const int n = (int)FX_MIN(s->row_end - s->index, FX_TILE);
    s->window_begin = s->index, s->window_end = s->index + n;
    if (tensor->packing.bits) {
        fx_widen_groups(reader, s->index - (reader->stored_row - tensor->first_row) * s->per_row,
                        n);
        return;
    }

    widen_operand(&tensor->scale, s->index, n, s->scale);
    if (tensor->zero_point.data) widen_operand(&tensor->zero_point, s->index, n, s->zero_point);
    if (tensor->bias.data) widen_operand(&tensor->bias, s->index, n, s->bias);
    if (tensor->global_scale.data) {
        float global[FX_LANES];
        widen_operand(&tensor->global_scale, 0, 1, global);
        if (tensor->global_divide) {
            FOR_VECTORS(i, n) store_f32(s->scale + i, load_f32(s->scale + i) / global[0]);
        } else {
            FOR_VECTORS(i, n) store_f32(s->scale + i, load_f32(s->scale + i) * global[0]);
        }
    }
    if (reader->operand_dtype != FX_float32) round_to(reader->operand_dtype, s->scale, n);

    /* The next window, as the scales' own stream is too thin for the hardware to follow. Those
     * of columns are the same for every row, and so stay in the caches. */
    const bool is_shared = tensor->n_axes && !tensor->axes[tensor->n_axes - 1].scale_stride;
    const int scale_bytes = fx_formats[tensor->scale.format].block_bytes;
    if (n == FX_TILE && reader->lookahead && !is_shared)
        for (int i = 0; i < FX_TILE * scale_bytes; i += FX_LINE)
            __builtin_prefetch(
                (const void *)((uintptr_t)tensor->scale.data + s->window_end * scale_bytes + i));
}

/* Writes n <= FX_TILE numbers and up to a vector more: each entry of `window` for a run of them,
 * where `phase` of the first run is past. */
FX_INLINE void repeat(const float *window, int64_t run, int64_t phase, int n, float *room) {
    if (run >= FX_LANES) { /* a run's last vector spills over, and the next run writes over that */
        for (int i = 0, end; i < n; i = end, phase = 0) {
            const vf32 value = splat(*window++);
            end = (int)FX_MIN(i + run - phase, n);
            for (int j = i; j < end; j += FX_LANES) store_f32(room + j, value);
        }
    } else { /* lane l takes entry (phase + l) / run, divided by multiplying */
        const uint32_t reciprocal = FX_CEIL_DIV(65536, (uint32_t)run);
        const vu32 lane_steps = lane_numbers() * reciprocal;
        FOR_VECTORS(i, n) {
            const uint32_t position = (uint32_t)phase + i, entry = position * reciprocal >> 16;
            const uint32_t past = position - entry * (uint32_t)run;
            store_f32(room + i,
                      permute(load_f32(window + entry), (lane_steps + past * reciprocal) >> 16));
        }
    }
}

/* One entry of `window` for each of the tile's n values. `room` holds FX_TILE + FX_LANES. */
static const float *spread(const fx_reader *reader, const float *window, int n, float *room) {
    window += reader->scales.index - reader->scales.window_begin;
    if (reader->tensor->run == 1) return window;
    repeat(window, reader->tensor->run, reader->scales.phase, n, room);
    return room;
}

/* What follows a code's value, as constants. */
typedef struct {
    bool subtracts, divides, adds;
} arithmetic;

FX_INLINE vf32 apply(arithmetic a, vf32 x, vf32 zero_point, vf32 scale, vf32 bias) {
    if (a.subtracts) x -= zero_point;
    return a.adds ? fmadd(x, scale, bias) : a.divides ? x / scale : x * scale;
}

FX_INLINE void apply_scales(const fx_reader *reader, int n, float *tile, arithmetic a) {
    const fx_scale_cursor *s = &reader->scales;
    const int64_t run = reader->tensor->run, first = s->index - s->window_begin;
    if (run % FX_LANES == 0) { /* no vector lies in two runs */
        for (int64_t r = first, i = 0, phase = s->phase; i < n; r++, phase = 0) {
            const vf32 zero_point = splat(a.subtracts ? s->zero_point[r] : 0);
            const vf32 scale = splat(s->scale[r]), bias = splat(a.adds ? s->bias[r] : 0);
            for (const int64_t end = FX_MIN(i + run - phase, n); i < end; i += FX_LANES)
                store_f32(tile + i, apply(a, load_f32(tile + i), zero_point, scale, bias));
        }
        return;
    }
    _Alignas(FX_LINE) float room[3][FX_TILE + FX_LINE / 4];
    const float *scale = spread(reader, s->scale, n, room[0]);
    const float *zero_point = a.subtracts ? spread(reader, s->zero_point, n, room[1]) : scale;
    const float *bias = a.adds ? spread(reader, s->bias, n, room[2]) : scale;
    FOR_VECTORS(i, n)
        store_f32(tile + i, apply(a, load_f32(tile + i), load_f32(zero_point + i),
                                  load_f32(scale + i), load_f32(bias + i)));
}

FX_INLINE void apply_scales_with(const fx_reader *reader, int n, float *tile, bool subtracts) {
    if (reader->tensor->bias.data)
        apply_scales(reader, n, tile, (arithmetic){subtracts, false, true});
    else if (reader->tensor->divide)
        apply_scales(reader, n, tile, (arithmetic){subtracts, true, false});
    else
        apply_scales(reader, n, tile, (arithmetic){subtracts, false, false});
}

void fx_apply_scales(const fx_reader *reader, int n, float *tile) {
    const fx_scale_cursor *s = &reader->scales;
    if (s->has_zero_point && !s->round_codes) {
        apply_scales_with(reader, n, tile, true);
        return;
    }
    if (s->has_zero_point) {
        _Alignas(FX_LINE) float room[FX_TILE + FX_LINE / 4];
        const float *zero_point = spread(reader, s->zero_point, n, room);
        FOR_VECTORS(i, n) store_f32(tile + i, load_f32(tile + i) - load_f32(zero_point + i));
    }
    if (s->round_codes) round_to(reader->operand_dtype, tile, n);
    apply_scales_with(reader, n, tile, false);
}

/* A 64-bit division takes some CPUs as long as a thousand products. */
FX_INLINE int64_t quotient(int64_t a, int64_t b) {
    return b & (b - 1) ? a / b : a >> __builtin_ctzll((uint64_t)b);
}

void fx_scale_levels(fx_reader *reader, int n, const fx_unpacked *codes, fx_panel *panel,
                     int group) {
    const fx_tensor *t = reader->tensor;
    if (!t->scale.data) {
        fx_fill_groups(reader, panel, group, n, rescaled(*codes, splat(1), splat(0), splat(0)));
        return;
    }
    fx_scale_cursor *s = &reader->scales;
    const int64_t n_passed = quotient(s->phase + n, t->run),
                  phase = s->phase + n - n_passed * t->run;
    const int n_scales = (int)n_passed + (phase > 0);
    if (s->index < s->window_begin || s->index + n_scales > s->window_end)
        fx_fill_scale_window(reader);

    /* Once for each scale, and then repeated if its run is longer than the panel's. */
    const int shift = reader->scale_shift;
    const int64_t first = s->index - s->window_begin;
    const int64_t run = FX_CEIL_DIV(FX_MIN(t->run, t->cols), FX_GROUP) >> shift;
    _Alignas(FX_LINE) float room[2][FX_TILE + FX_LANES];
    float *const to_scale = panel->scale + (group >> shift), *const to_offset =
                                                                 panel->offset + (group >> shift);
    float *scales = run == 1 ? to_scale : room[0], *offsets = run == 1 ? to_offset : room[1];
    const fx_unpacked unscaled = *codes;
    const bool has_zero_point = s->has_zero_point, has_bias = t->bias.data, divides = t->divide;
    FOR_VECTORS(i, n_scales) {
        const vf32 scale = load_f32(s->scale + first + i);
        const vf32 zero = has_zero_point ? load_f32(s->zero_point + first + i) : splat(0);
        const vf32 bias = has_bias ? load_f32(s->bias + first + i) : splat(0);
        const fx_unpacked u = rescaled(unscaled, divides ? 1.0f / scale : scale, zero, bias);
        store_f32(scales + i, u.scale), store_f32(offsets + i, u.offset);
    }
    if (run > 1) {
        const int n_entries = FX_CEIL_DIV(n, FX_GROUP) >> shift;
        repeat(scales, run, s->phase / FX_GROUP >> shift, n_entries, to_scale);
        repeat(offsets, run, s->phase / FX_GROUP >> shift, n_entries, to_offset);
    }
    panel->is_signed = codes->is_signed;
    s->index += n_passed, s->phase = phase;
}
