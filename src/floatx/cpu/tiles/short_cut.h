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

#endif
