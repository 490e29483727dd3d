/* Pools a window of the usual embedding tables, in stripes of columns whose sums stay in registers
 * for a whole bag. There is a loop for each number of vectors. A stripe's last vector ends where
 * the stripe does, overlapping the one before if need be, so no width needs a mask. */
#include "window.h"
#include "formats/rowwise.h"

/* uint8 is here only with a float32 scale and bias for each row, or for all. */
#define STRIPED_FORMATS(X) X(float32, ) X(float16, ) X(bfloat16, ) X(uint8, ) FX_ROWWISE_FORMATS(X)

enum { GROUP = 4 /* rows */, BAGS_AHEAD = 3 };

/* One float32 for each row of a table. */
typedef struct {
    const uint8_t *data;
    int64_t stride; /* in bytes */
} per_row;

typedef struct {
    /* Known at compile time. */
    fx_format format;
    int n_vectors;

    unsigned last;      /* the column, within the stripe, of the last vector */
    int64_t to_scaling; /* the bytes from the stripe to a fused row's scale */
    per_row scale, bias;
    const uint8_t *next_indices;
    bool is_max, is_weighted;
    fx_distance distance;
} stripe;

#define FOR_STRIPE(v, s) \
    FX_UNROLL            \
    for (int v = 0; v < (s).n_vectors; v++)
#define FOR_GROUP(i, first) \
    FX_UNROLL               \
    for (int64_t i = (first); i < (first) + GROUP; i++)

FX_INLINE unsigned column(stripe s, int v) {
    return v == s.n_vectors - 1 ? s.last : (unsigned)v * FX_LANES;
}

/* ---- Formats ---- */

/* The size of the scale and bias within a row. */
FX_INLINE int scaling_bytes(fx_format format) { return fx_formats[format].row_extra_bytes; }

FX_INLINE int64_t scale_stride(const fx_tensor *table) {
    return table->n_axes ? table->axes[0].scale_stride : 0;
}

/* One that is absent is -0, as adding that changes nothing. */
FX_INLINE per_row by_row(const fx_tensor *table, fx_operand operand) {
    static const float absent = -0.0f;
    if (!operand.data) return (per_row){(const uint8_t *)&absent, 0};
    return (per_row){operand.data, operand.single ? 0 : 4 * scale_stride(table)};
}

FX_INLINE vf32 splat_entry(per_row entries, int64_t row) {
    float x;
    memcpy(&x, entries.data + row * entries.stride, 4);
    return splat(x);
}

FX_INLINE fx_row_scaling load_scaling(stripe s, const fx_bag_window *window, int64_t i) {
    if (scaling_bytes(s.format)) return load_row_scaling(window->rows[i] + s.to_scaling, s.format);
    if (s.format != FX_uint8) return (fx_row_scaling){splat(1.0f), splat(0.0f)};
    const int64_t row = window->numbers[i];
    return (fx_row_scaling){splat_entry(s.scale, row), splat_entry(s.bias, row)};
}

FX_INLINE vf32 load_values(const uint8_t *p, uint64_t i, fx_row_scaling scaling, fx_format format) {
    if (format == FX_float32) return load_f32(p + 4 * i);
    if (format == FX_float16) return load_f16(p + 2 * i);
    if (format == FX_bfloat16) return load_bf16(p + 2 * i);
    return load_row_values(p + rowwise_codes_at(format), i, scaling, fx_value_bits(format));
}

/* ---- Rows ---- */

/* Asks for the stripe's lines in n rows. A scale that lies next to it comes too. */
FX_INLINE void prefetch_rows(stripe s, const fx_bag_window *window, int64_t first, int n,
                             bool is_far) {
    const int bits = fx_value_bits(s.format);
    const int last_byte = (int)(s.last + FX_LANES) * bits / 8 + scaling_bytes(s.format) - 1;
    FX_UNROLL
    for (int64_t i = first; i < first + n; i++) {
        const uint8_t *row = window->rows[i];
        FX_UNROLL
        for (int byte = 0; byte <= (s.n_vectors - 1) * FX_LANES * bits / 8; byte += FX_LINE)
            prefetch(row, byte, is_far);
        prefetch(row, last_byte, is_far);
        if (rowwise_codes_at(s.format) && s.to_scaling) prefetch(row, s.to_scaling, is_far);
        if (s.format == FX_uint8) {
            prefetch(s.scale.data, window->numbers[i] * s.scale.stride, is_far);
            prefetch(s.bias.data, window->numbers[i] * s.bias.stride, is_far);
        }
    }
}

/* Goes with pooling n rows from i on. */
FX_INLINE void look_ahead(stripe s, const fx_bag_window *window, int64_t i, int n) {
    prefetch(s.next_indices, 8 * i, false);
    if (s.distance != FX_FAR) {
        const int n_bytes = s.n_vectors * FX_LANES * fx_value_bits(s.format) / 8;
        /* The core runs far enough ahead by itself where a row takes so few instructions. */
        if (n_bytes > 32 || s.distance != FX_CLOSE)
            prefetch_rows(s, window, i + near_rows_ahead(n_bytes), n, false);
        return;
    }
    /* A busy cache drops requests. Asking three times gains up to 1.7x on Zen 4, for wide rows. */
    FX_UNROLL
    for (int ahead = FX_WINDOW_AHEAD; ahead > 0; ahead -= FX_WINDOW_AHEAD / 3)
        prefetch_rows(s, window, i + ahead, n, true);
}

FX_INLINE void pool_row(stripe s, const fx_bag_window *window, int64_t i, bool is_max,
                        vf32 *pooled) {
    const fx_row_scaling scaling = load_scaling(s, window, i);
    FOR_STRIPE(v, s) {
        const vf32 x = load_values(window->rows[i], column(s, v), scaling, s.format);
        pooled[v] = pool(pooled[v], x, window->weights[i], is_max);
    }
}

/* Adds unweighted 8-bit rows. Starting from the sum of the biases saves nearly one operation in
 * four. A larger group would lose accuracy, as the products have to cancel that sum. */
FX_INLINE void add_byte_group(stripe s, const fx_bag_window *window, int64_t first, vf32 *pooled) {
    vf32 biases = splat(-0.0f), sums[FX_STRIPE_VECTORS];
    FOR_GROUP(i, first) biases += load_scaling(s, window, i).bias;
    FOR_STRIPE(v, s) sums[v] = biases;
    FOR_GROUP(i, first) {
        const vf32 scale = load_scaling(s, window, i).scale;
        const uint8_t *codes = window->rows[i] + rowwise_codes_at(s.format);
        FOR_STRIPE(v, s) sums[v] = rowwise_value(load_u8(codes + column(s, v)), scale, sums[v]);
    }
    FOR_STRIPE(v, s) pooled[v] += sums[v];
}

/* Rows i to end - 1. Groups spare a narrow stripe most of the loop's own cost. Weights of one
 * are multiplied in too: on Zen, additions would compete with conversions for their units. */
FX_INLINE void pool_bag(stripe s, const fx_bag_window *window, int64_t i, int64_t end,
                        vf32 *pooled) {
    if (s.is_max) {
        for (; i < end; i++) look_ahead(s, window, i, 1), pool_row(s, window, i, true, pooled);
        return;
    }
    const bool has_bytes = scaling_bytes(s.format) && fx_value_bits(s.format) == 8;
    const bool has_groups = has_bytes ? !s.is_weighted : s.n_vectors <= FX_STRIPE_VECTORS / 2;
    for (; has_groups && i + GROUP <= end; i += GROUP) {
        look_ahead(s, window, i, GROUP);
        if (has_bytes)
            add_byte_group(s, window, i, pooled);
        else
            FOR_GROUP(j, i) pool_row(s, window, j, false, pooled);
    }
    for (; i < end; i++) look_ahead(s, window, i, 1), pool_row(s, window, i, false, pooled);
}

/* ---- Stripes ---- */

/* Among many tables, one bag's results lie too far from the last for the hardware to foresee. */
FX_INLINE void prefetch_results(stripe s, const uint8_t *out, int64_t offset) {
    FX_UNROLL
    for (int byte = 0; byte < 4 * FX_LANES * s.n_vectors + FX_LINE; byte += FX_LINE)
        prefetch(out, offset + byte, false);
}

/* Columns `col` to `col + width - 1`, at which `window->rows` point. */
FX_INLINE void pool_stripe(const fx_bags *bags, const fx_bag_window *window, int64_t col, int width,
                           fx_format format, int n_vectors) {
    const int bits = fx_value_bits(format);
    const fx_tensor *matrix = window->matrix;
    const int64_t cols = matrix->cols, out_stride = 4 * bags->cols;
    const bool is_narrow = n_vectors == 1 && width < FX_LANES;
    const stripe s = {
        .format = format,
        .n_vectors = n_vectors,
        .last = n_vectors == 1 ? 0 : (unsigned)width - FX_LANES,
        .to_scaling =
            scaling_bytes(format) ? (int64_t)rowwise_scale_at(format, cols) - col * bits / 8 : 0,
        .scale = by_row(matrix, matrix->scale),
        .bias = by_row(matrix, matrix->bias),
        .next_indices = window->next_indices,
        .is_max = bags->mode == FX_BAG_MAX,
        .is_weighted = bags->weights,
        .distance = window->distance,
    };

    uint8_t *out = window->out + 4 * col;
    for (int bag = 0; bag < window->n_bags; bag++, out += out_stride) {
        float padded[FX_LANES];
        uint8_t *whole = is_narrow ? (uint8_t *)padded : out;
        vf32 pooled[FX_STRIPE_VECTORS];
        FOR_STRIPE(v, s) pooled[v] = start_value(s.is_max);
        if (bag == 0 && window->resumes) {
            if (is_narrow) store_f32(padded, pooled[0]), memcpy(padded, out, 4 * cols);
            FOR_STRIPE(v, s) pooled[v] = in_load_order(load_f32(whole + 4 * column(s, v)), bits);
        }
        prefetch_results(s, out, BAGS_AHEAD * out_stride);
        pool_bag(s, window, bag ? window->ends[bag - 1] : 0, window->ends[bag], pooled);
        FOR_STRIPE(v, s) store_f32(whole + 4 * column(s, v), in_column_order(pooled[v], bits));
        if (is_narrow) memcpy(out, padded, 4 * cols);
    }
}

static void move_rows(fx_bag_window *window, int64_t n_bytes) {
    const int n = window->ends[window->n_bags - 1] + rows_ahead(window);
    for (int i = 0; i < n; i++)
        window->rows[i] = (const uint8_t *)((uintptr_t)window->rows[i] + n_bytes);
}

#define STRIPE(n) \
    case n: pool_stripe(bags, window, col, width, format, n); break;

/* From right to left. A stripe starts at a multiple of four columns, and so at a whole byte. The
 * last has several vectors unless it is the only one, so it overlaps no other. */
FX_INLINE void pool_stripes(const fx_bags *bags, fx_bag_window *window, fx_format format) {
    const int half = FX_STRIPE_VECTORS / 2 * FX_LANES;
    for (int64_t end = window->matrix->cols, col = 0; end > 0; end = col) {
        const int64_t previous = col;
        col = FX_MAX(FX_CEIL_DIV(end, half) - 2, 0) * half;
        if (col != previous) move_rows(window, (col - previous) * fx_value_bits(format) / 8);
        const int width = (int)(end - col);
        switch (FX_CEIL_DIV(width, FX_LANES)) {
            STRIPE(1) STRIPE(2) STRIPE(3) STRIPE(4) STRIPE(5) STRIPE(6) STRIPE(7) STRIPE(8)
        }
    }
}

/* Kept apart, to show by name in a profile. */
#define FORMAT_FUNCTION(name, ...)                                             \
    __attribute__((noinline)) static void pool_##name(const fx_bags *bags,     \
                                                      fx_bag_window *window) { \
        pool_stripes(bags, window, FX_##name);                                 \
    }
STRIPED_FORMATS(FORMAT_FUNCTION)

#define FORMAT_ENTRY(name, ...) [FX_##name] = pool_##name,
static void (*const format_functions[FX_FORMAT_COUNT])(const fx_bags *, fx_bag_window *) = {
    STRIPED_FORMATS(FORMAT_ENTRY)};

static bool is_scaled_by_rows(const fx_tensor *t) {
    if (!t->scale.data || t->zero_point.data || t->global_scale.data || t->divide) return false;
    if (t->scale.format != FX_float32 || (t->bias.data && t->bias.format != FX_float32))
        return false;
    return t->run >= t->cols && (!scale_stride(t) || t->axes[0].block == 1);
}

bool fx_has_stripes(const fx_tensor *matrix) {
    const fx_format format = matrix->format;
    if (matrix->adjustments.any) return false;
    return format == FX_uint8 ? is_scaled_by_rows(matrix) : format_functions[format] != NULL;
}

void fx_pool_stripes(const fx_bags *bags, fx_bag_window *window) {
    format_functions[window->matrix->format](bags, window);
}
