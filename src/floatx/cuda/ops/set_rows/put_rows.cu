/* Writes whole rows in place, for set_rows.
 *
 *     JIT_ALIGNMENT   how many bytes a thread moves: 1, 2 or 4 */
#include "floatx/api/tensor.h"
#include "tiles/places.cuh"

/* A row has out.cols bytes, in items that begin `item_stride` apart. `source` is contiguous. */
FX_KERNEL put_rows(FX_ARGUMENT fx_tensor out, uint64_t item_bytes, int64_t item_stride,
                   uint64_t n_rows, const uint8_t *source, FX_ARGUMENT fx_places places) {
    const uint64_t offset = fx_thread() * JIT_ALIGNMENT;
    const uint64_t number = offset / out.cols, byte = offset % out.cols;
    if (number >= n_rows) return;
    const fx_destination destination = fx_destination_of(places, number);
    if (!destination.is_written) return;
    uint8_t *to = (uint8_t *)fx_locate_row(&out, destination.row).data +
                  (int64_t)(byte / item_bytes) * item_stride + byte % item_bytes;
    if (JIT_ALIGNMENT == 4) *(uint32_t *)to = load_u32(source + offset);
    if (JIT_ALIGNMENT == 2) *(uint16_t *)to = (uint16_t)load_u16(source + offset);
    if (JIT_ALIGNMENT == 1) *to = source[offset];
}
