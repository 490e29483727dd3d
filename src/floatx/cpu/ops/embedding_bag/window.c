/* Walks some bags, window by window. */
#include "window.h"

enum {
    VECTOR_BYTES = 4 * FX_LANES, /* the widest load of a row */
    NEAR_TABLE_BYTES = 6 << 20,  /* on Zen 4, the two ways to prefetch are level here */
};

/* A copy of the table's last bytes with room after it, for rows that are narrower than a vector. */
typedef struct {
    uintptr_t start; /* the address that was copied */
    uint8_t bytes[2 * VECTOR_BYTES];
} table_end;

FX_INLINE int64_t row_stride(const fx_tensor *table) {
    return table->n_axes ? table->axes[0].stride : 0;
}

static void copy_table_end(const fx_tensor *table, table_end *copy) {
    const int64_t reach = (table->rows - 1) * row_stride(table);
    const int64_t end = FX_MAX(reach, 0) + fx_row_bytes(table);
    const int64_t start = FX_MAX(end - VECTOR_BYTES, FX_MIN(reach, 0));
    memset(copy->bytes, 0, sizeof copy->bytes);
    memcpy(copy->bytes, table->data + start, end - start);
    copy->start = (uintptr_t)(table->data + start);
}

/* Each index is read once, so another thread that changes it cannot get it past the check. The loop
 * has no branch, and compilers vectorise it. */
FX_INLINE bool locate_rows_as(const fx_bags *bags, int64_t position, int n,
                              fx_bag_window *restrict window, int index_bytes) {
    const uint8_t *indices = bags->indices + position * index_bytes;
    const uint64_t last_row = bags->table->rows - 1, stride = row_stride(bags->table);
    const uintptr_t data = (uintptr_t)bags->table->data;
    const bool has_numbers = window->has_numbers;
    uint64_t signs = 0;
    for (int i = 0; i < n; i++) {
        const uint64_t number = fx_integer_at(indices, i, index_bytes);
        signs |= number | (last_row - number);
        if (has_numbers) window->numbers[i] = (int64_t)number;
        window->rows[i] = (const uint8_t *)(data + number * stride);
    }
    return signs >> 63 == 0;
}

/* Fills the window with n rows, and with those that follow. False if an index names no row. */
static bool locate_rows(const fx_bags *bags, int64_t position, int n, fx_bag_window *window) {
    const int n_wanted = n + FX_WINDOW_AHEAD;
    const int n_known = (int)FX_MIN(n_wanted, bags->bounds[bags->n_bags] - position);
    for (int i = n_known; i < n_wanted; i++)
        window->rows[i] = bags->table->data, window->numbers[i] = 0;
    return bags->index_bytes == 4 ? locate_rows_as(bags, position, n_known, window, 4)
                                  : locate_rows_as(bags, position, n_known, window, 8);
}

static void redirect_last_rows(fx_bag_window *window, int n, const table_end *copy) {
    const uintptr_t start = copy->start, shift = (uintptr_t)copy->bytes - start;
    for (int i = 0; i < n; i++) {
        const uintptr_t row = (uintptr_t)window->rows[i];
        window->rows[i] = (const uint8_t *)(row >= start ? row + shift : row);
    }
}

static void drop_padding(fx_bag_window *window, int64_t padding) {
    int i = 0, kept = 0;
    for (int bag = 0; bag < window->n_bags; bag++) {
        for (const int end = window->ends[bag]; i < end; i++) {
            const int64_t number = window->numbers[i];
            window->numbers[kept] = number;
            window->rows[kept] = window->rows[i];
            window->weights[kept] = window->weights[i];
            kept += number != padding;
        }
        window->ends[bag] = kept;
    }
    memmove(window->rows + kept, window->rows + i, FX_WINDOW_AHEAD * sizeof *window->rows);
    memmove(window->numbers + kept, window->numbers + i, FX_WINDOW_AHEAD * sizeof *window->numbers);
}

static void finish_bag(uint8_t *out, int64_t cols, int64_t n_rows, fx_bag_mode mode) {
    if (n_rows == 0) {
        memset(out, 0, 4 * cols);
    } else if (mode == FX_BAG_MEAN) {
        const float factor = 1.0f / (float)n_rows;
        for (int64_t i = 0; i < cols; i++) {
            float x;
            memcpy(&x, out + 4 * i, 4);
            x *= factor;
            memcpy(out + 4 * i, &x, 4);
        }
    }
}

static bool check_indices(const fx_bags *bags, int64_t position, int64_t end,
                          fx_bag_window *window) {
    for (; position < end; position += FX_WINDOW)
        if (!locate_rows(bags, position, (int)FX_MIN(end - position, FX_WINDOW), window))
            return false;
    return true;
}

bool FX_KERNEL(fx_pool_bags)(const fx_bags *bags, int64_t first, int64_t end, bool check_only) {
    const int64_t *bounds = bags->bounds, cols = bags->table->cols;
    _Alignas(FX_LINE) fx_bag_window window;
    window.is_far = bags->table->rows > NEAR_TABLE_BYTES / fx_row_bytes(bags->table);
    const bool has_stripes = fx_has_stripes(bags);
    window.has_numbers = !has_stripes || bags->table->scale.data || bags->padding >= 0;
    if (check_only) return check_indices(bags, bounds[first], bounds[end], &window);

    fx_reader reader;
    if (!has_stripes) fx_open_reader(&reader, bags->table, FX_float32);
    reader.lookahead = 0;
    const bool is_narrow = cols < FX_LANES && bags->table->rows;
    table_end copy;
    if (is_narrow) copy_table_end(bags->table, &copy);
    for (int i = 0; i < FX_WINDOW; i++) window.weights[i] = 1.0f;

    int64_t n_pooled = 0; /* rows of the bag `first` */
    for (int64_t position = bounds[first]; first < end;) {
        /* Whole bags, unless one alone overflows the window. */
        const int most_bags = (int)FX_MIN(end - first, FX_WINDOW);
        int n_whole = 0;
        for (; n_whole < most_bags && bounds[first + n_whole + 1] - position <= FX_WINDOW;
             n_whole++)
            window.ends[n_whole] = (int)(bounds[first + n_whole + 1] - position);
        if (n_whole == 0) window.ends[0] = FX_WINDOW;
        window.n_bags = FX_MAX(n_whole, 1);
        window.out = bags->out + 4 * cols * first;
        window.resumes = position > bounds[first];

        const int n = window.ends[window.n_bags - 1];
        if (!locate_rows(bags, position, n, &window)) return false;
        window.next_indices = bags->indices + (position + n + FX_WINDOW_AHEAD) * bags->index_bytes;
        if (is_narrow) redirect_last_rows(&window, n, &copy);
        if (bags->weights) memcpy(window.weights, bags->weights + 4 * position, 4 * (size_t)n);
        if (bags->padding >= 0) drop_padding(&window, bags->padding);
        if (has_stripes)
            fx_pool_stripes(bags, &window);
        else
            fx_pool_tiles(bags, &window, &reader);

        for (int bag = 0; bag < window.n_bags && bags->mode != FX_BAG_SUM; bag++) {
            n_pooled += window.ends[bag] - (bag ? window.ends[bag - 1] : 0);
            if (bag == n_whole) break;
            finish_bag(window.out + 4 * cols * bag, cols, n_pooled, bags->mode);
            n_pooled = 0;
        }
        first += n_whole, position += n;
    }
    return true;
}
