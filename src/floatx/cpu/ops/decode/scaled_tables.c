#include "scaled_tables.h"

#if FX_LANES == 1

fx_short_cut *fx_open_short_cut(const fx_reader *reader, fx_format dtype,
                                fx_scaled_tables *tables) {
    return (void)reader, (void)dtype, (void)tables, NULL;
}

#else

#include "tiles/scales.h"
#include "simd/halves.h"

enum { STEP = 4 * FX_LANES, WINDOWS = STEP / 16 };

FX_INLINE void split_halves(const uint16_t *restrict halves, fx_half_table *restrict table) {
    for (int k = 0; k < 16; k++)
        table->low[k] = (uint8_t)halves[k], table->high[k] = halves[k] >> 8;
}

/* Takes values i onwards of the tile. A sink moves lanes without regard to their meaning. */
FX_INLINE void emit_halves(fx_sink *sink, int i, fx_halves halves) {
    halves = in_order(halves);
    fx_emit(sink, i / 2, (vf32)halves.front);
    fx_emit(sink, i / 2 + FX_LANES, (vf32)halves.back);
}

/* Decodes one tile, or returns false having done nothing. */
typedef bool look_up(fx_reader *reader, fx_scaled_tables *tables, fx_sink *sink, int run);

FX_INLINE void look_up_tiles(look_up *tile, int run, fx_reader *reader, fx_writer *writer,
                             int64_t n_tiles, fx_scaled_tables *tables) {
    if (fx_can_lend_stream(writer)) {
        fx_sink sink = fx_lend_stream(writer);
        for (; n_tiles && tile(reader, tables, &sink, run); n_tiles--) sink.out += FX_TILE / 2;
        fx_return_stream(writer, &sink);
        return;
    }
    if (fx_writes_directly(writer)) { /* so there is room for all the tiles that are read */
        fx_sink sink = fx_tile_sink((float *)writer->next);
        for (; n_tiles && tile(reader, tables, &sink, run); n_tiles--) {
            fx_prefetch_output(sink.out, 2 * FX_TILE);
            sink.out += FX_TILE / 2;
        }
        writer->next = (uint8_t *)sink.out;
        return;
    }
    fx_writer w = *writer;
    w.dtype = FX_bfloat16; /* only its size matters */
    for (; n_tiles && !fx_can_lend_stream(&w); n_tiles--) {
        fx_sink sink = fx_tile_sink((float *)fx_next_output(&w));
        if (!tile(reader, tables, &sink, run)) break;
        fx_write_output(&w, FX_TILE);
    }
    writer->next = w.next, writer->n_waiting = w.n_waiting;
}

#define SHORT_CUT(name, tile, run)                                                          \
    static void name(fx_reader *reader, fx_writer *writer, int64_t n_tiles, void *tables) { \
        look_up_tiles(tile, run, reader, writer, n_tiles, tables);                          \
    }

/* ---- FP4 with one-byte scales ---- */

/* The general path decodes every code under every scale, so the two cannot disagree. */
static void tabulate_fp4(const fx_reader *model, fx_format dtype, fx_scaled_tables *tables) {
    uint64_t codes[FX_TILE / 16];
    uint8_t scales[256];
    for (int i = 0; i < FX_TILE / 16; i++) codes[i] = 0xFEDCBA9876543210;
    for (int i = 0; i < 256; i++) scales[i] = (uint8_t)i;

    fx_tensor all = *model->tensor;
    all.data = (const uint8_t *)codes, all.cols = FX_TILE, all.run = 16;
    all.scale.data = scales, all.n_axes = 1;
    all.axes[0] = (fx_axis){.size = 16, .stride = 0, .block = 1, .scale_stride = 16};

    fx_reader reader;
    fx_open_reader(&reader, &all, model->operand_dtype);
    for (int row = 0; row < 16; row++) {
        _Alignas(FX_LINE) float tile[FX_TILE];
        _Alignas(FX_LINE) uint16_t halves[FX_TILE];
        fx_seek(&reader, row, 0);
        fx_read(&reader, FX_TILE, tile);
        fx_narrow(tile, FX_TILE, dtype == FX_float16 ? FX_float16 : FX_bfloat16, (uint8_t *)halves);
        for (int i = 0; i < 16; i++) split_halves(halves + 16 * i, &tables->table[16 * row + i]);
    }
}

FX_INLINE bool look_up_fp4(fx_reader *reader, fx_scaled_tables *tables, fx_sink *sink, int run) {
    const uint8_t *data = reader->row + (uint64_t)reader->col / 2;
    const uint8_t *scales = reader->tensor->scale.data + reader->scales.index;
    fx_prefetch(reader, data, FX_TILE / 2);
    __builtin_prefetch((const void *)((uintptr_t)scales + reader->lookahead / 8));
    FX_UNROLL
    for (int i = 0; i < FX_TILE; i += STEP) {
        const uint8_t *table[WINDOWS];
        FX_UNROLL
        for (int w = 0; w < WINDOWS; w++)
            table[w] = (const uint8_t *)&tables->table[scales[(i + 16 * w) / run]];
        const vu32 codes = spread_nibbles(data + i / 2);
        emit_halves(sink, i,
                    join_bytes(shuffle_windows(gather_windows(table, 0), codes),
                               shuffle_windows(gather_windows(table, 16), codes)));
    }
    reader->scales.index += FX_TILE / run, reader->col += FX_TILE;
    return true;
}

SHORT_CUT(fp4_in_runs_of_16, look_up_fp4, 16)
SHORT_CUT(fp4_in_runs_of_32, look_up_fp4, 32)

/* ---- e4m3 to bfloat16 ----
 *
 * Magnitudes 0 to 15 are k / 512. Each further 8 doubles the value, which adds 8 << 4 to a
 * bfloat16. So magnitude m gives table[k] + (m << 4), where k is m if that is below 8 and else
 * 8 + m % 8, and where the table holds each result less k << 4. */

/* Outside this range, results might be subnormal or overflow. */
FX_INLINE bool is_moderate(float scale) {
    return __builtin_fabsf(scale) > 0x1p-100f && __builtin_fabsf(scale) < 0x1p100f;
}

__attribute__((noinline)) static bool tabulate_e4m3(float scale, fx_half_table *table) {
    if (!is_moderate(scale)) return false;
    _Alignas(FX_LINE) float values[32] = {0};
    _Alignas(FX_LINE) uint16_t halves[32];
    for (int k = 0; k < 16; k++) values[k] = (float)k / 512 * scale;
    fx_narrow(values, 16, FX_bfloat16, (uint8_t *)halves);
    for (int k = 0; k < 16; k++) halves[k] -= k << 4;
    split_halves(halves, table);
    return true;
}

FX_INLINE fx_halves look_up_e4m3(vu32 codes, vu32 low, vu32 high) {
    const vu32 m = codes & 0x7F7F7F7F;
    vu32 k = m | minimum_bytes(m, splat_u32(0x08080808));
    if (FX_LANES == 4) k &= 0x0F0F0F0F; /* x86 ignores the next three bits by itself */
    const fx_halves base =
        join_bytes(shuffle_windows(low, k), shuffle_windows(high, k) ^ codes ^ m);
    const fx_halves step = join_bytes(m, splat_u32(0));
    return (fx_halves){base.front + (step.front << 4), base.back + (step.back << 4)};
}

FX_INLINE bool has_nan(const uint8_t *tile) {
    vu32 largest = load_u32(tile) & 0x7F7F7F7F;
    FX_UNROLL
    for (int i = STEP; i < FX_TILE; i += STEP)
        largest = maximum_bytes(largest, load_u32(tile + i) & 0x7F7F7F7F);
    const vu32 nan_bits = (largest + 0x01010101) & 0x80808080; /* NaN is magnitude 127 */
    return mask_bits(equal_u32(nan_bits, splat_u32(0))) != (1u << FX_LANES) - 1;
}

/* `run` is FX_TILE, which stands for any longer one too, or half of it. */
FX_INLINE bool look_up_fp8(fx_reader *reader, fx_scaled_tables *tables, fx_sink *sink, int run) {
    if (run == FX_TILE && reader->scales.phase + FX_TILE > reader->tensor->run) return false;
    const float *scales = fx_tile_scales(reader);
    const fx_half_table *table[2];
    FX_UNROLL
    for (int r = 0; r < FX_TILE / run; r++) {
        const uint8_t slot = (uint8_t)(reader->scales.index + r);
        uint32_t bits;
        memcpy(&bits, scales + r, sizeof bits);
        if (__builtin_expect(tables->scale_bits[slot] != bits || !bits, 0)) {
            if (!tabulate_e4m3(scales[r], &tables->table[slot])) return false;
            tables->scale_bits[slot] = bits;
        }
        table[r] = &tables->table[slot];
    }

    const uint8_t *data = reader->row + reader->col;
    fx_prefetch(reader, data, FX_TILE);
    if (has_nan(data)) return false;
    FX_UNROLL
    for (int r = 0; r < FX_TILE / run; r++) {
        const vu32 low = load_window(table[r]->low), high = load_window(table[r]->high);
        FX_UNROLL
        for (int i = r * run; i < (r + 1) * run; i += STEP)
            emit_halves(sink, i, look_up_e4m3(load_u32(data + i), low, high));
    }

    if (run == FX_TILE)
        fx_advance_scales(reader);
    else
        reader->scales.index += FX_TILE / run;
    reader->col += FX_TILE;
    return true;
}

SHORT_CUT(fp8_in_runs_of_128, look_up_fp8, 128)
SHORT_CUT(fp8_in_long_runs, look_up_fp8, FX_TILE)

fx_short_cut *fx_open_short_cut(const fx_reader *reader, fx_format dtype,
                                fx_scaled_tables *tables) {
    const fx_tensor *t = reader->tensor;
    if (!t->scale.data || t->zero_point.data || t->bias.data) return NULL;

    const bool byte_scales = fx_formats[t->scale.format].block_bytes == 1 && !t->scale.single;
    if (t->format == FX_float4_e2m1fn_x2 && byte_scales && (t->run == 16 || t->run == 32)) {
        tabulate_fp4(reader, dtype, tables);
        return t->run == 16 ? fp4_in_runs_of_16 : fp4_in_runs_of_32;
    }
    if (t->format == FX_float8_e4m3fn && dtype == FX_bfloat16 && !t->divide &&
        (t->run == 128 || t->run >= FX_TILE)) {
        memset(tables->scale_bits, 0, sizeof tables->scale_bits);
        return t->run == 128 ? fp8_in_runs_of_128 : fp8_in_long_runs;
    }
    return NULL;
}

#endif
