/* Writes float32 tiles to a contiguous output of any dtype and alignment.
 *
 * Streaming stores need whole, aligned cache lines, which the rows of an output are not. So a
 * streamed tile may pass through a small stage, and leave it in lines; the odd bytes wait just
 * before the stage for the next tile. The end of an output passes through the stage too, so that
 * kernels may always work in whole tiles. */
#ifndef FLOATX_WRITER_H
#define FLOATX_WRITER_H

#include "sink.h"

#define FX_WRITE_AHEAD 2048 /* bytes; ordinary stores must first own their lines */

/* Compiles `statement` for each of the three output types, with the constant `name` for it. */
#define FX_WITH_DTYPE(dtype, name, statement)   \
    do {                                        \
        if ((dtype) == FX_bfloat16) {           \
            const fx_format name = FX_bfloat16; \
            statement;                          \
        } else if ((dtype) == FX_float16) {     \
            const fx_format name = FX_float16;  \
            statement;                          \
        } else {                                \
            const fx_format name = FX_float32;  \
            statement;                          \
        }                                       \
    } while (0)

/* Rounds n floats to `dtype`. It may read and write up to a whole tile. */
FX_INLINE void fx_narrow(const float *tile, int n, fx_format dtype, uint8_t *out) {
    if (dtype == FX_bfloat16) {
        for (int i = 0; i < n; i += 2 * FX_LANES)
            store_bf16_pair(out + 2 * i, load_f32(tile + i), load_f32(tile + i + FX_LANES));
    } else if (dtype == FX_float16) {
        for (int i = 0; i < n; i += FX_LANES) store_f16(out + 2 * i, load_f32(tile + i));
    } else {
        for (int i = 0; i < n; i += FX_LANES) store_f32(out + 4 * i, load_f32(tile + i));
    }
}

typedef struct {
    _Alignas(FX_LINE) float tile[FX_TILE];
    _Alignas(FX_LINE) uint8_t stage[FX_LINE + 4 * FX_TILE];
} fx_writer_buffers;

typedef struct {
    fx_writer_buffers *buffers;
    uint8_t *next, *end;
    ptrdiff_t n_waiting; /* bytes */
    fx_format dtype;
    bool stream;
} fx_writer;

FX_INLINE int fx_dtype_bytes(fx_format dtype) { return dtype == FX_float32 ? 4 : 2; }

FX_INLINE fx_writer fx_open_writer(fx_writer_buffers *buffers, uint8_t *out, int64_t n_values,
                                   fx_format dtype, bool stream) {
    return (fx_writer){buffers, out, out + n_values * fx_dtype_bytes(dtype), 0, dtype, stream};
}

FX_INLINE bool fx_writes_directly(const fx_writer *w) {
    return !w->stream && w->end - w->next >= FX_TILE * fx_dtype_bytes(w->dtype) &&
           (uintptr_t)w->next % fx_dtype_bytes(w->dtype) == 0;
}

/* Room for the next tile in the output's dtype. */
FX_INLINE uint8_t *fx_next_output(const fx_writer *w) {
    return fx_writes_directly(w) ? w->next : w->buffers->stage + FX_LINE;
}

/* Room for the next tile in float32. */
FX_INLINE float *fx_next_tile(const fx_writer *w) {
    return w->dtype == FX_float32 ? (float *)fx_next_output(w) : w->buffers->tile;
}

FX_INLINE void fx_stream_stage(fx_writer *w, int n_bytes) {
    uint8_t *stage = w->buffers->stage + FX_LINE;
    const uint8_t *from = stage - w->n_waiting, *end = stage + n_bytes;
    if ((uintptr_t)w->next % FX_LINE) {
        const ptrdiff_t head = FX_MIN((ptrdiff_t)(-(uintptr_t)w->next % FX_LINE), end - from);
        memcpy(w->next, from, head);
        w->next += head, from += head;
    }
    for (; end - from >= FX_LINE; from += FX_LINE, w->next += FX_LINE) stream_line(w->next, from);
    w->n_waiting = end - from;
    for (int i = -FX_LINE; i < 0; i += 4 * FX_LANES) store_u32(stage + i, load_u32(end + i));
}

/* Whether a kernel may stream from its registers, between fx_lend_stream and fx_return_stream. Its
 * tiles must end with a line: one left half written makes Ice Lake twice as slow. */
FX_INLINE bool fx_can_lend_stream(const fx_writer *w) {
    return FX_STREAMS_VECTORS && w->stream && (uintptr_t)w->next % FX_LINE == 0 &&
           w->n_waiting % 4 == 0 && w->n_waiting < (ptrdiff_t)sizeof(vf32);
}

FX_INLINE fx_sink fx_lend_stream(const fx_writer *w) {
    const vf32 previous = load_f32(w->buffers->stage + FX_LINE - sizeof(vf32));
    return fx_stream_sink((float *)w->next, previous, (int)w->n_waiting / 4);
}

FX_INLINE void fx_return_stream(fx_writer *w, const fx_sink *sink) {
    w->next = (uint8_t *)sink->out;
    store_f32(w->buffers->stage + FX_LINE - sizeof(vf32), sink->previous);
}

/* With 8 lanes, the shuffles that it takes cost more than a way through the stage. */
#define FX_STREAMS_NARROWED (FX_LANES == 16)

/* Rounds values i onwards of a tile, two vectors of them, into a sink of 16-bit numbers. */
FX_INLINE void fx_emit_narrowed(fx_sink *sink, int i, vf32 a, vf32 b, fx_format dtype) {
#if FX_STREAMS_NARROWED
    if (sink->kind == FX_STREAM_SINK) {
        fx_emit(sink, i / 2, (vf32)(dtype == FX_float16 ? f16_pair(a, b) : bf16_pair(a, b)));
        return;
    }
#endif
    uint8_t *out = (uint8_t *)sink->out + 2 * i;
    if (dtype == FX_bfloat16)
        store_bf16_pair(out, a, b);
    else
        store_f16(out, a), store_f16(out + 2 * FX_LANES, b);
}

FX_INLINE void fx_prefetch_output(const void *tile, int tile_bytes) {
    for (int i = 0; i < tile_bytes; i += FX_LINE)
        __builtin_prefetch((const void *)((uintptr_t)tile + FX_WRITE_AHEAD + i), 1);
}

/* Passes on the first n values of fx_next_output. */
FX_INLINE void fx_write_output(fx_writer *w, int n) {
    const int n_bytes = n * fx_dtype_bytes(w->dtype);
    if (w->stream) {
        fx_stream_stage(w, n_bytes);
    } else {
        if (!fx_writes_directly(w)) memcpy(w->next, w->buffers->stage + FX_LINE, n_bytes);
        fx_prefetch_output(w->next, FX_TILE * fx_dtype_bytes(w->dtype));
        w->next += n_bytes;
    }
}

/* Passes on the first n values of fx_next_tile. */
FX_INLINE void fx_write_tile(fx_writer *w, int n) {
    const float *tile = w->buffers->tile;
    if (FX_STREAMS_NARROWED && w->dtype != FX_float32 && n == FX_TILE && fx_can_lend_stream(w)) {
        fx_sink sink = fx_lend_stream(w);
        FX_UNROLL
        for (int i = 0; i < FX_TILE; i += 2 * FX_LANES)
            fx_emit_narrowed(&sink, i, load_f32(tile + i), load_f32(tile + i + FX_LANES), w->dtype);
        sink.out += FX_TILE / 2;
        fx_return_stream(w, &sink);
        return;
    }
    if (w->dtype != FX_float32) {
        if (n == FX_TILE)
            fx_narrow(tile, FX_TILE, w->dtype, fx_next_output(w));
        else
            fx_narrow(tile, n, w->dtype, fx_next_output(w));
    }
    fx_write_output(w, n);
}

FX_INLINE void fx_close_writer(fx_writer *w) {
    if (!w->stream) return;
    memcpy(w->next, w->buffers->stage + FX_LINE - w->n_waiting, w->n_waiting);
    stream_fence();
}

#endif
