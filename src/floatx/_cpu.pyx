# cython: language_level=3, freethreading_compatible=True, auto_pickle=False
"""The CPU back end: buffers in, GIL released, C called. The verbs have checked the arguments."""

from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_Release, PyObject_GetBuffer
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport strncpy

from floatx cimport _capi as c

c.fx_init()

FORMATS = tuple([c.fx_formats[i] for i in range(c.FX_FORMAT_COUNT)])
ISAS = ("scalar", "neon", "avx2", "avx512")
MAX_AXES = c.FX_MAX_AXES

cdef dict FORMAT_IDS = {info["name"].decode(): i for i, info in enumerate(FORMATS)}


cdef uint8_t *address(array) except? NULL:
    """The first element of a NumPy array, valid while the array lives; NULL for None."""
    cdef Py_buffer view
    if array is None:
        return NULL
    # Without PyBUF_FORMAT, which ml_dtypes' arrays refuse.
    PyObject_GetBuffer(array, &view, PyBUF_STRIDES)
    cdef uint8_t *first = <uint8_t *>view.buf
    PyBuffer_Release(&view)
    return first


cdef int describe_operand(c.fx_operand *operand, array) except -1:
    if array is not None:
        operand.data = address(array)
        operand.format = FORMAT_IDS[array.dtype.type.__name__]
        operand.single = array.size == 1
    return 0


cdef class Tensor:
    """A Layout in the form that kernels take."""

    cdef c.fx_tensor c
    cdef readonly object layout

    def __cinit__(self, layout):
        if len(layout.axes) > c.FX_MAX_AXES:
            raise ValueError(f"{len(layout.axes)} axes, where the limit is {c.FX_MAX_AXES}")
        self.layout = layout
        self.c.format = FORMAT_IDS[layout.format]
        self.c.data = address(layout.data)
        self.c.rows, self.c.cols, self.c.run = layout.rows, layout.cols, layout.run
        self.c.n_axes = len(layout.axes)
        for i, (size, stride, block, scale_stride) in enumerate(layout.axes):
            self.c.axes[i] = c.fx_axis(size, stride, block, scale_stride)
        describe_operand(&self.c.scale, layout.scale)
        describe_operand(&self.c.global_scale, layout.global_scale)
        describe_operand(&self.c.zero_point, layout.zero_point)
        describe_operand(&self.c.bias, layout.bias)
        self.c.divide, self.c.global_divide = layout.divide, layout.global_divide
        for i, array in enumerate(layout.side[:c.FX_MAX_SIDE]):
            self.c.side[i] = address(array)
        for i, number in enumerate(layout.parameters[:c.FX_MAX_SIDE]):
            self.c.parameter[i] = number


def decode(Tensor tensor not None, indices, out, str dtype, bint round_operands, bint fresh,
           int threads):
    """Decodes the rows named by int64 `indices`, or all for None, into the contiguous `out`."""
    cdef const int64_t *rows = <const int64_t *>address(indices)
    cdef int64_t n_rows = tensor.c.rows if indices is None else indices.size
    cdef uint8_t *destination = address(out)
    cdef c.fx_decode_options options
    options.dtype, options.round_operands = FORMAT_IDS[dtype], round_operands
    options.fresh, options.threads = fresh, threads
    with nogil:
        c.fx_decode(&tensor.c, rows, n_rows, destination, options)


cdef c.fx_isa isa_id(name) except -2:
    return c.FX_ISA_AUTO if name is None else ISAS.index(name)


def host():
    return c.fx_host


def force_isa(name):
    cdef c.fx_isa isa = isa_id(name)
    if name is not None and not c.fx_host.isas >> isa & 1:
        raise ValueError(f"this CPU lacks {name}")
    c.fx_force_isa(isa)


def active_isa():
    return ISAS[c.fx_active_isa()]


def active_decode_isa(str format, str dtype):
    return ISAS[c.fx_active_decode_isa(FORMAT_IDS[format], FORMAT_IDS[dtype])]


def describe_x86(bytes vendor, leaf1_eax, leaf1_ecx, leaf7_ebx, xcr0):
    """What floatx would make of a CPU with these registers."""
    cdef c.fx_cpuid cpuid
    strncpy(cpuid.vendor, vendor[:12], sizeof(cpuid.vendor))
    cpuid.leaf1_eax, cpuid.leaf1_ecx, cpuid.xcr0 = leaf1_eax, leaf1_ecx, xcr0
    cpuid.leaf7_ebx, cpuid.leaf7_ecx = leaf7_ebx, 0
    return c.fx_describe_x86(&cpuid)


def choose_decode_isa(dict description, forced, str format, str dtype):
    """The ISA that would decode `format` to `dtype` on a CPU from describe_x86."""
    cdef c.fx_cpu cpu
    cpu.isas = description["isas"]
    cpu.fp8_to_bf16_prefers_avx2 = description["fp8_to_bf16_prefers_avx2"]
    return ISAS[c.fx_choose_decode_isa(&cpu, isa_id(forced), FORMAT_IDS[format], FORMAT_IDS[dtype])]


include "cpu/bindings/signals.pxi"
include "cpu/bindings/embedding_bag.pxi"
include "cpu/bindings/encode.pxi"
include "cpu/bindings/checkpoint.pxi"
include "cpu/bindings/linear.pxi"
include "cpu/bindings/rowwise.pxi"
include "cpu/bindings/tcq.pxi"
