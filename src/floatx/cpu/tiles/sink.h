/* Where a tile function's vectors go: into a tile, or straight into a dot product or out to memory,
 * which spares a store and a load for each. The kind is a constant, so only one is compiled. */
#ifndef FLOATX_SINK_H
#define FLOATX_SINK_H

#include "reader.h"

/* Reads n_tiles >= 1 whole tiles, and returns their products with `x`, summed in lanes. */
typedef vf32 fx_dot_function(fx_reader *reader, const float *x, int n_tiles);

#define FX_DECLARE_DOT_FUNCTION(name, ...) fx_dot_function FX_KERNEL(fx_dot_##name);
FX_GGUF_FORMATS(FX_DECLARE_DOT_FUNCTION)
FX_ELEMENT_FORMATS(FX_DECLARE_DOT_FUNCTION) /* for readers whose scales are `fused` */
FX_DECLARE_DOT_FUNCTION(packed_int, )
#undef FX_DECLARE_DOT_FUNCTION

/* Only x86 has streaming stores. */
#define FX_STREAMS_VECTORS (FX_LANES >= 8)

typedef struct {
    enum { FX_TILE_SINK, FX_DOT_SINK, FX_STREAM_SINK } kind;
    float *out;
    const float *x;
    vf32 sums[4]; /* taking turns, to hide the latency of the additions */
    vf32 previous;
    vu32 window; /* the lanes of (previous, values) that are stored */
} fx_sink;

FX_INLINE fx_sink fx_tile_sink(float *out) { return (fx_sink){FX_TILE_SINK, .out = out}; }
FX_INLINE fx_sink fx_dot_sink(const float *x) { return (fx_sink){FX_DOT_SINK, .x = x}; }
/* Streams to the aligned `lines`, `lag` lanes behind: it begins with the last of `previous`. */
FX_INLINE fx_sink fx_stream_sink(float *lines, vf32 previous, int lag) {
    return (fx_sink){FX_STREAM_SINK, .out = lines, .previous = previous,
                     .window = lane_numbers() + (uint32_t)(FX_LANES - lag)};
}

FX_INLINE vf32 fx_sink_sum(const fx_sink *sink) {
    return (sink->sums[0] + sink->sums[1]) + (sink->sums[2] + sink->sums[3]);
}

/* Takes values i onwards of the tile. */
FX_INLINE void fx_emit(fx_sink *sink, int i, vf32 values) {
    if (sink->kind == FX_DOT_SINK) {
        const vf32 sum = multiply_add(values, load_f32(sink->x + i), sink->sums[0]);
        sink->sums[0] = sink->sums[1], sink->sums[1] = sink->sums[2];
        sink->sums[2] = sink->sums[3], sink->sums[3] = sum;
#if FX_STREAMS_VECTORS
    } else if (sink->kind == FX_STREAM_SINK) {
        stream_window(sink->out + i, sink->previous, values, sink->window);
        sink->previous = values;
#endif
    } else {
        store_f32(sink->out + i, values);
    }
}

#endif
