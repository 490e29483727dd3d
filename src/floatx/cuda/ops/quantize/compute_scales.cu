/* Turns maxima into scales and factors, by a recipe (floatx/recipes.h).
 *
 *     JIT_RULE      an fx_scale_rule
 *     JIT_ELEMENT   the format of the codes
 *     JIT_DTYPE     that of the rule's scales */
#include "lanes/warp.cuh"

#include "floatx/encode/recipes.h"

FX_KERNEL compute_scales(float *maxima, uint64_t n, const float *global_scale, uint8_t *scales) {
    const uint64_t i = fx_thread();
    if (i >= n) return;
    const fx_block_scale scale =
        block_scale((fx_scale_rule)JIT_RULE, maxima[i], (fx_format)JIT_ELEMENT,
                    global_scale ? *global_scale : 1.0f);
    maxima[i] = scale.factor.raw;
    if (JIT_DTYPE == FX_float32)
        ((vu32 *)scales)[i] = as_u32(scale.stored);
    else if (JIT_DTYPE == FX_bfloat16)
        ((uint16_t *)scales)[i] = (uint16_t)(as_u32(scale.stored) >> 16);
    else
        scales[i] = (uint8_t)element_code(scale.stored, (fx_format)JIT_DTYPE, true);
}
