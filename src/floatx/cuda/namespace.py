"""CuPy, as the verbs use it in place of NumPy.

CuPy can hold an array of an FP8 dtype, or a misaligned one, but cannot make or copy it. Its casts
flush subnormals, and its products may be rounded to TF32. The functions here make up for that, and
all other names are CuPy's own.
"""

import math
from typing import Any

import cupy
import numpy as np

from floatx._base.arrays import Array

from .launch import address


def __getattr__(name: str) -> Any:
    return getattr(cupy, name)


def empty(shape: Any, dtype: Any) -> Array:
    return cupy.empty(shape, _bits_dtype(dtype)).view(dtype)


def zeros(shape: Any, dtype: Any) -> Array:
    return cupy.zeros(shape, _bits_dtype(dtype)).view(dtype)


def is_aligned(array: Array) -> bool:
    return _alignment(array) == array.itemsize


def aligned(array: Array) -> Array:
    """`array` as CuPy's own kernels can read it; a copy only if need be."""
    return array if is_aligned(array) else copy(array)


def contiguous(array: Array) -> Array:
    """`array` aligned and in C order; a copy only if need be."""
    return aligned(array) if array.flags.c_contiguous else copy(array)


def copy(array: Array) -> Array:
    """In C order."""
    result = empty(array.shape, array.dtype)
    copyto(result, array)
    return result


def copyto(destination: Array, source: Array) -> None:
    """Of arrays with one shape and one dtype."""
    word = f"u{min(_alignment(destination), _alignment(source))}"
    destination[..., None].view(word)[...] = source[..., None].view(word)


def gather(array: Array, index: tuple[Any, ...]) -> Array:
    """`array[index]`, where the index holds arrays."""
    return aligned(array).view(_bits_dtype(array.dtype))[index].view(array.dtype)


def matmul(a: Array, b: Array, out: Array) -> None:
    """Of float32 matrices, by SGEMM. CuPy's own keeps 11 bits of each where CUPY_TF32 is set."""
    from cupy import cublas  # loads the library

    product = out if out.flags.c_contiguous else empty(out.shape, out.dtype)
    cublas.gemm("N", "N", a, b, out=product)
    if product is not out:
        copyto(out, product)


def may_share_memory(a: Array, b: Array) -> bool:
    """CuPy's own says no for two arrays that came separately from another library."""
    (a_start, a_end), (b_start, b_end) = bounds(a), bounds(b)
    return bool(a.size and b.size) and a_start < b_end and b_start < a_end


def bounds(array: Array) -> tuple[int, int]:
    """The addresses of the lowest byte, and of that after the highest."""
    start = end = address(array)
    for size, stride in zip(array.shape, array.strides, strict=True):
        reach = (size - 1) * stride
        start, end = start + min(reach, 0), end + max(reach, 0)
    return start, end + array.itemsize


def widened(narrow: Array) -> Array:
    """Float32 as float64. A subnormal is built from its bits."""
    bits, step = narrow.view(np.int32), np.float64(2.0**-149)
    tiny = (bits & 0x7FFFFF).astype(np.float64) * cupy.where(bits < 0, -step, step)
    return cupy.where(bits & 0x7F800000 == 0, tiny, narrow.astype(np.float64))


def _alignment(array: Array) -> int:
    return math.gcd(array.itemsize, address(array), *array.strides)


def _bits_dtype(dtype: Any) -> str:
    return f"u{np.dtype(dtype).itemsize}"
