/* From indices to the rows that they name. Each index, and each entry of a map, is read once for
 * its check and its use, so another thread that changes it cannot get it past the check. The loops
 * have no branches, and compilers vectorise them. */
#ifndef FLOATX_BAG_LOCATE_H
#define FLOATX_BAG_LOCATE_H

#include "window.h"

/* Gives n indices their `rows` or `numbers` or both. False if one is not below `limit`. */
FX_INLINE bool read_indices(const uint8_t *indices, int n, int index_bytes, int64_t limit,
                            const fx_tensor *matrix, const uint8_t **restrict rows,
                            int64_t *restrict numbers) {
    const uint64_t last = limit - 1, stride = fx_row_stride(matrix);
    const uintptr_t data = (uintptr_t)matrix->data;
    uint64_t signs = 0;
    for (int i = 0; i < n; i++) {
        const uint64_t number = fx_integer_at(indices, i, index_bytes);
        signs |= number | (last - number);
        if (numbers) numbers[i] = (int64_t)number;
        if (rows) rows[i] = (const uint8_t *)(data + number * stride);
    }
    return signs >> 63 == 0;
}

FX_INLINE bool read_map(const fx_table *table, int n, int entry_bytes,
                        const uint8_t **restrict rows, int64_t *restrict numbers) {
    const uint8_t *map = table->remap.data;
    for (int i = 0; i < n; i++) numbers[i] = fx_integer_at(map, numbers[i], entry_bytes);
    const uint64_t last = table->matrix->rows - 1, stride = fx_row_stride(table->matrix);
    const uintptr_t data = (uintptr_t)table->matrix->data;
    uint64_t signs = 0;
    for (int i = 0; i < n; i++) {
        const uint64_t number = numbers[i];
        signs |= (number + 1) | (last - number);
        rows[i] = (const uint8_t *)(data + FX_MAX(numbers[i], 0) * stride);
    }
    return signs >> 63 == 0;
}

/* The rows of n indices from `position` on, and their numbers if those are wanted or there is a
 * map. A pruned row has the number -1, and the first row's address. False if one is out of range.
 */
static bool locate_rows(const fx_bags *bags, const fx_table *table, int64_t position, int n,
                        const uint8_t **restrict rows, int64_t *restrict numbers,
                        bool wants_numbers) {
    const uint8_t *indices = bags->indices.data + position * bags->indices.bytes;
    const fx_tensor *m = table->matrix;
    bool is_well;
    if (table->remap.bytes) {
        FX_WITH_BYTES(bags->indices, bytes,
                      is_well =
                          read_indices(indices, n, bytes, table->remap.size, m, NULL, numbers));
        if (is_well)
            FX_WITH_BYTES(table->remap, bytes, is_well = read_map(table, n, bytes, rows, numbers));
    } else {
        FX_WITH_BYTES(bags->indices, bytes,
                      is_well = read_indices(indices, n, bytes, m->rows, m, rows,
                                             wants_numbers ? numbers : NULL));
    }
    return is_well;
}

#endif
