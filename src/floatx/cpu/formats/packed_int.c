/* Tile and panel functions of packed integers. However a library lays them out, a row's codes are
 * first brought together as bytes, and its groups' numbers in the reader's window of scales.
 *
 * A row that is stored by columns touches a cache line for every few values. Many such rows are
 * better decoded as bands (ops/decode/bands.c), and repacked for products. */
#include "packed_int.h"

#include "codes.h"
#include "defined.h"
#include "elements.h"
#include "simd/prefetch.h"
#include "tiles/scales.h"
#include "tiles/sink.h"

#include "floatx/formats/packed_int.h"

/* ---- Codes, as code_levels gives them ---- */

#define UNPACK_WIDTH(width)                                                                  \
    case width:                                                                              \
        fx_unpack_codes(stream, end, lookahead, width, n, out, unsigned_code_levels, width); \
        break;

static void unpack_stream(const uint8_t *stream, const uint8_t *end, int lookahead, int bits, int n,
                          int8_t *out) {
    // clang-format off
    switch (bits) {
        UNPACK_WIDTH(1) UNPACK_WIDTH(2) UNPACK_WIDTH(3) UNPACK_WIDTH(4)
        UNPACK_WIDTH(5) UNPACK_WIDTH(6) UNPACK_WIDTH(7) UNPACK_WIDTH(8)
    }
    // clang-format on
}

/* A tile of a stream whose words lie apart. */
static void gather_words(const fx_packing *p, int64_t row, int64_t col, int n, int8_t *out) {
    const fx_streams s = p->codes;
    const int64_t first = row * s.line_step + fx_stream_words(col, p->bits) * s.word_step;
    uint32_t words[(FX_TILE + FX_CODE_SLACK) / 4] = {0};
    for (int i = 0, n_words = (int)fx_stream_words(n, p->bits); i < n_words; i++)
        words[i] = fx_word_at(s.words, first + i * s.word_step);
    unpack_stream((const uint8_t *)words, (const uint8_t *)(&words + 1), 0, p->bits, n, out);
}

/* A tile with one nibble from each column's stream. */
static void gather_nibbles(const fx_packing *p, int64_t row, int64_t col, int n, int8_t *out) {
    const fx_streams s = p->codes;
    const int64_t nibble = s.style & FX_INTERLEAVED ? FX_INTERLEAVE(row) : row;
    const int64_t first = col * s.line_step + nibble / 8 * s.word_step;
    uint32_t words[FX_TILE] = {0};
    for (int i = 0; i < n; i++) words[i] = fx_word_at(s.words, first + i * s.line_step);
    FOR_VECTORS(i, n) store_u8(out + i, load_u32(words + i) >> (uint32_t)(nibble % 8 * 4) & 15);
}

static void gather_fields(const fx_packing *packing, int64_t row, int64_t col, int n, int8_t *out) {
    const fx_packing p = *packing; /* where stores cannot alias it */
    for (int i = 0; i < n; i++) out[i] = (int8_t)fx_packed_code(&p, row, col + i);
    for (int i = 0; i < n; i += FX_CODES_PER_VECTOR)
        store_u32(out + i, code_levels(load_u32(out + i), p.bits).levels);
}

/* The codes at the reader's position, or NULL if they lie apart. */
FX_INLINE const uint8_t *next_stream(const fx_reader *reader) {
    const fx_packing *p = &reader->tensor->packing;
    if (!fx_has_row_streams(p)) return NULL;
    return p->codes.words + 4 * reader->stored_row * p->codes.line_step + reader->col / 8 * p->bits;
}

static void read_codes(const fx_reader *reader, int n, int8_t *out) {
    const fx_packing *p = &reader->tensor->packing;
    const int64_t row = reader->stored_row, col = reader->col;
    const int style = p->codes.style & ~FX_SIGNED;
    const uint8_t *stream = next_stream(reader);
    if (stream) {
        unpack_stream(stream, reader->end, reader->lookahead, p->bits, n, out);
    } else if (!p->places && (!style || ((style & ~FX_INTERLEAVED) == FX_DOWN && p->bits == 4))) {
        for (int i = 0; i < n; i += FX_TILE)
            (style ? gather_nibbles : gather_words)(p, row, col + i, FX_MIN(n - i, FX_TILE),
                                                    out + i);
    } else {
        gather_fields(p, row, col, n, out);
        return;
    }
    const uint32_t signs = fx_sign_bit(p->codes.style, p->bits) * 0x01010101;
    for (int i = 0; signs && i < n; i += FX_CODES_PER_VECTOR)
        store_u32(out + i, load_u32(out + i) ^ signs);
}

/* ---- Groups ---- */

static void widen_numbers(const fx_reader *reader, fx_operand numbers, int64_t first, int n,
                          float *out) {
    const fx_packing *p = &reader->tensor->packing;
    const int64_t index = fx_group_index(p, reader->stored_row, first);
    if (p->group_step == 1) {
        const int size = fx_formats[numbers.format].block_bytes;
        for (int i = 0; i < n * size; i += FX_LINE)
            prefetch(numbers.data, index * size + reader->lookahead / 4 + i, false);
        fx_widen(numbers.format, numbers.data + index * size, n, out);
    } else {
        for (int i = 0; i < n; i++) out[i] = fx_number_at(numbers, index + i * p->group_step);
    }
}

FX_INLINE void widen_zeros(const fx_packing *p, int64_t height, int64_t row, int64_t first, int n,
                           float *out) {
    const fx_streams s = p->zeros;
    int i = 0;
    /* Where the groups' words are neighbours, each has the row's field at the same place. */
    if (s.style == FX_DOWN && s.line_step == 1) {
        const uint32_t shift = row * p->bits % 32;
        const uint8_t *words = s.words + 4 * (first + row * p->bits / 32 * s.word_step);
        /* The last vector may reach into the words of later rows, where there are enough. */
        const int64_t later = fx_stream_words(height, p->bits) - fx_stream_words(row + 1, p->bits);
        for (; i < (later * s.word_step >= FX_LANES ? n : n - FX_LANES + 1); i += FX_LANES) {
            prefetch(words, 4 * (i + s.word_step), false);
            vu32 field = load_u32(words + 4 * i) >> shift;
            if (shift + p->bits > 32)
                field |= load_u32(words + 4 * (i + s.word_step)) << (32 - shift);
            store_f32(out + i, to_f32((vi32)(field & ((1u << p->bits) - 1))));
        }
    }
    for (; i < n; i++) out[i] = (float)fx_field(s, p->bits, row, first + i);
}

void fx_widen_groups(fx_reader *reader, int64_t first, int n) {
    const fx_tensor *t = reader->tensor;
    widen_numbers(reader, t->scale, first, n, reader->scales.scale);
    if (t->bias.data) widen_numbers(reader, t->bias, first, n, reader->scales.bias);

    const fx_packing *p = &t->packing;
    float *zeros = reader->scales.zero_point;
    if (!p->zeros.words) {
        FOR_VECTORS(i, n) store_f32(zeros + i, splat((float)p->zero));
        return;
    }
    int64_t row = reader->stored_row;
    if (first >= p->n_groups) row += first / p->n_groups, first %= p->n_groups;
    for (int i = 0, n_row; i < n; i += n_row, row++, first = 0) {
        n_row = (int)FX_MIN(n - i, p->n_groups - first);
        widen_zeros(p, t->height, row, first, n_row, zeros + i);
    }
}

/* ---- Values ---- */

FX_INLINE vf32 load_code(const int8_t *levels, int i, vf32 lift) {
    return to_f32(load_i8(levels + i)) + lift;
}

FX_INLINE vf32 lift_of(const fx_tensor *t) {
    return code_levels(splat_u32(0), t->packing.bits).lift;
}

/* Whether no vector lies in two groups. */
FX_INLINE bool has_whole_vectors(const fx_tensor *t) {
    return !t->packing.groups && (t->run % FX_LANES == 0 || t->run >= t->cols);
}

FX_INLINE void emit_runs(fx_reader *reader, const int8_t *levels, int n, fx_sink *sink,
                         bool has_bias) {
    const fx_scale_cursor *s = &reader->scales;
    const int64_t run = reader->tensor->run;
    const vf32 lift = lift_of(reader->tensor);
    int64_t entry = fx_tile_scales(reader) - s->scale, phase = s->phase;
    for (int i = 0; i < n; entry++, phase = 0) {
        const vf32 zero = splat(s->zero_point[entry]) - lift, scale = splat(s->scale[entry]);
        const vf32 bias = has_bias ? splat(s->bias[entry]) : splat(0);
        for (const int end = (int)FX_MIN(i + run - phase, n); i < end; i += FX_LANES)
            fx_emit(sink, i,
                    packed_value(to_f32(load_i8(levels + i)), zero, scale, bias, has_bias));
    }
    fx_advance_scales(reader);
}

FX_INLINE void emit_tile(fx_reader *reader, int n, fx_sink *sink) {
    _Alignas(FX_LINE) int8_t levels[FX_TILE];
    read_codes(reader, n, levels);
    if (reader->tensor->bias.data)
        emit_runs(reader, levels, n, sink, true);
    else
        emit_runs(reader, levels, n, sink, false);
}

/* Where each column names its group, the window holds those of the whole row. */
static void scale_scattered(fx_reader *reader, int n, float *tile) {
    const fx_tensor *t = reader->tensor;
    fx_scale_cursor *s = &reader->scales;
    if (!s->window_end || s->window_begin != reader->stored_row) {
        s->window_begin = reader->stored_row, s->window_end = t->packing.n_groups;
        fx_widen_groups(reader, 0, (int)t->packing.n_groups);
    }
    uint32_t groups[FX_TILE] = {0};
    memcpy(groups, t->packing.groups + 4 * reader->col, 4 * (size_t)n);
    FOR_VECTORS(i, n) {
        const vu32 group = load_u32(groups + i);
        const vf32 zero = as_f32(gather_u32((const uint32_t *)s->zero_point, group));
        const vf32 scale = as_f32(gather_u32((const uint32_t *)s->scale, group));
        const vf32 bias =
            t->bias.data ? as_f32(gather_u32((const uint32_t *)s->bias, group)) : splat(0);
        store_f32(tile + i, packed_value(load_f32(tile + i), zero, scale, bias, t->bias.data));
    }
}

void FX_KERNEL(fx_decode_packed_int)(fx_reader *reader, int n, float *out) {
    const fx_tensor *t = reader->tensor;
    if (FX_LANES == 1 || (t->packing.groups && t->packing.n_groups > FX_TILE)) {
        fx_decode_by_definition(reader, n, out, fx_packed_int_value);
        return;
    }
    if (has_whole_vectors(t)) {
        fx_sink sink = fx_tile_sink(out);
        emit_tile(reader, n, &sink);
        return;
    }
    _Alignas(FX_LINE) int8_t levels[FX_TILE];
    read_codes(reader, n, levels);
    FOR_VECTORS(i, n) store_f32(out + i, load_code(levels, i, lift_of(t)));
    if (t->packing.groups) {
        scale_scattered(reader, n, out);
    } else {
        fx_tile_scales(reader);
        fx_apply_scales(reader, n, out);
        fx_advance_scales(reader);
    }
}

vf32 FX_KERNEL(fx_dot_packed_int)(fx_reader *reader, const float *x, int n_tiles) {
    fx_sink sink = fx_dot_sink(x);
    for (int t = 0; t < n_tiles; t++, sink.x += FX_TILE, reader->col += FX_TILE) {
        if (has_whole_vectors(reader->tensor)) {
            emit_tile(reader, FX_TILE, &sink);
        } else {
            _Alignas(FX_LINE) float tile[FX_TILE];
            FX_KERNEL(fx_decode_packed_int)(reader, FX_TILE, tile);
            FOR_VECTORS(i, FX_TILE) fx_emit(&sink, i, load_f32(tile + i));
        }
    }
    return fx_sink_sum(&sink);
}

void FX_KERNEL(fx_unpack_packed_int)(fx_reader *reader, int n, fx_panel *panel, int group) {
    const fx_packing *p = &reader->tensor->packing;
    const fx_unpacked codes = code_levels(splat_u32(0), p->bits);
    fx_scale_levels(reader, n, &codes, panel, group);
    const uint8_t *stream = p->bits % 4 || p->codes.style ? NULL : next_stream(reader);
    if (!stream || !fx_lend_codes(panel, stream, p->bits == 4 ? FX_uint4_x2 : FX_uint8))
        read_codes(reader, n, fx_own_levels(panel, group));
}
