/* Tile and panel functions of bitsandbytes' layouts. */
#include "codes.h"
#include "defined.h"
#include "elements.h"

#include "floatx/formats/bitsandbytes.h"

void FX_KERNEL(fx_decode_bnb4)(fx_reader *reader, int n, float *out) {
    if (FX_LANES == 1) {
        fx_decode_by_definition(reader, n, out, fx_bnb4_value);
        return;
    }
    const fx_tensor *t = reader->tensor;
    const int64_t first = reader->stored_row * t->cols + reader->col;
    const uint8_t *data = t->data + first / 2;
    fx_prefetch(reader, data, FX_TILE / 2);

    float *scales = reader->scales.scale;
    int64_t block = first / t->run;
    for (int i = 0, end; i < n; i = end, block++) {
        end = (int)FX_MIN((block + 1) * t->run - first, n);
        /* A run may end within a vector, so this spills over, and the next writes over that. */
        const vf32 scale = splat(fx_bnb4_scale(t, block));
        for (int j = i; j < end; j += FX_LANES) store_f32(scales + j, scale);
    }

    /* Low nibble first. After an odd number of values, each byte is half one and half the next. */
    uint8_t nibbles[FX_TILE / 2];
    if (n == FX_TILE && first % 2 == 0) {
        for (int i = 0; i < FX_TILE / 2; i += 4 * FX_LANES) {
            const vu32 quad = load_u32(data + i);
            store_u32(nibbles + i, (quad >> 4 & 0x0F0F0F0F) | (quad << 4 & 0xF0F0F0F0));
        }
    } else {
        uint8_t padded[FX_TILE / 2 + 1] = {0};
        const int odd = first % 2;
        memcpy(padded, data, (size_t)(odd + n + 1) / 2);
        for (int i = 0; i < FX_TILE / 2; i++)
            nibbles[i] = (uint8_t)(odd ? (padded[i] & 15) | (padded[i + 1] & 0xF0)
                                       : padded[i] >> 4 | padded[i] << 4);
    }
    float levels[16];
    memcpy(levels, t->side[FX_BNB4_LEVELS], sizeof levels);
    FOR_VECTORS(i, n)
        store_f32(out + i, lookup_f32(levels, load_nibbles(nibbles, i)) * load_f32(scales + i));
}

FX_INLINE const uint8_t *next_bytes(const fx_reader *reader) {
    return reader->tensor->data + reader->stored_row * reader->tensor->cols + reader->col;
}

void FX_KERNEL(fx_decode_bnb8)(fx_reader *reader, int n, float *out) {
    fx_prefetch(reader, next_bytes(reader), FX_TILE);
    const float scale = fx_number_at(reader->tensor->scale, reader->stored_row);
    fx_widen(FX_int8, next_bytes(reader), n, out);
    FOR_VECTORS(i, n) store_f32(out + i, load_f32(out + i) * scale * FX_BNB8_STEP);
}

void FX_KERNEL(fx_unpack_bnb8)(fx_reader *reader, int n, fx_panel *panel, int group) {
    fx_give_codes(reader, next_bytes(reader), FX_int8, n, panel, group);
    const float scale = fx_number_at(reader->tensor->scale, reader->stored_row) * FX_BNB8_STEP;
    fx_fill_groups(reader, panel, group, n, signed_levels(splat(scale), splat_u32(0)));
}
