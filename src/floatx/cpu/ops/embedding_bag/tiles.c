/* Pools a window of any table, through the reader. */
#include "window.h"

enum { RUN_VALUES = 4 * FX_TILE };

/* Columns `col` to `col + width - 1`, which are at most a tile. */
FX_INLINE void pool_tiles(const fx_bags *bags, const fx_bag_window *window, fx_reader *reader,
                          int64_t col, int width, bool is_max) {
    const fx_tensor *table = window->matrix;
    const fx_format_info *format = &fx_formats[table->format];
    const int64_t start = col / format->block_values * format->block_bytes;
    const int n_bytes = width / format->block_values * format->block_bytes;
    const int scale_bytes = table->scale.data ? fx_formats[table->scale.format].block_bytes : 0;
    const int64_t first_scale = scale_bytes ? col / table->run : 0;
    const bool is_far = window->distance == FX_FAR;
    const int ahead = is_far ? FX_WINDOW_AHEAD / 3 : near_rows_ahead(n_bytes);

    /* Rows up to `decoded` lie in `run`, from `values` on. */
    _Alignas(FX_LINE) float run[RUN_VALUES + FX_TILE], pooled[FX_TILE];
    const float *values = run;
    const int n_rows = window->ends[window->n_bags - 1], run_rows = RUN_VALUES / width;
    int decoded = 0;
    uint8_t *out = window->out + 4 * col;
    for (int bag = 0, i = 0; bag < window->n_bags; bag++, out += 4 * bags->cols) {
        for (int j = 0; j < width; j += FX_LANES) store_f32(pooled + j, start_value(is_max));
        if (bag == 0 && window->resumes) memcpy(pooled, out, 4 * (size_t)width);
        for (; i < window->ends[bag]; i++, values += width) {
            const fx_row later = fx_locate_row(table, window->numbers[i + ahead]);
            for (int byte = 0; byte < n_bytes; byte += FX_LINE)
                prefetch(later.data, start + byte, is_far);
            prefetch(later.data, start + n_bytes - 1, is_far);
            if (scale_bytes)
                prefetch(table->scale.data, (later.first_scale + first_scale) * scale_bytes,
                         is_far);

            if (i == decoded && width == table->cols) {
                decoded +=
                    (int)fx_seek_run(reader, window->numbers, i, FX_MIN(n_rows - i, run_rows));
                fx_read_rest(reader, run), values = run;
            } else if (i == decoded) {
                fx_seek(reader, window->numbers[decoded++], col);
                fx_read(reader, width, run), values = run;
            }
            const float weight = window->weights[i];
            for (int j = 0; j < width; j += FX_LANES)
                store_f32(pooled + j,
                          pool(load_f32(pooled + j), load_f32(values + j), weight, is_max));
        }
        memcpy(out, pooled, 4 * (size_t)width);
    }
}

void fx_pool_tiles(const fx_bags *bags, const fx_bag_window *window, fx_reader *reader) {
    for (int64_t col = 0; col < window->matrix->cols; col += FX_TILE) {
        const int width = (int)FX_MIN(window->matrix->cols - col, FX_TILE);
        if (bags->mode == FX_BAG_MAX)
            pool_tiles(bags, window, reader, col, width, true);
        else
            pool_tiles(bags, window, reader, col, width, false);
    }
}
