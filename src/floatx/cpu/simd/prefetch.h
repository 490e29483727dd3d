/* Asks for a cache line early. */
#ifndef FLOATX_PREFETCH_H
#define FLOATX_PREFETCH_H

#include "floatx/base.h"

/* The address need not be valid. Far lines are asked only into the second-level cache, which can
 * wait for many more of them at once than the first: on Zen 4, scattered rows come twice as fast.
 */
FX_INLINE void prefetch(const void *p, int64_t offset, bool is_far) {
    const void *address = (const void *)((uintptr_t)p + offset);
    if (is_far)
        __builtin_prefetch(address, 0, 2);
    else
        __builtin_prefetch(address);
}

#endif
