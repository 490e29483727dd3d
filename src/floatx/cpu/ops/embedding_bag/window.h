/* Bags are pooled a window of indices at a time. window.c fills the window, and so deals with
 * tables, checks, weights, dropped rows and means. stripes.c or tiles.c then adds up its
 * rows, and so deals with formats and widths. */
#ifndef FLOATX_BAG_WINDOW_H
#define FLOATX_BAG_WINDOW_H

#include "job.h"
#include "simd/prefetch.h"
#include "tiles/reader.h"
#include "tiles/writer.h"

enum {
    FX_WINDOW = 512,       /* the most rows, and the most bags */
    FX_STRIPE_VECTORS = 8, /* the most sums that stay in registers */
    FX_WINDOW_AHEAD = 72,  /* further rows, which are only for prefetching */
    FX_NEAR_AHEAD = 16,    /* as many of those as a table needs that is not far */
};

/* Where a table's rows are likely to be: in the second-level cache, in any, or in memory. */
typedef enum { FX_CLOSE, FX_NEAR, FX_FAR } fx_distance;

typedef struct {
    const fx_tensor *matrix;
    /* A whole vector can be loaded from each row, even from a narrower one. */
    const uint8_t *rows[FX_WINDOW + FX_WINDOW_AHEAD];
    int64_t numbers[FX_WINDOW + FX_WINDOW_AHEAD]; /* not for stripes whose scales are in the rows */
    float weights[FX_WINDOW];
    int ends[FX_WINDOW]; /* of each bag, among `rows` */
    int n_bags;
    uint8_t *out; /* the first bag's row */
    bool resumes; /* the first bag began in an earlier window, and `out` has its result so far */
    fx_distance distance;
    const uint8_t *next_indices; /* the next window's, for prefetching */
} fx_bag_window;

/* Both write each bag's weighted sum, or its maximum, which for an empty one is minus infinity. The
 * first needs fx_has_stripes, and may change `rows`. */
#define fx_has_stripes FX_KERNEL(fx_has_stripes)
#define fx_pool_stripes FX_KERNEL(fx_pool_stripes)
#define fx_pool_tiles FX_KERNEL(fx_pool_tiles)
bool fx_has_stripes(const fx_tensor *matrix);
void fx_pool_stripes(const fx_bags *bags, fx_bag_window *window);
void fx_pool_tiles(const fx_bags *bags, const fx_bag_window *window, fx_reader *reader);

FX_INLINE vf32 start_value(bool is_max) { return splat(is_max ? -__builtin_inff() : 0.0f); }

/* On every ISA, `maximum` keeps a NaN that is its second argument. */
FX_INLINE vf32 pool(vf32 so_far, vf32 x, float weight, bool is_max) {
    return is_max ? choose(is_nan(x), x, maximum(x, so_far)) : fmadd(x, splat(weight), so_far);
}

/* Where the table is in the caches, a longer prefetch only crowds the first level. */
FX_INLINE int near_rows_ahead(int row_bytes) {
    return FX_MIN(2560 / (row_bytes + FX_LINE), FX_NEAR_AHEAD);
}

FX_INLINE int rows_ahead(const fx_bag_window *window) {
    return window->distance == FX_FAR ? FX_WINDOW_AHEAD : FX_NEAR_AHEAD;
}

#endif
