/* Chooses the ISA. */
#include "floatx/cpu.h"

static fx_isa forced_isa = FX_ISA_AUTO;

fx_isa fx_best_isa(const fx_cpu *cpu) {
    int isa = FX_ISA_COUNT - 1;
    while (isa > FX_ISA_SCALAR && !(cpu->isas >> isa & 1)) isa--;
    return (fx_isa)isa;
}

static bool is_fp8(fx_format format) {
    return format == FX_float8_e4m3fn || format == FX_float8_e5m2 || format == FX_float8_e4m3fnuz ||
           format == FX_float8_e5m2fnuz || format == FX_float8_e8m0fnu;
}

fx_isa fx_choose_decode_isa(const fx_cpu *cpu, fx_isa forced, fx_format format, fx_format dtype) {
    if (forced != FX_ISA_AUTO) return forced;
    if (cpu->fp8_to_bf16_prefers_avx2 && is_fp8(format) && dtype == FX_bfloat16) return FX_ISA_AVX2;
    return fx_best_isa(cpu);
}

void fx_force_isa(fx_isa isa) { forced_isa = isa; }

fx_isa fx_active_isa(void) {
    return forced_isa == FX_ISA_AUTO ? fx_best_isa(&fx_host) : forced_isa;
}

fx_isa fx_active_decode_isa(fx_format format, fx_format dtype) {
    return fx_choose_decode_isa(&fx_host, forced_isa, format, dtype);
}
