# Declarations of include/floatx, for _cpu.pyx.
from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t


cdef extern from "floatx/floatx.h" nogil:
    ctypedef int fx_format
    ctypedef int fx_isa
    enum:
        FX_FORMAT_COUNT
        FX_ISA_AUTO
        FX_MAX_AXES
        FX_MAX_SIDE

    ctypedef struct fx_format_info:
        const char *name
        const char *family
        int block_values, block_bytes, row_extra_bytes, gguf_type

    ctypedef struct fx_axis:
        int64_t size, stride, block, scale_stride

    ctypedef struct fx_operand:
        const uint8_t *data
        fx_format format
        bint single

    ctypedef struct fx_tensor:
        fx_format format
        const uint8_t *data
        int64_t rows, cols, run
        int n_axes
        fx_axis axes[FX_MAX_AXES]
        fx_operand scale, global_scale, zero_point, bias
        bint divide, global_divide
        const void *side[FX_MAX_SIDE]
        int64_t parameter[FX_MAX_SIDE]

    ctypedef struct fx_cpuid:
        char vendor[13]
        uint32_t leaf1_eax, leaf1_ecx, leaf7_ebx, leaf7_ecx
        uint64_t xcr0

    ctypedef struct fx_cpu:
        char vendor[13]
        int family, model
        unsigned isas
        bint dot_product, fp8_to_bf16_prefers_avx2

    ctypedef struct fx_decode_options:
        fx_format dtype
        bint round_operands, fresh
        int threads

    const fx_format_info *fx_formats
    fx_cpu fx_host

    void fx_init()
    fx_cpu fx_describe_x86(const fx_cpuid *cpuid)
    fx_isa fx_choose_decode_isa(const fx_cpu *cpu, fx_isa forced, fx_format format, fx_format dtype)
    void fx_force_isa(fx_isa isa)
    fx_isa fx_active_isa()
    fx_isa fx_active_decode_isa(fx_format format, fx_format dtype)

    void fx_decode(const fx_tensor *tensor, const int64_t *indices, int64_t n_rows, void *out,
                   fx_decode_options options)
