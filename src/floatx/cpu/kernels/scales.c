#include "scales.h"

#include "elements.h"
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

    /* The next window, as the scales' own stream is too thin for the hardware to follow. */
    const int scale_bytes = fx_formats[tensor->scale.format].block_bytes;
    if (n == FX_TILE && reader->lookahead)
        for (int i = 0; i < FX_TILE * scale_bytes; i += FX_LINE)
            __builtin_prefetch(
                (const void *)((uintptr_t)tensor->scale.data + s->window_end * scale_bytes + i));
}

/* One entry of `window` for each of the tile's n values. `room` holds FX_TILE + FX_LANES. */
static const float *spread(const fx_reader *reader, const float *window, int n, float *room) {
    const int64_t run = reader->tensor->run;
    int64_t phase = reader->scales.phase;
    window += reader->scales.index - reader->scales.window_begin;
    if (run == 1) return window;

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
    return room;
}

void fx_apply_scales(const fx_reader *reader, int n, float *tile) {
    const fx_tensor *tensor = reader->tensor;
    _Alignas(FX_LINE) float room[2][FX_TILE + FX_LINE / 4];

    if (tensor->zero_point.data) {
        const float *zero_point = spread(reader, reader->scales.zero_point, n, room[0]);
        FOR_VECTORS(i, n) store_f32(tile + i, load_f32(tile + i) - load_f32(zero_point + i));
    }
    if (reader->scales.round_codes) round_to(reader->operand_dtype, tile, n);

    const float *scale = spread(reader, reader->scales.scale, n, room[0]);
    if (tensor->bias.data) {
        const float *bias = spread(reader, reader->scales.bias, n, room[1]);
        FOR_VECTORS(i, n)
            store_f32(tile + i, fmadd(load_f32(tile + i), load_f32(scale + i), load_f32(bias + i)));
    } else if (tensor->divide) {
        FOR_VECTORS(i, n) store_f32(tile + i, load_f32(tile + i) / load_f32(scale + i));
    } else {
        FOR_VECTORS(i, n) store_f32(tile + i, load_f32(tile + i) * load_f32(scale + i));
    }
}
