#include "scaled_tables.h"

#if FX_LANES == 1

fx_short_cut *fx_open_scaled_tables(const fx_reader *reader, fx_format dtype,
                                    fx_scaled_tables *tables) {
    return (void)reader, (void)dtype, (void)tables, NULL;
}

#else

#include "formats/elements.h"
#include "tiles/scales.h"
#include "simd/halves.h"
#include "simd/prefetch.h"

enum { STEP = 4 * FX_LANES, WINDOWS = STEP / 16 };

FX_INLINE void split_halves(const uint16_t *restrict halves, fx_half_table *restrict table) {
    for (int k = 0; k < 16; k++)
        table->low[k] = (uint8_t)halves[k], table->high[k] = halves[k] >> 8;
}

/* Takes values i onwards of the tile. A sink moves lanes without regard to their meaning. */
FX_INLINE void emit_halves(fx_sink *sink, int i, fx_halves halves) {
    fx_emit(sink, i / 2, (vf32)halves.front);
    fx_emit(sink, i / 2 + FX_LANES, (vf32)halves.back);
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

FX_INLINE bool look_up_fp4(fx_reader *reader, void *context, fx_sink *sink, fx_format format,
                           int run) {
    const fx_scaled_tables *tables = context;
    const uint8_t *data = reader->row + (uint64_t)reader->col / 2;
    const uint8_t *scales = reader->tensor->scale.data + reader->scales.index;
    fx_prefetch(reader, data, FX_TILE * fx_value_bits(format) / 8);
    __builtin_prefetch((const void *)((uintptr_t)scales + reader->lookahead / 8));
    FX_UNROLL
    for (int i = 0; i < FX_TILE; i += STEP) {
        const uint8_t *table[WINDOWS];
        FX_UNROLL
        for (int w = 0; w < WINDOWS; w++)
            table[w] = (const uint8_t *)&tables->table[scales[(i + 16 * w) / run]];
        const vu32 codes = spread_nibbles(data + i / 2);
        emit_halves(sink, i,
                    in_order(join_bytes(shuffle_windows(gather_windows(table, 0), codes),
                                        shuffle_windows(gather_windows(table, 16), codes))));
    }
    reader->scales.index += FX_TILE / run, reader->col += FX_TILE;
    return true;
}

FX_SHORT_CUT(fp4_in_runs_of_16, look_up_fp4, FX_float4_e2m1fn_x2, 16, true)
FX_SHORT_CUT(fp4_in_runs_of_32, look_up_fp4, FX_float4_e2m1fn_x2, 32, true)

/* ---- FP8 to bfloat16 ----
 *
 * From magnitude 8 on, adding 8 doubles a value of three mantissa bits, and quadruples one of two.
 * That adds 8 << shift to its bfloat16. So magnitude m gives table[k] + (m << shift), where k is m
 * if that is below 8 and else 8 + m % 8, and where the table holds each result less k << shift. */

#define TABULATED_FP8(X) X(float8_e4m3fn) X(float8_e4m3fnuz) X(float8_e5m2) X(float8_e5m2fnuz)

FX_INLINE int shift_of(fx_format format) {
    return format == FX_float8_e4m3fn || format == FX_float8_e4m3fnuz ? 4 : 5;
}

/* Outside this range, results might be subnormal or overflow. */
FX_INLINE bool is_moderate(float scale) {
    return __builtin_fabsf(scale) > 0x1p-100f && __builtin_fabsf(scale) < 0x1p100f;
}

__attribute__((noinline)) static bool tabulate_fp8(const fx_tensor *t, float scale,
                                                   fx_scaled_tables *tables, uint8_t slot) {
    if (!is_moderate(scale)) return false;
    _Alignas(FX_LINE) float values[32] = {0};
    _Alignas(FX_LINE) uint16_t halves[32];
    FOR_VECTORS(k, 16) {
        const vf32 x = load_f32(tables->first_values + k);
        store_f32(values + k, t->divide ? x / scale : x * scale);
    }
    fx_narrow(values, 16, FX_bfloat16, (uint8_t *)halves);
    for (int k = 0; k < 16; k++) halves[k] -= (uint16_t)(k << shift_of(t->format));
    split_halves(halves, &tables->table[slot]);
    memcpy(&tables->scale_bits[slot], &scale, 4);
    return true;
}

FX_INLINE fx_halves look_up_codes(vu32 codes, vu32 low, vu32 high, fx_format format) {
    vu32 m = codes & 0x7F7F7F7F, k = m | minimum_bytes(m, splat_u32(0x08080808));
    if (FX_LANES == 4) k &= 0x0F0F0F0F; /* x86 ignores the next three bits by itself */
    low = shuffle_windows(low, k), high = shuffle_windows(high, k) ^ codes ^ m;
    if (format == FX_float8_e4m3fn) {
        high |= (vu32)((vi8)m == 127); /* the addition fills up the rest of this NaN */
    } else if (format == FX_float8_e5m2) {
        const vu32 is_special = (vu32)((vi8)m > 123), is_a_nan = (vu32)((vi8)m > 124);
        low = (low & ~is_special) | (is_special & 0x80808080) | is_a_nan;
        high |= is_special & 0x7F7F7F7F, m &= ~is_special;
    } else {
        const vu32 is_a_nan = (vu32)((vi8)codes == -128);
        low |= is_a_nan, high |= is_a_nan;
    }
    const fx_halves base = join_bytes(low, high), step = join_bytes(m, splat_u32(0));
    return (fx_halves){add_saturating(base.front, step.front << shift_of(format)),
                       add_saturating(base.back, step.back << shift_of(format))};
}

/* Runs of 32 have scales of one byte, which name their tables. Others take turns in the cache. */
FX_INLINE bool find_tables(fx_reader *reader, fx_scaled_tables *tables, int run,
                           const fx_half_table **found) {
    static const float one = 1.0f;
    const fx_tensor *t = reader->tensor;
    const int64_t first = reader->scales.index;
    const float *scales = run == 32 || !t->scale.data ? &one : fx_tile_scales(reader);
    FX_UNROLL
    for (int r = 0; r < FX_TILE / run; r++) {
        const uint8_t slot = run == 32 ? t->scale.data[first + r] : (uint8_t)(first + r);
        const uint32_t held = tables->scale_bits[slot];
        if (__builtin_expect(!held || (run != 32 && memcmp(&held, scales + r, 4)), 0)) {
            const float scale = run == 32 ? fx_tile_scales(reader)[r] : scales[r];
            if (!tabulate_fp8(t, scale, tables, slot)) return false;
        }
        found[r] = &tables->table[slot];
    }
    return true;
}

/* `run` is 32, 128 or FX_TILE, which stands for any longer one too, and for no scale. */
FX_INLINE bool look_up_fp8(fx_reader *reader, void *tables, fx_sink *sink, fx_format format,
                           int run) {
    const fx_tensor *t = reader->tensor;
    if (run == FX_TILE && t->scale.data && reader->scales.phase + FX_TILE > t->run) return false;
    const fx_half_table *found[FX_TILE / 32];
    if (!find_tables(reader, tables, run, found)) return false;

    const uint8_t *data = reader->row + reader->col;
    fx_prefetch(reader, data, FX_TILE);
    if (run == 32) prefetch(t->scale.data, reader->scales.index + reader->lookahead / 8, false);
    vu32 low = {0}, high = {0};
    FX_UNROLL
    for (int i = 0; i < FX_TILE; i += STEP) {
        const vu32 codes = load_u32(data + i);
        if (run >= STEP) {
            if (i % run == 0)
                low = load_window(found[i / run]->low), high = load_window(found[i / run]->high);
            emit_halves(sink, i, look_up_codes(before_joining(codes), low, high, format));
        } else {
            const uint8_t *table[WINDOWS];
            FX_UNROLL
            for (int w = 0; w < WINDOWS; w++) table[w] = found[(i + 16 * w) / run]->low;
            low = gather_windows(table, 0), high = gather_windows(table, 16);
            emit_halves(sink, i, in_order(look_up_codes(codes, low, high, format)));
        }
    }

    if (run < FX_TILE)
        reader->scales.index += FX_TILE / run;
    else if (t->scale.data)
        fx_advance_scales(reader);
    reader->col += FX_TILE;
    return true;
}

#define FP8_SHORT_CUTS(name)                                               \
    FX_SHORT_CUT(name##_in_runs_of_32, look_up_fp8, FX_##name, 32, true)   \
    FX_SHORT_CUT(name##_in_runs_of_128, look_up_fp8, FX_##name, 128, true) \
    FX_SHORT_CUT(name##_in_long_runs, look_up_fp8, FX_##name, FX_TILE, true)
TABULATED_FP8(FP8_SHORT_CUTS)

#define FP8_ENTRY(name) \
    [FX_##name] = {name##_in_runs_of_32, name##_in_runs_of_128, name##_in_long_runs},
static const struct {
    fx_short_cut *runs_of_32, *runs_of_128, *long_runs;
} fp8_short_cuts[FX_FORMAT_COUNT] = {TABULATED_FP8(FP8_ENTRY)};

fx_short_cut *fx_open_scaled_tables(const fx_reader *reader, fx_format dtype,
                                    fx_scaled_tables *tables) {
    const fx_tensor *t = reader->tensor;
    if (t->zero_point.data || t->bias.data) return NULL;
    const bool has_byte_scales =
        t->scale.data && fx_formats[t->scale.format].block_bytes == 1 && !t->scale.single;
    if (t->format == FX_float4_e2m1fn_x2 && has_byte_scales && (t->run == 16 || t->run == 32)) {
        tabulate_fp4(reader, dtype, tables);
        return t->run == 16 ? fp4_in_runs_of_16 : fp4_in_runs_of_32;
    }
    if (dtype != FX_bfloat16 || !fp8_short_cuts[t->format].long_runs) return NULL;
    static const uint8_t first_codes[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    fx_widen(t->format, first_codes, 16, tables->first_values);
    memset(tables->scale_bits, 0, sizeof tables->scale_bits);
    if (!t->scale.data || t->run >= FX_TILE) return fp8_short_cuts[t->format].long_runs;
    if (t->run == 128) return fp8_short_cuts[t->format].runs_of_128;
    return t->run == 32 && has_byte_scales ? fp8_short_cuts[t->format].runs_of_32 : NULL;
}

#endif
