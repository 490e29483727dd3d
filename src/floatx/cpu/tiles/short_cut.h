/* Ways from a reader to a writer that are quicker than a tile of float32 at a time. */
#ifndef FLOATX_SHORT_CUT_H
#define FLOATX_SHORT_CUT_H

#include "writer.h"

/* Decodes up to n_tiles whole tiles, and leaves the reader before the first that it cannot take. */
typedef void fx_short_cut(fx_reader *reader, fx_writer *writer, int64_t n_tiles, void *context);

/* To streamed float32, if FX_STREAMS_VECTORS; for the trellis formats, with 16 lanes. */
#define FX_DECLARE_STREAM_FUNCTION(name, ...) fx_short_cut FX_KERNEL(fx_stream_##name);
FX_GGUF_FORMATS(FX_DECLARE_STREAM_FUNCTION)
FX_TRELLIS_FORMATS(FX_DECLARE_STREAM_FUNCTION)
#undef FX_DECLARE_STREAM_FUNCTION

/* For a short cut to 16-bit numbers. Gives one tile to the sink, or returns false having done
 * nothing. The last two arguments are constants of its own. */
typedef bool fx_halves_function(fx_reader *reader, void *context, fx_sink *sink, fx_format format,
                                int run);

FX_INLINE void fx_write_halves(fx_halves_function *tile, fx_format format, int run, bool streams,
                               fx_reader *reader, fx_writer *writer, int64_t n_tiles,
                               void *context) {
    if (streams && fx_can_lend_stream(writer)) {
        fx_sink sink = fx_lend_stream(writer);
        for (; n_tiles && tile(reader, context, &sink, format, run); n_tiles--)
            sink.out += FX_TILE / 2;
        fx_return_stream(writer, &sink);
        return;
    }
    if (fx_writes_directly(writer)) { /* so there is room for all the tiles that are read */
        fx_sink sink = fx_tile_sink((float *)writer->next);
        for (; n_tiles && tile(reader, context, &sink, format, run); n_tiles--) {
            fx_prefetch_output(sink.out, 2 * FX_TILE);
            sink.out += FX_TILE / 2;
        }
        writer->next = (uint8_t *)sink.out;
        return;
    }
    fx_writer w = *writer;
    w.dtype = FX_bfloat16; /* only its size matters */
    for (; n_tiles && !(streams && fx_can_lend_stream(&w)); n_tiles--) {
        fx_sink sink = fx_tile_sink((float *)fx_next_output(&w));
        if (!tile(reader, context, &sink, format, run)) break;
        fx_write_output(&w, FX_TILE);
    }
    writer->next = w.next, writer->n_waiting = w.n_waiting;
}

/* `streams` tells whether `tile` takes a stream sink. */
#define FX_SHORT_CUT(name, tile, format, run, streams)                                       \
    static void name(fx_reader *reader, fx_writer *writer, int64_t n_tiles, void *context) { \
        fx_write_halves(tile, format, run, streams, reader, writer, n_tiles, context);       \
    }

#endif
