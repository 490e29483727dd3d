/* How the threads of a job agree on the first value that they could not take. */
#ifndef FLOATX_FAULT_H
#define FLOATX_FAULT_H

#include <stdatomic.h>

#include "floatx/base.h"

/* A position among the source's values, in C order. After a fault, the output is meaningless. */
typedef _Atomic int64_t fx_fault;
#define FX_NO_FAULT INT64_MAX
#define FX_NO_MEMORY (-1) /* in place of a position */

FX_INLINE void fx_report_fault(fx_fault *fault, int64_t position) {
    int64_t seen = *fault;
    while (position < seen && !atomic_compare_exchange_weak(fault, &seen, position)) {
    }
}

#endif
