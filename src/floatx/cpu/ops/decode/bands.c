/* One band of a tensor that is stored by columns, its scales too. A vector is decoded as it is
 * stored, down a column, where its codes are neighbours and so are its scales. Squares of such
 * vectors are then turned into rows. */
#include "job.h"

#include "formats/elements.h"
#include "tiles/reader.h"
#include "simd/transpose.h"
#include "tiles/writer.h"

#include "floatx/formats/transposed_fp4.h"
#include "floatx/formats/packed_int.h"

enum { KEPT_GROUPS = 256, COLUMNS_AHEAD = 64 };

/* What lies side by side in memory, one for each of a column's rows. */
typedef enum {
    WORDS,     /* of the rows' own streams */
    NIBBLES,   /* of the column's stream */
    FP4_CODES, /* with one exponent */
} neighbours;

FX_INLINE neighbours neighbours_of(const fx_tensor *t) {
    return !t->packing.bits ? FP4_CODES : t->packing.codes.style & FX_DOWN ? NIBBLES : WORDS;
}

/* FX_LANES stored rows, and the scales and zero points of the groups that they have met. With
 * activation order the group changes at every column, so more than the last must be kept. */
typedef struct {
    int64_t row;
    int64_t kept_group[KEPT_GROUPS];
    struct {
        vf32 scale, zero;
    } kept[KEPT_GROUPS];
} strip;

/* What the inner loop reads of the tensor, copied to where stores cannot alias it. */
typedef struct {
    const uint8_t *codes, *exponents; /* of the strip's column 0 */
    int64_t step;                     /* bytes from one line of codes to the next */
    vu32 shifts;
    uint32_t sign_bit;
} columns;

FX_INLINE void prefetch_at(const uint8_t *base, int64_t offset) {
    __builtin_prefetch((const void *)((uintptr_t)base + offset), 0, 2);
}

FX_INLINE vf32 column_of_words(const columns *c, int64_t col, int bits) {
    const uint8_t *words = c->codes + (col * bits >> 5) * c->step;
    const uint32_t shift = col * bits & 31;
    if (shift < (uint32_t)bits) prefetch_at(words, COLUMNS_AHEAD / 8 * c->step + 4 * FX_LANES - 1);
    vu32 field = load_u32(words) >> shift;
    if (32 % bits && shift + bits > 32) field |= load_u32(words + c->step) << (32 - shift);
    return to_f32((vi32)(field & ((1u << bits) - 1)));
}

FX_INLINE vf32 column_of_nibbles(const columns *c, int64_t col) {
    const uint8_t *words = c->codes + col * c->step;
    prefetch_at(words, COLUMNS_AHEAD * c->step);
    vu32 word = splat_u32(fx_word_at(words, 0));
    if (FX_LANES > 8) {
        const vmask is_first = less_i32((vi32)lane_numbers(), (vi32)splat_u32(8));
        word = choose_u32(is_first, word, splat_u32(fx_word_at(words, 1)));
    }
    return to_f32((vi32)((word >> c->shifts & 15) ^ c->sign_bit));
}

FX_INLINE vf32 column_of_fp4(const columns *c, int64_t col) {
    const uint8_t *codes = c->codes + col * c->step,
                  *exponent = c->exponents + col * (c->step >> 4);
    prefetch_at(codes, COLUMNS_AHEAD * c->step);
    const vf32 level =
        FX_LANES > 1 ? load_float4_e2m1fn_x2(codes, 0) : e2m1_value(*codes >> c->shifts);
    return level * e8m0fnu_value(splat_u32(*exponent));
}

FX_INLINE columns open_columns(const fx_tensor *t, int64_t row, neighbours kind) {
    const fx_streams s = t->packing.codes;
    const vu32 rows = lane_numbers() + (uint32_t)row;
    if (kind == WORDS) return (columns){s.words + 4 * row, NULL, 4 * s.word_step, rows, 0};
    if (kind == NIBBLES) {
        const vu32 nibbles = s.style & FX_INTERLEAVED ? FX_INTERLEAVE(rows % 8) : rows % 8;
        return (columns){s.words + row / 8 * 4, NULL, 4 * s.line_step, nibbles * 4,
                         fx_sign_bit(s.style, 4)};
    }
    const int64_t start = fx_mxfp4_transposed_start(t, row);
    return (columns){t->data + start / 2, t->scale.data + start / 32, t->height / 2, rows % 2 * 4,
                     0};
}

/* The strip's zero points lie in one stream. */
FX_INLINE vf32 load_zeros(const fx_packing *p, int64_t row, int64_t group, int bits) {
    if (!p->zeros.words) return splat((float)p->zero);
    int32_t zeros[FX_LANES];
    const fx_streams s = {p->zeros.words + 4 * group * p->zeros.line_step, 0, 1,
                          p->zeros.style | FX_DOWN};
    for (int i = 0; i < FX_LANES; i++) zeros[i] = fx_field(s, bits, row + i, 0);
    return to_f32((vi32)load_u32(zeros));
}

FX_INLINE void keep_group(const fx_tensor *t, strip *s, int64_t group, int bits) {
    const int64_t slot = group % KEPT_GROUPS, first = fx_group_index(&t->packing, s->row, group);
    const uint8_t *scales = t->scale.data;
    s->kept_group[slot] = group;
    s->kept[slot].scale = t->scale.format == FX_float32   ? load_f32(scales + 4 * first)
                          : t->scale.format == FX_float16 ? load_f16(scales + 2 * first)
                                                          : load_bf16(scales + 2 * first);
    s->kept[slot].zero = load_zeros(&t->packing, s->row, group, bits);
}

/* The values of a strip in the n <= FX_TILE columns from `first` on. */
FX_INLINE void decode_columns(const fx_tensor *t, strip *s, int64_t first, int n, vf32 *out,
                              neighbours kind, int bits) {
    const columns c = open_columns(t, s->row, kind);
    if (kind == FP4_CODES) {
        for (int i = 0; i < n; i++) out[i] = column_of_fp4(&c, first + i);
        return;
    }
    const void *groups = t->packing.groups;
    for (int i = 0; i < n;) {
        const int64_t group = fx_column_group(t, first + i), slot = (uint64_t)group % KEPT_GROUPS;
        if (s->kept_group[slot] != group) keep_group(t, s, group, bits);
        const vf32 scale = s->kept[slot].scale, zero = s->kept[slot].zero;
        const int end = groups ? i + 1 : (int)FX_MIN((group + 1) * t->run - first, n);
        for (; i < end; i++) {
            const vf32 code = kind == WORDS ? column_of_words(&c, first + i, bits)
                                            : column_of_nibbles(&c, first + i);
            out[i] = packed_value(code, zero, scale, splat(0), false);
        }
    }
}

static void decode_panel(const fx_tensor *t, strip *s, int64_t first, int n, vf32 *out) {
    switch (neighbours_of(t)) {
    case NIBBLES: decode_columns(t, s, first, n, out, NIBBLES, 4); break;
    case FP4_CODES: decode_columns(t, s, first, n, out, FP4_CODES, 4); break;
    case WORDS:
        switch (t->packing.bits) {
        case 2: decode_columns(t, s, first, n, out, WORDS, 2); break;
        case 3: decode_columns(t, s, first, n, out, WORDS, 3); break;
        case 4: decode_columns(t, s, first, n, out, WORDS, 4); break;
        case 8: decode_columns(t, s, first, n, out, WORDS, 8); break;
        }
    }
}

/* In place: afterwards, vector j + l holds lane l of what were vectors j to j + FX_LANES - 1. */
static void transpose_panel(vf32 *panel, int n) {
    for (int j = 0; j < n; j += FX_LANES) transpose(panel + j);
}

/* Writes n values of one row, whose vectors are FX_LANES apart. */
FX_INLINE void write_row(const vf32 *row, int n, fx_format dtype, uint8_t *out) {
    const int value_bytes = fx_dtype_bytes(dtype);
    uint8_t tail[4 * FX_TILE];
    uint8_t *to = n % (2 * FX_LANES) ? tail : out;
    for (int i = 0; i < n; i += 2 * FX_LANES) {
        const vf32 pair[2] = {row[i], row[i + FX_LANES]};
        __builtin_prefetch((const void *)((uintptr_t)out + (i + FX_TILE) * value_bytes), 1, 2);
        fx_narrow((const float *)pair, 2 * FX_LANES, dtype, to + i * value_bytes);
    }
    if (to == tail) memcpy(out, tail, (size_t)n * value_bytes);
}

static void write_rows(const vf32 *panel, int n_rows, int n, fx_format dtype, uint8_t *out,
                       int64_t row_bytes) {
    for (int l = 0; l < n_rows; l++, out += row_bytes)
        FX_WITH_DTYPE(dtype, constant, write_row(panel + l, n, constant, out));
}

/* A row that is not in a whole strip, at the foot of a matrix. */
static void decode_lone_row(const fx_band_job *job, int64_t number) {
    const int64_t cols = job->tensor->cols;
    fx_reader reader;
    fx_open_reader(&reader, job->tensor, FX_float32);
    fx_seek(&reader, number, 0);
    fx_writer_buffers buffers;
    uint8_t *out = job->out + number * cols * fx_dtype_bytes(job->dtype);
    fx_writer writer = fx_open_writer(&buffers, out, cols, job->dtype, false);
    for (int64_t left = cols; left > 0; left -= FX_TILE) {
        fx_read(&reader, (int)FX_MIN(left, FX_TILE), fx_next_tile(&writer));
        fx_write_tile(&writer, (int)FX_MIN(left, FX_TILE));
    }
}

void FX_KERNEL(fx_decode_band)(void *context, int64_t chunk) {
    const fx_band_job *job = context;
    const fx_tensor *t = job->tensor;
    const int value_bytes = fx_dtype_bytes(job->dtype);

    /* In stored rows. Strips are aligned to the first row of all, and a stack's matrices have a
     * whole number of them. */
    const int64_t first_number = chunk / job->bands_per_matrix * job->matrix_rows;
    const int64_t top = fx_stored_row(t, first_number), to_number = first_number - top;
    const int64_t band = (top / FX_BAND_ROWS + chunk % job->bands_per_matrix) * FX_BAND_ROWS;
    const int64_t begin = FX_MAX(band, top);
    int64_t end = FX_MIN(band + FX_BAND_ROWS, top + job->matrix_rows);
    if (neighbours_of(t) != FP4_CODES)
        for (; end > FX_MAX(t->height / FX_LANES * FX_LANES, begin); end--)
            decode_lone_row(job, end - 1 + to_number);
    if (begin >= end) return;

    /* A strip of WORDS has cache lines to itself. In the others the band's strips share them, and
     * so take turns over a span of columns whose lines stay in the cache. */
    const int64_t span = neighbours_of(t) == WORDS ? t->cols : FX_TILE;
    strip s;
    vf32 panel[FX_TILE];
    memset(panel, 0, sizeof panel);
    for (int64_t left = 0; left < t->cols; left += span) {
        for (s.row = begin / FX_LANES * FX_LANES; s.row < end; s.row += FX_LANES) {
            const int64_t row = FX_MAX(s.row, begin), n_rows = FX_MIN(s.row + FX_LANES, end) - row;
            memset(s.kept_group, -1, sizeof s.kept_group);
            for (int64_t col = left; col < FX_MIN(left + span, t->cols); col += FX_TILE) {
                const int n = (int)FX_MIN(t->cols - col, FX_TILE);
                decode_panel(t, &s, col, n, panel);
                transpose_panel(panel, n);
                uint8_t *out = job->out + ((row + to_number) * t->cols + col) * value_bytes;
                write_rows(panel + (row - s.row), (int)n_rows, n, job->dtype, out,
                           t->cols * value_bytes);
            }
        }
    }
}
