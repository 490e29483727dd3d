/* Copies tokens among a cache's exact ones. A value that is not finite is a fault.
 *
 *     JIT_DTYPE   the cache's, which holds the tokens' values exactly */
#include "tiles/reader.cuh"

FX_KERNEL put_tokens(FX_ARGUMENT fx_tensor tokens, FX_ARGUMENT fx_tensor room, uint64_t *fault) {
    const fx_share mine = fx_my_share(tokens.cols, 4, 1);
    if (mine.row >= (uint64_t)tokens.rows) return;
    const fx_quad x = fx_read_at(tokens, mine.row, mine.col);
    FOR_QUAD(j)
        if (!is_finite(x[j])) fx_report_fault(fault, 0);
    uint8_t *row = (uint8_t *)fx_locate_row(&room, mine.row).data;
    store_quad(row + mine.col * fx_dtype_bytes(JIT_DTYPE), x, 4, JIT_DTYPE, 16);
}
