# What the processor can do, and the choice of ISA.

cdef extern from "runtime/cpu.h" nogil:
    ctypedef int fx_isa
    enum:
        FX_ISA_AUTO

    ctypedef struct fx_cpuid:
        char vendor[13]
        uint32_t leaf1_eax, leaf1_ecx, leaf7_ebx, leaf7_ecx, leaf7_1_eax
        uint64_t xcr0

    ctypedef struct fx_cpu:
        char vendor[13]
        int family, model
        unsigned isas, dot_products
        bint fp8_to_bf16_prefers_avx2

    fx_cpu fx_host

    void fx_init()
    fx_cpu fx_describe_x86(const fx_cpuid *cpuid)
    fx_isa fx_choose_decode_isa(const fx_cpu *cpu, fx_isa forced, fx_format format, fx_format dtype)
    void fx_force_isa(fx_isa isa)
    fx_isa fx_active_isa()
    fx_isa fx_active_decode_isa(fx_format format, fx_format dtype)


fx_init()
ISAS = ("scalar", "neon", "avx2", "avx512")


cdef fx_isa isa_id(name) except -2:
    return FX_ISA_AUTO if name is None else ISAS.index(name)


def host():
    return fx_host


def force_isa(name):
    cdef fx_isa isa = isa_id(name)
    if name is not None and not fx_host.isas >> isa & 1:
        raise ValueError(f"this CPU lacks {name}")
    fx_force_isa(isa)


def active_isa():
    return ISAS[fx_active_isa()]


def active_decode_isa(str format, str dtype):
    return ISAS[fx_active_decode_isa(FORMAT_IDS[format], FORMAT_IDS[dtype])]


def describe_x86(bytes vendor, leaf1_eax, leaf1_ecx, leaf7_ebx, xcr0, leaf7_ecx=0, leaf7_1_eax=0):
    """What floatx would make of a CPU with these registers."""
    cdef fx_cpuid cpuid
    strncpy(cpuid.vendor, vendor[:12], sizeof(cpuid.vendor))
    cpuid.leaf1_eax, cpuid.leaf1_ecx, cpuid.xcr0 = leaf1_eax, leaf1_ecx, xcr0
    cpuid.leaf7_ebx, cpuid.leaf7_ecx, cpuid.leaf7_1_eax = leaf7_ebx, leaf7_ecx, leaf7_1_eax
    return fx_describe_x86(&cpuid)


def choose_decode_isa(dict description, forced, str format, str dtype):
    """The ISA that would decode `format` to `dtype` on a CPU from describe_x86."""
    cdef fx_cpu cpu
    cpu.isas = description["isas"]
    cpu.fp8_to_bf16_prefers_avx2 = description["fp8_to_bf16_prefers_avx2"]
    return ISAS[fx_choose_decode_isa(&cpu, isa_id(forced), FORMAT_IDS[format], FORMAT_IDS[dtype])]


def disable_dot_product():
    """For tests: makes this CPU act as one without VNNI or SDOT, until enable_dot_product."""
    fx_host.dot_products = 0


def enable_dot_product():
    fx_init()
