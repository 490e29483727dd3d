/* The tile function of a tensor with adjustments, which wraps that of its format. */
#include "formats/elements.h"
#include "reader.h"

#include "floatx/formats/adjustments.h"

/* In each lane, the value whose position differs from that lane's by `bits`. */
FX_INLINE vf32 partners(const float *tile, int i, uint32_t bits) {
    const vf32 x = load_f32(tile + (i ^ (bits & -FX_LANES)));
    return bits % FX_LANES ? permute(x, lane_numbers() ^ bits % FX_LANES) : x;
}

static void swap_pairs(int n, const float *from, float *to) {
    FOR_VECTORS(i, n) store_f32(to + i, partners(from, i, 1));
}

/* One factor of the Kronecker power: it mixes values that lie `stride` apart. */
FX_INLINE void mix(int n, const float *from, float *to, uint32_t stride) {
    FOR_VECTORS(i, n)
        store_f32(to + i, (load_f32(from + i) + partners(from, i, stride)) +
                              (partners(from, i, 2 * stride) - partners(from, i, 3 * stride)));
}

/* The factors that mix whole tiles. Such rotations are rare, so each tile reads all of its run. */
static void read_mixed_tiles(fx_reader *reader, int rotation, float *out) {
    const int64_t row = reader->row_number, col = reader->col;
    FOR_VECTORS(i, FX_TILE) store_f32(out + i, splat(0));
    fx_seek(reader, row, col - col % rotation);
    for (int done = 0; done < rotation; done += FX_TILE, reader->col += FX_TILE) {
        _Alignas(FX_LINE) float tile[FX_TILE];
        reader->read_stored(reader, FX_TILE, tile);
        const float sign = fx_rotation_entry((uint32_t)(reader->col ^ col));
        FOR_VECTORS(i, FX_TILE) store_f32(out + i, load_f32(out + i) + load_f32(tile + i) * sign);
    }
    fx_seek(reader, row, col + FX_TILE);
    reader->col = col;
}

/* Returns the one of the two tiles that has the values, short of the rotation's factor. */
static float *read_mixed(fx_reader *reader, int n, float *tile, float *spare) {
    const fx_adjustments *a = &reader->tensor->adjustments;
    if (a->rotation > FX_TILE)
        read_mixed_tiles(reader, a->rotation, tile);
    else
        reader->read_stored(reader, n, tile);
    FX_UNROLL
    for (int stride = 1; stride < FX_TILE; stride *= 4) {
        if (stride >= a->rotation) break;
        float *const from = tile;
        mix(n, from, spare, (uint32_t)stride);
        tile = spare, spare = from;
    }
    if (!a->swap_pairs) return tile;
    swap_pairs(n, tile, spare); /* which commutes with the rotation */
    return spare;
}

void fx_read_adjusted(fx_reader *reader, int n, float *out) {
    const fx_adjustments *a = &reader->tensor->adjustments;
    _Alignas(FX_LINE) float room[2][FX_TILE];
    const float *tile = read_mixed(reader, n, room[0], room[1]);

    const vf32 factor = fx_rotation_factor(a->rotation);
    const vf32 row = splat(a->row_scale.data ? fx_number_at(a->row_scale, reader->row_number) : 1);
    FOR_VECTORS(i, n) store_f32(out + i, load_f32(tile + i) * factor * row);
    if (!a->column_scale.data) return;

    const fx_operand columns = a->column_scale;
    fx_widen(columns.format, columns.data + reader->col * fx_formats[columns.format].block_bytes, n,
             room[0]);
    FOR_VECTORS(i, n) {
        const vf32 x = load_f32(out + i), column = load_f32(room[0] + i);
        store_f32(out + i, a->column_divide ? x / column : x * column);
    }
}
