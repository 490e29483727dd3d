/* What the processor can do, and which kernels follow from that. */
#ifndef FLOATX_CPU_H
#define FLOATX_CPU_H

#include "floatx/base.h"
#include "floatx/formats.h"

/* In rising order of preference. */
typedef enum {
    FX_ISA_AUTO = -1,
    FX_ISA_SCALAR,
    FX_ISA_NEON,
    FX_ISA_AVX2,   /* with F16C and FMA */
    FX_ISA_AVX512, /* F, BW, DQ and VL */
    FX_ISA_COUNT
} fx_isa;

/* The registers of cpuid and xgetbv that matter here. */
typedef struct {
    char vendor[13];
    uint32_t leaf1_eax, leaf1_ecx, leaf7_ebx, leaf7_ecx, leaf7_1_eax;
    uint64_t xcr0;
} fx_cpuid;

typedef struct {
    char vendor[13];
    int family, model;
    unsigned isas;         /* bit i: ISA i is there, and the operating system saves its registers */
    unsigned dot_products; /* bit i: with its byte dot product: AVX-VNNI, AVX512-VNNI or SDOT */
    bool fp8_to_bf16_prefers_avx2;
} fx_cpu;

/* Pure functions, so that any machine can test the decisions made for any other. */
fx_cpu fx_describe_x86(const fx_cpuid *cpuid);
fx_isa fx_best_isa(const fx_cpu *cpu);
fx_isa fx_choose_decode_isa(const fx_cpu *cpu, fx_isa forced, fx_format format, fx_format dtype);

/* The processor that we run on. fx_init fills it in, before any other call. */
extern fx_cpu fx_host;
void fx_init(void);

/* Makes every kernel use one ISA, which the host must have, whatever the quirks. */
void fx_force_isa(fx_isa isa);
fx_isa fx_active_isa(void);
static inline bool fx_has_dot_product(fx_isa isa) { return fx_host.dot_products >> isa & 1; }
fx_isa fx_active_decode_isa(fx_format format, fx_format dtype);

#endif
