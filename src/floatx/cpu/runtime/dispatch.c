/* Chooses the ISA. */
#include "cpu.h"

static fx_isa forced_isa = FX_ISA_AUTO;

fx_isa fx_best_isa(const fx_cpu *cpu) {
    int isa = FX_ISA_COUNT - 1;
    while (isa > FX_ISA_SCALAR && !(cpu->isas >> isa & 1)) isa--;
    return (fx_isa)isa;
}

fx_isa fx_choose_decode_isa(const fx_cpu *cpu, fx_isa forced, fx_format format, fx_format dtype) {
    if (forced != FX_ISA_AUTO) return forced;
    if (cpu->fp8_to_bf16_prefers_avx2 && fx_has_trait(format, FX_FP8) && dtype == FX_bfloat16)
        return FX_ISA_AVX2;
    return fx_best_isa(cpu);
}

void fx_force_isa(fx_isa isa) { forced_isa = isa; }

fx_isa fx_active_isa(void) {
    return forced_isa == FX_ISA_AUTO ? fx_best_isa(&fx_host) : forced_isa;
}

fx_isa fx_active_decode_isa(fx_format format, fx_format dtype) {
    return fx_choose_decode_isa(&fx_host, forced_isa, format, dtype);
}
