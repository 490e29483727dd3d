/* Walks some bags, table by table and window by window. */
#include "window.h"

#include "locate.h"

enum {
    VECTOR_BYTES = 4 * FX_LANES, /* the widest load of a row */
    CLOSE_TABLE_BYTES = 400 << 10,
    NEAR_TABLE_BYTES = 6 << 20,      /* on Zen 4, the two ways to prefetch are level here */
    HEAD_ROWS = FX_WINDOW_AHEAD / 3, /* a table's first, which its own loop asks for too late */
    HEAD_ROW_BYTES = 512,            /* beyond these, the hardware follows a row */
};

typedef struct {
    const fx_bags *bags;
    const int64_t *bounds;
    int64_t end;     /* the bag after the last of this walk */
    int64_t scouted; /* the first table whose head has not been asked for */
} walk;

/* ---- Across tables ---- */

/* Asks for the first rows of each table that begins before the index at `horizon`. With few bags
 * that is all of their rows, which then arrive together rather than one after another. */
static void scout(walk *w, int64_t horizon) {
    const fx_bags *bags = w->bags;
    for (int64_t bag; (bag = w->scouted * bags->batch) < w->end && w->bounds[bag] < horizon;) {
        const fx_table *table = &bags->tables[w->scouted++];
        const int n = (int)FX_MIN(w->bounds[bag + bags->batch] - w->bounds[bag], HEAD_ROWS);
        const uint8_t *rows[HEAD_ROWS];
        int64_t numbers[HEAD_ROWS];
        if (!locate_rows(bags, table, w->bounds[bag], n, rows, numbers, false)) return;
        const int last_byte = (int)FX_MIN(fx_row_bytes(table->matrix), HEAD_ROW_BYTES) - 1;
        for (int i = 0; i < n; i++) {
            for (int byte = 0; byte < last_byte; byte += FX_LINE) prefetch(rows[i], byte, true);
            prefetch(rows[i], last_byte, true);
        }
    }
}

/* ---- Within a window ---- */

/* A copy of the table's last bytes with room after it, for rows that are narrower than a vector. */
typedef struct {
    uintptr_t start; /* the address that was copied */
    uint8_t bytes[2 * VECTOR_BYTES];
} table_end;

static void copy_table_end(const fx_tensor *matrix, table_end *copy) {
    const int64_t reach = (matrix->rows - 1) * fx_row_stride(matrix);
    const int64_t end = FX_MAX(reach, 0) + fx_row_bytes(matrix);
    const int64_t start = FX_MAX(end - VECTOR_BYTES, FX_MIN(reach, 0));
    memset(copy->bytes, 0, sizeof copy->bytes);
    memcpy(copy->bytes, matrix->data + start, end - start);
    copy->start = (uintptr_t)(matrix->data + start);
}

static void redirect_last_rows(fx_bag_window *window, int n, const table_end *copy) {
    const uintptr_t start = copy->start, shift = (uintptr_t)copy->bytes - start;
    for (int i = 0; i < n; i++) {
        const uintptr_t row = (uintptr_t)window->rows[i];
        window->rows[i] = (const uint8_t *)(row >= start ? row + shift : row);
    }
}

/* Leaves out the rows of that number: the padding, or -1 for those that were pruned. */
static void drop_rows(fx_bag_window *window, int64_t dropped) {
    const int n = window->ends[window->n_bags - 1];
    int16_t kept_before[FX_WINDOW + 1];
    int kept = 0;
    for (int i = 0; i < n; i++) {
        const int64_t number = window->numbers[i];
        kept_before[i] = (int16_t)kept;
        window->numbers[kept] = number;
        window->rows[kept] = window->rows[i];
        window->weights[kept] = window->weights[i];
        kept += number != dropped;
    }
    kept_before[n] = (int16_t)kept;
    for (int bag = 0; bag < window->n_bags; bag++)
        window->ends[bag] = kept_before[window->ends[bag]];
    memmove(window->rows + kept, window->rows + n, rows_ahead(window) * sizeof *window->rows);
    memmove(window->numbers + kept, window->numbers + n,
            rows_ahead(window) * sizeof *window->numbers);
}

/* Of `length` indices, `n_pooled` were not dropped. Pruned rows count in a mean; padding does not.
 */
static void finish_bag(const fx_bags *bags, uint8_t *out, int64_t cols, int64_t length,
                       int64_t n_pooled) {
    if (n_pooled == 0) {
        memset(out, 0, 4 * cols);
    } else if (bags->mode == FX_BAG_MEAN) {
        const float factor = 1.0f / (float)(bags->padding >= 0 ? n_pooled : length);
        for (int64_t i = 0; i < cols; i++) {
            float x;
            memcpy(&x, out + 4 * i, 4);
            x *= factor;
            memcpy(out + 4 * i, &x, 4);
        }
    }
}

/* ---- One table's bags `first` to `end - 1` ---- */

/* Many tables push each other out of the nearer caches. */
static fx_distance distance_of(const fx_bags *bags, const fx_tensor *matrix) {
    const uint64_t n_bytes = (uint64_t)matrix->rows * fx_row_bytes(matrix);
    if (n_bytes > NEAR_TABLE_BYTES) return FX_FAR;
    return n_bytes > CLOSE_TABLE_BYTES || bags->n_tables > 1 ? FX_NEAR : FX_CLOSE;
}

static bool check_table(const walk *w, const fx_table *table, int64_t first, int64_t end,
                        fx_bag_window *window) {
    for (int64_t position = w->bounds[first]; position < w->bounds[end]; position += FX_WINDOW) {
        const int n = (int)FX_MIN(w->bounds[end] - position, FX_WINDOW);
        if (!locate_rows(w->bags, table, position, n, window->rows, window->numbers, false))
            return false;
    }
    return true;
}

/* Takes whole bags, and returns how many, unless the first alone overflows the window. It stops at
 * half a window, whose arrays then stay in the first-level cache while the rows pass through. */
FX_INLINE int take_bags(const int64_t *bounds, int64_t n_left, int64_t position,
                        fx_bag_window *window) {
    const int most = (int)FX_MIN(n_left, FX_WINDOW);
    int n = 0;
    for (; n < most && bounds[n + 1] - position <= (n ? FX_WINDOW / 2 : FX_WINDOW); n++)
        window->ends[n] = (int)(bounds[n + 1] - position);
    if (n == 0) window->ends[0] = FX_WINDOW;
    window->n_bags = FX_MAX(n, 1), window->resumes = position > bounds[0];
    return n;
}

static bool pool_table(walk *w, const fx_table *table, int64_t first, int64_t end, uint8_t *out,
                       fx_bag_window *window) {
    const fx_bags *bags = w->bags;
    const fx_tensor *matrix = window->matrix = table->matrix;
    const int64_t *bounds = w->bounds;
    window->distance = distance_of(bags, matrix);
    const int n_ahead = rows_ahead(window);
    const bool has_stripes = fx_has_stripes(matrix);
    const bool drops = table->remap.bytes || bags->padding >= 0;
    const bool wants_numbers = !has_stripes || matrix->scale.data || drops;

    fx_reader reader;
    if (!has_stripes) fx_open_reader(&reader, matrix, FX_float32);
    reader.lookahead = 0;
    const bool is_narrow = has_stripes && matrix->cols < FX_LANES && matrix->rows;
    table_end copy;
    if (is_narrow) copy_table_end(matrix, &copy);

    int64_t n_pooled = 0; /* rows of the bag `first` */
    for (int64_t position = bounds[first]; first < end;) {
        const int n_whole = take_bags(bounds + first, end - first, position, window);
        const int n = window->ends[window->n_bags - 1];
        scout(w, position + n + FX_WINDOW_AHEAD);

        const int n_known = (int)FX_MIN(n + n_ahead, bounds[end] - position);
        if (!locate_rows(bags, table, position, n_known, window->rows, window->numbers,
                         wants_numbers))
            return false;
        for (int i = n_known; i < n + n_ahead; i++) window->rows[i] = matrix->data;
        for (int i = n_known; wants_numbers && i < n + n_ahead; i++) window->numbers[i] = 0;
        window->next_indices = bags->indices.data + (position + n_known) * bags->indices.bytes;
        window->out = out;

        if (is_narrow) redirect_last_rows(window, n, &copy);
        if (bags->weights) memcpy(window->weights, bags->weights + 4 * position, 4 * (size_t)n);
        if (drops) drop_rows(window, bags->padding);
        if (has_stripes)
            fx_pool_stripes(bags, window);
        else
            fx_pool_tiles(bags, window, &reader);

        for (int bag = 0; bag < window->n_bags && bags->mode != FX_BAG_SUM; bag++) {
            n_pooled += window->ends[bag] - (bag ? window->ends[bag - 1] : 0);
            if (bag == n_whole) break;
            finish_bag(bags, out + 4 * bags->cols * bag, matrix->cols,
                       bounds[first + bag + 1] - bounds[first + bag], n_pooled);
            n_pooled = 0;
        }
        first += n_whole, position += n, out += 4 * bags->cols * n_whole;
    }
    return true;
}

bool FX_KERNEL(fx_pool_bags)(const fx_bags *bags, const int64_t *bounds, int64_t first, int64_t end,
                             bool check_only) {
    _Alignas(FX_LINE) fx_bag_window window;
    for (int i = 0; i < FX_WINDOW; i++) window.weights[i] = 1.0f;
    walk w = {bags, bounds, end, FX_CEIL_DIV(first, bags->batch)};
    for (int64_t t = first / bags->batch; first < end; t++) {
        const fx_table *table = &bags->tables[t];
        const int64_t stop = FX_MIN((t + 1) * bags->batch, end);
        uint8_t *out = bags->out + 4 * ((first - t * bags->batch) * bags->cols + table->column);
        const bool is_well = check_only || !table->matrix->cols
                                 ? check_table(&w, table, first, stop, &window)
                                 : pool_table(&w, table, first, stop, out, &window);
        if (!is_well) return false;
        first = stop;
    }
    return true;
}
