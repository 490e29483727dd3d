# cython: language_level=3, freethreading_compatible=True, auto_pickle=False
"""The CPU back end (_base/backend.py): buffers in, GIL released, C called.

Looking for faults costs nothing here, so it is done whatever `check` says.
"""

from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_Release, PyObject_GetBuffer
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.tuple cimport PyTuple_GetItem, PyTuple_GetSlice, PyTuple_Size
from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t, uintptr_t
from libc.string cimport memset, strncpy

import numpy as np

from floatx._base.backend import MAXIMA, TCQ_MAPS, Fault
from floatx._registry.formats import FORMAT_IDS, SCALE_RULES, takes_int8


cdef extern from "runtime/fault.h":
    int64_t FX_NO_FAULT, FX_NO_MEMORY


cdef int raise_if_fault(int64_t fault) except -1:
    if fault == FX_NO_MEMORY:
        raise MemoryError
    if fault != FX_NO_FAULT:
        raise Fault(fault)
    return 0


include "cpu/tiles/binding.pxi"
include "cpu/runtime/binding.pxi"
include "cpu/runtime/signals.pxi"
include "cpu/ops/attention/binding.pxi"
include "cpu/ops/decode/binding.pxi"
include "cpu/ops/embedding_bag/binding.pxi"
include "cpu/ops/linear/binding.pxi"
include "cpu/ops/quantize/binding.pxi"
include "cpu/ops/quantize/feedback/binding.pxi"
include "cpu/ops/tcq/binding.pxi"
