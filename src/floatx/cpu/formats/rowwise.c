/* Tile and panel functions of the fused row formats. */
#include "rowwise.h"

#include "codes.h"

FX_INLINE void decode_vector(const uint8_t *codes, int i, fx_row_scaling s, float *out, int bits) {
    store_f32(out + i, in_column_order(load_row_values(codes, (unsigned)i, s, bits), bits));
}

FX_INLINE void decode_rowwise(fx_reader *reader, int n, float *out, int bits) {
    const uint8_t *codes = reader->row + rowwise_offset(reader->col, bits);
    const fx_row_scaling scaling =
        load_row_scaling(reader->row + rowwise_offset(reader->tensor->cols, bits), bits);
    fx_prefetch(reader, codes, n * bits / 8);

    if (n < FX_LANES) {
        uint8_t padded[FX_LANES] = {0};
        memcpy(padded, codes, rowwise_offset(n, bits));
        decode_vector(padded, 0, scaling, out, bits);
        return;
    }
    /* The last vector ends with the row, so it may overlap the one before. */
    for (int i = 0; i < n - FX_LANES; i += FX_LANES) decode_vector(codes, i, scaling, out, bits);
    decode_vector(codes, n - FX_LANES, scaling, out, bits);
}

FX_INLINE void unpack_rowwise(fx_reader *reader, int n, fx_panel *panel, int group, int bits) {
    const fx_row_scaling s =
        load_row_scaling(reader->row + rowwise_offset(reader->tensor->cols, bits), bits);
    const uint8_t *stream = reader->row + rowwise_offset(reader->col, bits);
    if (bits == 2)
        fx_unpack_codes(stream, reader->end, reader->lookahead, bits, n,
                        fx_own_levels(panel, group), unsigned_code_levels, bits);
    else
        fx_give_codes(reader, stream, bits == 4 ? FX_uint4_x2 : FX_uint8, n, panel, group);
    const fx_unpacked codes = code_levels(splat_u32(0), bits);
    fx_fill_groups(reader, panel, group, n, rescaled(codes, s.scale, splat(0), s.bias));
}

#define ROWWISE_FUNCTIONS(name, family, values, ...)                                          \
    void FX_KERNEL(fx_decode_##name)(fx_reader * reader, int n, float *out) {                 \
        decode_rowwise(reader, n, out, 8 / values);                                           \
    }                                                                                         \
    void FX_KERNEL(fx_unpack_##name)(fx_reader * reader, int n, fx_panel *panel, int group) { \
        unpack_rowwise(reader, n, panel, group, 8 / values);                                  \
    }
FX_ROWWISE_FORMATS(ROWWISE_FUNCTIONS)
