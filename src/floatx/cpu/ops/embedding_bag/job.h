/* Pools rows of a table by bags. Each column of a bag starts at zero and takes
 * fmadd(decoded value, weight, sum) for its rows in order; only unweighted rowwise8 differs
 * (add_byte_group in stripes.c). The bits depend on neither the ISA nor on how the work is cut.
 */
#ifndef FLOATX_EMBEDDING_BAG_H
#define FLOATX_EMBEDDING_BAG_H

#include "tiles/tile.h"

typedef enum { FX_BAG_SUM, FX_BAG_MEAN, FX_BAG_MAX } fx_bag_mode;

/* Only `bounds` need be aligned. */
typedef struct {
    const fx_tensor *table; /* a matrix with at least one column */

    const uint8_t *indices;
    int index_bytes;        /* 4 or 8 */
    const uint8_t *weights; /* a float32 for each index, or NULL */
    const int64_t *bounds;  /* bag b has indices bounds[b] to bounds[b + 1] - 1 */
    int64_t n_indices, n_bags;
    int64_t padding; /* the row that is left out, or -1 */
    fx_bag_mode mode;

    uint8_t *out; /* contiguous float32, a row for each bag */
    bool fresh;   /* `out` has just been allocated, so a failure may leave anything in it */
} fx_bags;

/* Returns false if an index names no row, or `bounds` do not rise from 0 to `n_indices`. */
bool fx_embedding_bag(const fx_bags *bags, int threads);

/* The same, with where each bag starts in place of `bounds`, and if `has_last` where the last ends.
 * It also returns false if memory runs out. */
bool fx_embedding_bag_by_offsets(fx_bags bags, const uint8_t *offsets, int offset_bytes,
                                 bool has_last, int threads);

/* Entry i among int32 or int64 at any address. */
FX_INLINE int64_t fx_integer_at(const uint8_t *integers, int64_t i, int n_bytes) {
    int32_t narrow;
    int64_t wide;
    if (n_bytes == 4) return memcpy(&narrow, integers + 4 * i, 4), narrow;
    return memcpy(&wide, integers + 8 * i, 8), wide;
}

/* The kernel, for bags `first` to `end - 1`. With `check_only`, it writes nothing. */
typedef bool fx_bag_function(const fx_bags *bags, int64_t first, int64_t end, bool check_only);

#endif
