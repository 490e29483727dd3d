/* Kernels need IEEE arithmetic: round to nearest, subnormals kept, no traps. The caller's thread
 * may be in any mode (torch.set_flush_denormal, a library built with -ffast-math). */
#ifndef FLOATX_FLOAT_MODE_H
#define FLOATX_FLOAT_MODE_H

#include "floatx/base.h"

#if defined(__x86_64__)

typedef uint32_t fx_float_mode;

FX_INLINE void fx_set_float_mode(fx_float_mode mode) { __builtin_ia32_ldmxcsr(mode); }
FX_INLINE fx_float_mode fx_enter_ieee_mode(void) {
    const fx_float_mode old = __builtin_ia32_stmxcsr();
    fx_set_float_mode(0x1F80); /* every exception masked, nothing else set */
    return old;
}

#elif defined(__aarch64__)

typedef uint64_t fx_float_mode;

FX_INLINE void fx_set_float_mode(fx_float_mode mode) {
    __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory");
}
FX_INLINE fx_float_mode fx_enter_ieee_mode(void) {
    fx_float_mode old;
    __asm__ volatile("mrs %0, fpcr" : "=r"(old));
    fx_set_float_mode(0);
    return old;
}

#else
#include <fenv.h>

typedef fenv_t fx_float_mode;

FX_INLINE void fx_set_float_mode(fx_float_mode mode) { fesetenv(&mode); }
FX_INLINE fx_float_mode fx_enter_ieee_mode(void) {
    fx_float_mode old;
    fegetenv(&old);
    fesetenv(FE_DFL_ENV);
    return old;
}

#endif
#endif
