"""A stand-in for as much of CuPy as floatx uses, on host memory.

It is no more lenient than CuPy: see _array.py. test_stand_in.py holds it against the real one.
"""

import mmap

import numpy as np

from . import cuda
from ._array import computed, ndarray, require_known_dtype, wrapped
from ._module import RawModule

__all__ = ["RawModule", "cuda", "ndarray"]

IS_EMULATED = True


def empty(shape, dtype=float):
    require_known_dtype(dtype)
    array = np.empty(shape, dtype)
    array.reshape(-1).view(np.uint8)[:] = 0xA5
    return wrapped(array)


def zeros(shape, dtype=float):
    require_known_dtype(dtype)
    n_bytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
    if n_bytes < 1 << 30:
        return wrapped(np.zeros(shape, dtype))
    # AddressSanitizer would touch a byte for every eight.
    return wrapped(np.frombuffer(mmap.mmap(-1, n_bytes), dtype).reshape(shape))


def ones(shape, dtype=float):
    return full(shape, 1, dtype)


def full(shape, fill_value, dtype=None):
    return computed(np.full, shape, fill_value, dtype)


def arange(start, stop=None, step=1, dtype=None):
    return computed(np.arange, start, stop, step, dtype=dtype)


def asarray(a, dtype=None):
    if isinstance(a, ndarray):
        return a if dtype is None else a.astype(dtype, copy=False)
    cuda.synchronising("a copy from the host")
    cuda.enqueue()
    array = np.array(a, dtype)
    cuda.state.log.append(("pinned", array.nbytes))
    require_known_dtype(array.dtype)
    return wrapped(array)


def ascontiguousarray(a):
    return a if a.flags.c_contiguous else a.copy()


def zeros_like(a):
    return zeros(a.shape, a.dtype)


def argwhere(a):
    cuda.synchronising("argwhere")
    return computed(np.argwhere, a)


def where(condition, x, y):
    return computed(np.where, condition, x, y)


def isfinite(x):
    return computed(np.isfinite, x)


def isinf(x):
    return computed(np.isinf, x)


def flatnonzero(a):
    cuda.synchronising("flatnonzero")
    return computed(np.flatnonzero, a)


def concatenate(tup, axis=0):
    return computed(np.concatenate, tuple(tup), axis=axis)


def take_along_axis(a, indices, axis):
    return computed(np.take_along_axis, a, indices, axis=axis)


def broadcast_to(array, shape):
    return wrapped(np.broadcast_to(array._host, shape), array._memory)
