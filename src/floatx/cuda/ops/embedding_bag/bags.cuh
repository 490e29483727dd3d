/* The bags of one table, whose numbers may all be wrong.
 *
 *     JIT_INDEX_BYTES, JIT_OFFSET_BYTES   4 or 8
 *     JIT_REMAP_BYTES                     the same, or 0 without a map */
#ifndef FLOATX_CUDA_BAGS_CUH
#define FLOATX_CUDA_BAGS_CUH

#include "lanes/warp.cuh"

struct fx_bags {
    const void *indices, *offsets, *remap;
    int64_t n_indices, n_offsets;
    int64_t n_named, n_rows; /* what indices must be below, and the entries of a map */
    int64_t first, batch;    /* this table's bags, among those of all */
};

enum { FX_PRUNED = -1, FX_NO_SUCH_ROW = -2 };

/* Where the table's bag of that number starts. */
FX_INLINE int64_t fx_bound(const fx_bags &bags, int64_t bag) {
    const int64_t i = bags.first + bag;
    return i < bags.n_offsets ? load_integer(bags.offsets, i, JIT_OFFSET_BYTES) : bags.n_indices;
}

FX_INLINE bool fx_are_in_order(const fx_bags &bags, int64_t first, int64_t end) {
    return 0 <= first && first <= end && end <= bags.n_indices;
}

/* The row that index i names, FX_PRUNED or FX_NO_SUCH_ROW. */
FX_INLINE int64_t fx_named_row(const fx_bags &bags, int64_t i) {
    const int64_t index = load_integer(bags.indices, i, JIT_INDEX_BYTES);
    if ((uint64_t)index >= (uint64_t)bags.n_named) return FX_NO_SUCH_ROW;
    if (!JIT_REMAP_BYTES) return index;
    const int64_t row = load_integer(bags.remap, index, JIT_REMAP_BYTES);
    return FX_PRUNED <= row && row < bags.n_rows ? row : (int64_t)FX_NO_SUCH_ROW;
}

#endif
