/* Checks indices, and turns them into row numbers that count over all heads. */
#include "tiles/places.cuh"

FX_KERNEL find_rows(FX_ARGUMENT fx_places places, uint64_t n, int64_t *rows) {
    if (fx_thread() < n) rows[fx_thread()] = fx_named_row(places, fx_thread());
}
