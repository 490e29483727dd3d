/* Pools rows of one table, or of many, by bags. Each column of a bag starts at zero and takes
 * fmadd(decoded value, weight, sum) for its rows in order; only unweighted fused rows of 8 bits
 * differ (add_byte_group in stripes.c). The bits depend on neither the ISA nor on how the work is
 * cut. */
#ifndef FLOATX_EMBEDDING_BAG_H
#define FLOATX_EMBEDDING_BAG_H

#include "tiles/tile.h"

typedef enum { FX_BAG_SUM, FX_BAG_MEAN, FX_BAG_MAX } fx_bag_mode;

/* Contiguous int32 or int64, at any address. */
typedef struct {
    const uint8_t *data;
    int64_t size;
    int bytes; /* of each, or 0 if there is no such array */
} fx_integers;

typedef struct {
    const fx_tensor *matrix;
    fx_integers remap; /* the row that each index names, or -1 for one that was pruned */
    int64_t column;    /* the first of its own in the output */
} fx_table;

/* Each table has `batch` bags, which are numbered table after table. */
typedef struct {
    const fx_table *tables;
    int64_t n_tables, batch;

    fx_integers indices;
    fx_integers offsets;    /* where each bag starts, and perhaps where the last ends */
    const uint8_t *weights; /* a float32 for each index, or NULL */
    int64_t padding;        /* the row that is left out, or -1. Not with `remap`. */
    fx_bag_mode mode;

    uint8_t *out; /* contiguous float32, `batch` rows of `cols` */
    int64_t cols;
    bool fresh; /* `out` has just been allocated, so a failure may leave anything in it */
} fx_bags;

/* It returns a fault (runtime/fault.h), at position 0, if an index or an entry of a map names no
 * row, or if the offsets do not rise from 0 to the number of indices. */
int64_t fx_embedding_bag(const fx_bags *bags, int threads);

/* The kernel, for bags `first` to `end - 1`, of which b has indices bounds[b] to bounds[b + 1] - 1.
 * With `check_only`, it writes nothing. It returns whether all was well. */
typedef bool fx_bag_function(const fx_bags *bags, const int64_t *bounds, int64_t first, int64_t end,
                             bool check_only);

FX_INLINE int64_t fx_integer_at(const uint8_t *integers, int64_t i, int n_bytes) {
    int32_t narrow;
    int64_t wide;
    if (n_bytes == 4) return memcpy(&narrow, integers + 4 * i, 4), narrow;
    return memcpy(&wide, integers + 8 * i, 8), wide;
}

/* Compiles `statement` for each width of integers, with the constant `name` for it. */
#define FX_WITH_BYTES(integers, name, statement) \
    do {                                         \
        if ((integers).bytes == 4) {             \
            const int name = 4;                  \
            statement;                           \
        } else {                                 \
            const int name = 8;                  \
            statement;                           \
        }                                        \
    } while (0)

#endif
