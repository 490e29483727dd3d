/* rotate, unrotate and whiten. A warp takes a group.
 *
 *     JIT_MAP             an fx_tcq_map
 *     JIT_OUT_ALIGNMENT   the output's */
#include "ops/tcq/whiten.cuh"

FX_KERNEL tcq_transform(FX_ARGUMENT fx_tensor x, uint8_t *out, uint64_t *fault) {
    __shared__ vf32 room[FX_WARPS_PER_BLOCK][FX_TCQ_GROUP];
    const fx_group group = group_of_warp(x);
    if (group.row >= (uint64_t)x.rows) return;
    fx_quad v = read_group(x, group);
    if (JIT_MAP == FX_TCQ_ROTATE) rotate(v);
    if (JIT_MAP == FX_TCQ_UNROTATE) unrotate(v);
    if (JIT_MAP == FX_TCQ_WHITEN && !is_finite(whiten(v, room[fx_warp_in_block()]))) {
        fx_report_fault(fault, group.number * FX_TCQ_GROUP);
        v = same_four(as_f32(FX_QUIET_NAN));
    }
    store_quad(out + fx_thread() * sizeof v, v, 4, FX_float32, JIT_OUT_ALIGNMENT);
}
