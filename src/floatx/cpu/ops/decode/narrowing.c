#include "narrowing.h"

#include "formats/elements.h"
#include "tiles/scales.h"

/* `run` is 1, 128 or FX_TILE, which stands for any longer one too. */
FX_INLINE bool narrow_e4m3(fx_reader *reader, void *context, fx_sink *sink, fx_format dtype,
                           int run) {
    (void)context;
    if (run == FX_TILE && reader->scales.phase + FX_TILE > reader->tensor->run) return false;
    const float *scales = fx_tile_scales(reader);
    const uint8_t *data = reader->row + reader->col;
    fx_prefetch(reader, data, FX_TILE);
    vf32 scale = splat(0);
    FX_UNROLL
    for (int i = 0; i < FX_TILE; i += 2 * FX_LANES) {
        vf32 x[2];
        load_e4m3fn_pair(data + i, x);
        if (run > 1 && i % run == 0) scale = splat(scales[i / run]);
        x[0] *= run > 1 ? scale : load_f32(scales + i);
        x[1] *= run > 1 ? scale : load_f32(scales + i + FX_LANES);
        fx_emit_narrowed(sink, i, x[0], x[1], dtype);
    }
    fx_advance_scales(reader);
    reader->col += FX_TILE;
    return true;
}

FX_SHORT_CUT(to_bfloat16_by_columns, narrow_e4m3, FX_bfloat16, 1, FX_STREAMS_NARROWED)
FX_SHORT_CUT(to_float16_by_columns, narrow_e4m3, FX_float16, 1, FX_STREAMS_NARROWED)
FX_SHORT_CUT(to_float16_in_runs_of_128, narrow_e4m3, FX_float16, 128, FX_STREAMS_NARROWED)
FX_SHORT_CUT(to_float16_in_long_runs, narrow_e4m3, FX_float16, FX_TILE, FX_STREAMS_NARROWED)

fx_short_cut *fx_narrowing_short_cut(const fx_reader *reader, fx_format dtype) {
    const fx_tensor *t = reader->tensor;
    if (FX_LANES == 1 || t->format != FX_float8_e4m3fn || !t->scale.data || !reader->scales.fused)
        return NULL;
    if (t->run == 1) return dtype == FX_float16 ? to_float16_by_columns : to_bfloat16_by_columns;
    if (dtype != FX_float16) return NULL;
    return t->run == 128       ? to_float16_in_runs_of_128
           : t->run >= FX_TILE ? to_float16_in_long_runs
                               : NULL;
}
