/* All but runtime/ and the verbs' plan.c is compiled once per ISA and names its exports
 * FX_KERNEL(name). The baseline code reaches them through a table:
 *
 *     FX_DISPATCH(fx_chunk_function, fx_decode_chunk);
 *     ... fx_decode_chunk[fx_active_isa()] ...
 *
 * That of an FX_DOT_KERNEL has a second index, fx_has_dot_product(isa). */
#ifndef FLOATX_DISPATCH_H
#define FLOATX_DISPATCH_H

#include "cpu.h"

#if defined(__x86_64__)
#define FX_DISPATCH(type, name)                                                \
    extern type name##_scalar, name##_avx2, name##_avx512;                     \
    static type *const name[FX_ISA_COUNT] = {[FX_ISA_SCALAR] = &name##_scalar, \
                                             [FX_ISA_AVX2] = &name##_avx2,     \
                                             [FX_ISA_AVX512] = &name##_avx512}
#define FX_DISPATCH_DOT(type, name)                                                            \
    extern type name##_scalar, name##_avx2, name##_avx2_dot, name##_avx512, name##_avx512_dot; \
    static type *const name[FX_ISA_COUNT][2] = {                                               \
        [FX_ISA_SCALAR] = {&name##_scalar},                                                    \
        [FX_ISA_AVX2] = {&name##_avx2, &name##_avx2_dot},                                      \
        [FX_ISA_AVX512] = {&name##_avx512, &name##_avx512_dot}}
#elif defined(__aarch64__)
#define FX_DISPATCH(type, name)                                                \
    extern type name##_scalar, name##_neon;                                    \
    static type *const name[FX_ISA_COUNT] = {[FX_ISA_SCALAR] = &name##_scalar, \
                                             [FX_ISA_NEON] = &name##_neon}
#define FX_DISPATCH_DOT(type, name)                                                 \
    extern type name##_scalar, name##_neon, name##_neon_dot;                        \
    static type *const name[FX_ISA_COUNT][2] = {[FX_ISA_SCALAR] = {&name##_scalar}, \
                                                [FX_ISA_NEON] = {&name##_neon, &name##_neon_dot}}
#else
#define FX_DISPATCH(type, name) \
    extern type name##_scalar;  \
    static type *const name[FX_ISA_COUNT] = {[FX_ISA_SCALAR] = &name##_scalar}
#define FX_DISPATCH_DOT(type, name) \
    extern type name##_scalar;      \
    static type *const name[FX_ISA_COUNT][2] = {[FX_ISA_SCALAR] = {&name##_scalar}}
#endif

#endif
