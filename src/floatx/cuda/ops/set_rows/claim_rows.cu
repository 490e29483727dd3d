/* In two passes, gives each row that is mentioned the number of its last mention. No other entry of
 * `claims` is touched, so the cost is that of the mentions. */
#include "tiles/places.cuh"

FX_KERNEL claim_rows(FX_ARGUMENT fx_places places, uint64_t n, uint64_t *claims,
                     int64_t is_cleared) {
    const int64_t row = fx_thread() < n ? fx_named_row(places, fx_thread()) : -1;
    if (row < 0) return;
    if (is_cleared)
        atomicMax(claims + row, fx_thread());
    else
        claims[row] = 0;
}
