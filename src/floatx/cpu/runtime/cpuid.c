/* Finds out what the processor is and what it can do. */
#include "cpu.h"

#ifdef __x86_64__
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

enum {
    LEAF1_FMA = 1 << 12,
    LEAF1_OSXSAVE = 1 << 27,
    LEAF1_AVX = 1 << 28,
    LEAF1_F16C = 1 << 29,
    LEAF7_AVX2 = 1 << 5,
    LEAF7_VNNI = 1 << 11,  /* in ecx */
    LEAF7_1_VNNI = 1 << 4, /* in eax: AVX-VNNI */
    XCR0_YMM = 0x06,       /* the operating system saves XMM and YMM */
    XCR0_ZMM = 0xE0,       /* and the masks, and both parts of ZMM */
};
static const uint32_t LEAF7_AVX512 = 1u << 16 | 1u << 17 | 1u << 30 | 1u << 31; /* F, DQ, BW, VL */

static bool has_all(uint64_t bits, uint64_t wanted) { return (bits & wanted) == wanted; }

fx_cpu fx_describe_x86(const fx_cpuid *id) {
    fx_cpu cpu = {.isas = 1 << FX_ISA_SCALAR};
    memcpy(cpu.vendor, id->vendor, sizeof cpu.vendor);

    const int base_family = id->leaf1_eax >> 8 & 15;
    cpu.family = base_family + (base_family == 15 ? id->leaf1_eax >> 20 & 255 : 0);
    cpu.model = (id->leaf1_eax >> 4 & 15) | (id->leaf1_eax >> 12 & 0xF0);

    const bool avx2 = has_all(id->leaf1_ecx, LEAF1_OSXSAVE | LEAF1_AVX | LEAF1_FMA | LEAF1_F16C) &&
                      has_all(id->leaf7_ebx, LEAF7_AVX2) && has_all(id->xcr0, XCR0_YMM);
    const bool avx512 = avx2 && has_all(id->leaf7_ebx, LEAF7_AVX512) && has_all(id->xcr0, XCR0_ZMM);
    cpu.isas |= (unsigned)avx2 << FX_ISA_AVX2 | (unsigned)avx512 << FX_ISA_AVX512;
    cpu.dot_products = cpu.isas & (has_all(id->leaf7_1_eax, LEAF7_1_VNNI) << FX_ISA_AVX2 |
                                   has_all(id->leaf7_ecx, LEAF7_VNNI) << FX_ISA_AVX512);

    /* Zen 5 EPYC. Inherited from GPTQModel, whose wide gathers lost to its narrow ones there. Our
     * kernels have no gathers, and on that chip run at 13.6 G values/s with it and 16.5 without. */
    cpu.fp8_to_bf16_prefers_avx2 =
        avx512 && !strcmp(cpu.vendor, "AuthenticAMD") && cpu.family == 26 && cpu.model == 2;
    return cpu;
}

#ifdef __x86_64__

static fx_cpu detect(void) {
    fx_cpuid id = {0};
    unsigned unused, last_subleaf = 0, vendor[3] = {0};
    __get_cpuid(0, &unused, &vendor[0], &vendor[2], &vendor[1]);
    memcpy(id.vendor, vendor, sizeof vendor);
    __get_cpuid(1, &id.leaf1_eax, &unused, &id.leaf1_ecx, &unused);
    __get_cpuid_count(7, 0, &last_subleaf, &id.leaf7_ebx, &id.leaf7_ecx, &unused);
    if (last_subleaf) __get_cpuid_count(7, 1, &id.leaf7_1_eax, &unused, &unused, &unused);
    if (id.leaf1_ecx & LEAF1_OSXSAVE) {
        uint32_t low, high;
        __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
        id.xcr0 = (uint64_t)high << 32 | low;
    }
    return fx_describe_x86(&id);
}

#elif defined(__aarch64__)

static fx_cpu detect(void) {
    fx_cpu cpu = {.vendor = "aarch64", .isas = 1 << FX_ISA_SCALAR | 1 << FX_ISA_NEON};
#if defined(__ARM_FEATURE_DOTPROD) /* the baseline on macOS */
    cpu.dot_products = 1 << FX_ISA_NEON;
#elif defined(__linux__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) cpu.dot_products = 1 << FX_ISA_NEON;
#endif
    return cpu;
}

#else

static fx_cpu detect(void) { return (fx_cpu){.vendor = "unknown", .isas = 1 << FX_ISA_SCALAR}; }

#endif

fx_cpu fx_host;

void fx_init(void) { fx_host = detect(); }
