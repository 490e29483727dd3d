/* Tile and panel functions of the fused row formats. */
#include "rowwise.h"

#include "codes.h"

FX_INLINE void decode_vector(const uint8_t *codes, int i, fx_row_scaling s, float *out, int bits) {
    store_f32(out + i, in_column_order(load_row_values(codes, (unsigned)i, s, bits), bits));
}

FX_INLINE const uint8_t *next_codes(const fx_reader *reader, fx_format format) {
    return reader->row + rowwise_codes_at(format) +
           rowwise_offset(reader->col, fx_value_bits(format));
}

FX_INLINE fx_row_scaling row_scaling(const fx_reader *reader, fx_format format) {
    return load_row_scaling(reader->row + rowwise_scale_at(format, reader->tensor->cols), format);
}

FX_INLINE void decode_rowwise(fx_reader *reader, int n, float *out, fx_format format) {
    const int bits = fx_value_bits(format);
    const uint8_t *codes = next_codes(reader, format);
    const fx_row_scaling scaling = row_scaling(reader, format);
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

FX_INLINE void unpack_rowwise(fx_reader *reader, int n, fx_panel *panel, int group,
                              fx_format format) {
    const int bits = fx_value_bits(format);
    const uint8_t *stream = next_codes(reader, format);
    const fx_row_scaling s = row_scaling(reader, format);
    if (bits == 2)
        fx_unpack_codes(stream, reader->end, reader->lookahead, bits, n,
                        fx_own_levels(panel, group), unsigned_code_levels, bits);
    else
        fx_give_codes(reader, stream, bits == 4 ? FX_uint4_x2 : FX_uint8, n, panel, group);
    const fx_unpacked codes = code_levels(splat_u32(0), bits);
    fx_fill_groups(reader, panel, group, n, rescaled(codes, s.scale, splat(0), s.bias));
}

#define ROWWISE_FUNCTIONS(name, ...)                                                          \
    void FX_KERNEL(fx_decode_##name)(fx_reader * reader, int n, float *out) {                 \
        decode_rowwise(reader, n, out, FX_##name);                                            \
    }                                                                                         \
    void FX_KERNEL(fx_unpack_##name)(fx_reader * reader, int n, fx_panel *panel, int group) { \
        unpack_rowwise(reader, n, panel, group, FX_##name);                                   \
    }
FX_ROWWISE_FORMATS(ROWWISE_FUNCTIONS)
