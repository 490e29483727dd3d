/* Turns maxima into scales and factors, by a recipe (floatx/encode/recipes.h).
 *
 *     JIT_RULE      an fx_scale_rule
 *     JIT_ELEMENT   the format of the codes
 *     JIT_DTYPE     that of the rule's scales */
#include "lanes/warp.cuh"

#include "ops/quantize/stores.cuh"

FX_KERNEL compute_scales(float *maxima, uint64_t n, const float *global_scale, uint8_t *scales) {
    const uint64_t i = fx_thread();
    if (i >= n) return;
    const fx_block_scale scale =
        block_scale((fx_scale_rule)JIT_RULE, maxima[i], (fx_format)JIT_ELEMENT,
                    global_scale ? *global_scale : 1.0f);
    maxima[i] = scale.factor.raw;
    store_scale(scales, i, scale.stored, JIT_DTYPE);
}
