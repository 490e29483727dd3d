/* Three passes turn all but the last mention of each row into -1, so that no two writes race.
 * `claims` has an entry for each row, but only those that are mentioned are ever touched. */
#include "lanes/warp.cuh"

enum { CLEAR_CLAIMS, CLAIM_ROWS, DROP_LOSERS };

FX_KERNEL keep_last_mentions(int64_t *rows, uint64_t n, uint64_t *claims, uint64_t n_claims,
                             int64_t pass) {
    const uint64_t i = fx_thread();
    if (i >= n || (uint64_t)rows[i] >= n_claims) return;
    uint64_t *claim = claims + rows[i];
    if (pass == CLEAR_CLAIMS) *claim = 0;
    if (pass == CLAIM_ROWS) atomicMax(claim, i);
    if (pass == DROP_LOSERS && *claim != i) rows[i] = -1;
}
