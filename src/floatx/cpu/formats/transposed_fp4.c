/* Tile functions of the experts that are stored transposed. */
#include "defined.h"

#include "floatx/formats/transposed_fp4.h"

/* A row touches a cache line for each value, so many neighbouring rows are better decoded as bands
 * (ops/decode/bands.c). */
void FX_KERNEL(fx_decode_mxfp4_transposed)(fx_reader *reader, int n, float *out) {
    if (FX_LANES == 1) {
        fx_decode_by_definition(reader, n, out, fx_mxfp4_transposed_value);
        return;
    }
    const fx_tensor *t = reader->tensor;
    const int64_t height = t->height, row = reader->stored_row;
    const int64_t first = fx_mxfp4_transposed_start(t, row) + reader->col * height;
    const uint8_t *data = t->data + first / 2, *scale = t->scale.data + first / 32;
    const uint32_t shift = 4 * (first % 2);
    uint8_t codes[FX_TILE] = {0}, exponents[FX_TILE] = {0};
    for (int i = 0; i < n; i++)
        codes[i] = data[i * (height / 2)], exponents[i] = scale[i * (height / 32)];
    FOR_VECTORS(i, n)
        store_f32(out + i,
                  e2m1_value(load_u8(codes + i) >> shift) * e8m0fnu_value(load_u8(exponents + i)));
}

void FX_KERNEL(fx_decode_nvfp4_transposed)(fx_reader *reader, int n, float *out) {
    if (FX_LANES == 1 || n % FX_LANES) {
        fx_decode_by_definition(reader, n, out, fx_nvfp4_transposed_value);
        return;
    }
    const fx_tensor *t = reader->tensor;
    const int64_t row = reader->stored_row;
    const uint8_t *data = t->data + row / 2 * t->cols + reader->col;
    const uint8_t *scale = t->scale.data + row / 16 * t->cols + reader->col;
    const vf32 global_scale = splat(fx_float_at(t->side[FX_NVFP4_GLOBAL_SCALE], 0));
    const uint32_t shift = 4 * (row % 2);
    fx_prefetch(reader, data, FX_TILE);
    FOR_VECTORS(i, n)
        store_f32(out + i,
                  nvfp4_value(load_u8(data + i) >> shift, load_u8(scale + i), global_scale));
}
