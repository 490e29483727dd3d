/* Tile and panel functions of the dense and element formats. */
#include "elements.h"

#include "codes.h"
#include "tiles/scales.h"
#include "tiles/sink.h"

/* The last values of a row, which do not fill a vector. */
FX_INLINE vf32 load_tail(const uint8_t *data, int first, int n, fx_load_function *load, int bits) {
    uint8_t padded[8 * FX_LANES] = {0};
    memcpy(padded, data + first * bits / 8, (size_t)(n - first) * bits / 8);
    return load(padded, 0);
}

FX_INLINE void widen(const uint8_t *data, int n, float *out, fx_load_function *load, int bits) {
    int i = 0;
    for (; i + 4 * FX_LANES <= n; i += 4 * FX_LANES)
        for (int j = 0; j < 4 * FX_LANES; j += FX_LANES) store_f32(out + i + j, load(data, i + j));
    for (; i + FX_LANES <= n; i += FX_LANES) store_f32(out + i, load(data, i));
    if (i < n) store_f32(out + i, load_tail(data, i, n, load, bits));
}

#define WIDEN_FUNCTION(name, ...)                                      \
    static void widen_##name(const uint8_t *data, int n, float *out) { \
        widen(data, n, out, load_##name, fx_value_bits(FX_##name));    \
    }
FX_DENSE_FORMATS(WIDEN_FUNCTION)
FX_ELEMENT_FORMATS(WIDEN_FUNCTION)

#define WIDEN_ENTRY(name, ...) [FX_##name] = widen_##name,
static void (*const widen_functions[])(const uint8_t *, int, float *) = {
    FX_DENSE_FORMATS(WIDEN_ENTRY) FX_ELEMENT_FORMATS(WIDEN_ENTRY)};

void fx_widen(fx_format format, const uint8_t *data, int n, float *out) {
    widen_functions[format](data, n, out);
}

/* A whole tile, in runs of a constant length. */
FX_INLINE void multiply_tile(const uint8_t *data, const float *scale, int run, fx_sink *sink,
                             fx_load_function *load) {
    const int step = FX_MAX(run, 4 * FX_LANES);
    for (int i = 0; i < FX_TILE; i += step, scale += step / run)
        for (int j = 0; j < step; j += FX_LANES)
            fx_emit(sink, i + j, load(data, i + j) * scale[j / run]);
}

/* Widens and multiplies in one pass. No vector straddles two runs, unless they are of one. */
FX_INLINE void multiply_runs(const uint8_t *data, int n, const float *scale, int64_t run,
                             int64_t phase, fx_sink *sink, fx_load_function *load) {
    if (n == FX_TILE && run == 16) {
        multiply_tile(data, scale, 16, sink, load);
    } else if (n == FX_TILE && run == 32) {
        multiply_tile(data, scale, 32, sink, load);
    } else if (run == 1) {
        FOR_VECTORS(i, n) fx_emit(sink, i, load(data, i) * load_f32(scale + i));
    } else if (n == FX_TILE && run == 128) {
        multiply_tile(data, scale, 128, sink, load);
    } else {
        for (int i = 0; i < n; phase = 0) {
            const vf32 factor = splat(*scale++);
            for (const int end = (int)FX_MIN(i + run - phase, n); i < end; i += FX_LANES)
                fx_emit(sink, i, load(data, i) * factor);
        }
    }
}

FX_INLINE const uint8_t *next_codes(const fx_reader *reader, int bits) {
    const uint8_t *data = reader->row + (uint64_t)reader->col * bits / 8;
    fx_prefetch(reader, data, FX_TILE * bits / 8);
    return data;
}

FX_INLINE void decode_elements(fx_reader *reader, int n, float *out, fx_format format,
                               fx_load_function *load, int bits) {
    const fx_tensor *tensor = reader->tensor;
    const uint8_t *data = next_codes(reader, bits);
    if (!tensor->scale.data) {
        fx_widen(format, data, n, out);
        return;
    }
    const float *scale = fx_tile_scales(reader);
    if (n % FX_LANES == 0 && reader->scales.fused) {
        fx_sink sink = fx_tile_sink(out);
        multiply_runs(data, n, scale, tensor->run, reader->scales.phase, &sink, load);
    } else {
        fx_widen(format, data, n, out);
        fx_apply_scales(reader, n, out);
    }
    fx_advance_scales(reader);
}

FX_INLINE vf32 dot_elements(fx_reader *reader, const float *x, int n_tiles, fx_load_function *load,
                            int bits) {
    fx_sink sink = fx_dot_sink(x);
    for (int i = 0; i < n_tiles; i++, sink.x += FX_TILE, reader->col += FX_TILE) {
        const uint8_t *data = next_codes(reader, bits);
        const float *scale = fx_tile_scales(reader);
        multiply_runs(data, FX_TILE, scale, reader->tensor->run, reader->scales.phase, &sink, load);
        fx_advance_scales(reader);
    }
    return fx_sink_sum(&sink);
}

FX_INLINE void unpack_elements(fx_reader *reader, int n, fx_panel *panel, int group,
                               fx_format format, int bits) {
    if (!fx_has_trait(format, FX_INTEGER_LEVELS)) return; /* never asked for; this drops its code */
    const uint8_t *stream = reader->row + (uint64_t)reader->col * bits / 8;
    fx_give_codes(reader, stream, format, n, panel, group);
    const fx_unpacked codes = element_levels(format, splat_u32(0));
    fx_scale_levels(reader, n, &codes, panel, group);
}

#define ELEMENT_FUNCTIONS(name, family, values, bytes, ...)                                   \
    void FX_KERNEL(fx_decode_##name)(fx_reader * reader, int n, float *out) {                 \
        decode_elements(reader, n, out, FX_##name, load_##name, 8 * bytes / values);          \
    }                                                                                         \
    vf32 FX_KERNEL(fx_dot_##name)(fx_reader * reader, const float *x, int n_tiles) {          \
        return dot_elements(reader, x, n_tiles, load_##name, 8 * bytes / values);             \
    }                                                                                         \
    void FX_KERNEL(fx_unpack_##name)(fx_reader * reader, int n, fx_panel *panel, int group) { \
        unpack_elements(reader, n, panel, group, FX_##name, 8 * bytes / values);              \
    }
FX_ELEMENT_FORMATS(ELEMENT_FUNCTIONS)

#define DENSE_TILE_FUNCTION(name, family, values, bytes, ...)                 \
    void FX_KERNEL(fx_decode_##name)(fx_reader * reader, int n, float *out) { \
        const uint8_t *data = reader->row + reader->col * bytes;              \
        fx_prefetch(reader, data, FX_TILE * bytes);                           \
        widen(data, n, out, load_##name, 8 * bytes);                          \
    }
FX_DENSE_FORMATS(DENSE_TILE_FUNCTION)
