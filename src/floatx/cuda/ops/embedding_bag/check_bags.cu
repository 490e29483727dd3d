/* Looks for a bad offset, index or entry of a map, with a warp for each bag, and at least one. */
#include "ops/embedding_bag/bags.cuh"

FX_KERNEL check_bags(FX_ARGUMENT fx_bags bags, int64_t is_last_table, uint64_t *fault) {
    const int64_t bag = fx_warp();
    bool is_good = (bags.first || fx_bound(bags, 0) == 0) &&
                   (!is_last_table || fx_bound(bags, bags.batch) == bags.n_indices);
    if (bag < bags.batch) {
        const int64_t first = fx_bound(bags, bag), end = fx_bound(bags, bag + 1);
        is_good &= fx_are_in_order(bags, first, end);
        for (int64_t i = is_good ? first + fx_lane() : end; is_good && i < end; i += FX_WARP)
            is_good = fx_named_row(bags, i) != FX_NO_SUCH_ROW;
    }
    if (!is_good) fx_report_fault(fault, 0);
}
