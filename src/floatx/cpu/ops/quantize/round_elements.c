/* Rounds values to the codes of an element format. */
#include "tiles/scales.h"
#include "source.h"

/* The target's scales are read as a decoder would read them. */
static void apply_scales(fx_reader *scales, fx_source *source) {
    if (fx_starts_row(source)) fx_seek(scales, source->row, source->col);
    if (source->values != (const uint8_t *)source->tile)
        FOR_VECTORS(i, source->n) store_f32(source->tile + i, load_f32(source->values + 4 * i));
    source->values = (const uint8_t *)source->tile;

    fx_tile_scales(scales);
    fx_apply_scales(scales, source->n, source->tile);
    fx_advance_scales(scales);
    if (source->job->elements.through_bf16)
        FOR_VECTORS(i, source->n)
            store_f32(source->tile + i, round_to_bf16(load_f32(source->tile + i)));
}

/* A byte for each value, in whole vectors. Returns the first value that has no code, or n. */
FX_INLINE int round_values(const uint8_t *values, int n, fx_format format, bool saturate,
                           uint8_t *codes) {
    FOR_VECTORS(i, n) {
        const vf32 x = load_f32(values + 4 * i);
        const unsigned faults = mask_bits(lacks_code(x, format, saturate));
        if (__builtin_expect(faults && i + __builtin_ctz(faults) < n, 0))
            return i + __builtin_ctz(faults);
        store_u8(codes + i, element_code(x, format, saturate));
    }
    return n;
}

#define ROUND_FUNCTION(name, ...)                                                          \
    static int round_to_##name(const fx_source *s, uint8_t *codes) {                       \
        return round_values(s->values, s->n, FX_##name, s->job->elements.saturate, codes); \
    }
FX_ELEMENT_FORMATS(ROUND_FUNCTION)

#define ROUND_ENTRY(name, ...) [FX_##name] = round_to_##name,
static int (*const round_functions[])(const fx_source *,
                                      uint8_t *) = {FX_ELEMENT_FORMATS(ROUND_ENTRY)};

FX_INLINE void pack_nibbles(const uint8_t *codes, int n_bytes, uint8_t *out) {
    FOR_VECTORS(i, n_bytes) {
        const vu32 pair = load_u16(codes + 2 * i);
        store_u8(out + i, (pair | pair >> 4) & 0xFF);
    }
}

void FX_KERNEL(fx_encode_elements_chunk)(void *context, int64_t chunk) {
    const fx_encode_job *job = context;
    const fx_tensor *target = job->target;
    const int in_nibbles = fx_formats[target->format].block_values == 2;
    _Alignas(64) uint8_t codes[FX_TILE] = {0};
    fx_reader scales;
    fx_open_reader(&scales, target, FX_float32);

    fx_source source;
    for (fx_open_source(&source, job, chunk); fx_next_values(&source);) {
        if (target->scale.data) {
            if (!fx_require_finite(&source)) return;
            apply_scales(&scales, &source);
        }
        uint8_t *out = (uint8_t *)target->data + (fx_position(&source) >> in_nibbles);
        uint8_t *bytes = source.n % (2 * FX_LANES) ? codes : out;
        const int n_good = round_functions[target->format](&source, in_nibbles ? codes : bytes);
        if (n_good < source.n) {
            fx_report_fault(job->fault, fx_position(&source) + n_good);
            return;
        }
        if (in_nibbles) pack_nibbles(codes, source.n / 2, bytes);
        if (bytes != out) memcpy(out, bytes, (size_t)source.n >> in_nibbles);
    }
}
