"""CuPy, as the verbs use it in place of NumPy.

CuPy can hold an array of an FP8 dtype, or a misaligned one, but cannot make or copy it. Its casts
flush subnormals, and its products may be rounded to TF32. The functions here make up for that, and
all other names are CuPy's own.
"""

import math
from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np

from floatx._base.arrays import Array
from floatx._base.dtypes import dtype_name

from .launch import address

_CUBLAS_TYPES = {"float32": 0, "bfloat16": 14}  # cudaDataType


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


def concatenate(arrays: Sequence[Array], axis: int) -> Array:
    """Of one dtype."""
    bits = [array.view(_bits_dtype(array.dtype)) for array in arrays]
    return cupy.concatenate(bits, axis).view(arrays[0].dtype)


def multiplies_bfloat16() -> bool:
    return int(cupy.cuda.Device().compute_capability) >= 80


def matmul(a: Array, b: Array, out: Array) -> None:
    """Sums in float32, whatever CUPY_TF32 says. `a` and `b.T` are contiguous, and both float32 or
    both bfloat16. The rows of the float32 `out` are contiguous."""
    from cupy.cuda import cublas  # loads the library

    (m, k), n, kind = a.shape, b.shape[1], _CUBLAS_TYPES[dtype_name(a.dtype)]
    one, zero = np.ones(1, np.float32), np.zeros(1, np.float32)
    # By columns, as cuBLAS sees memory, this is out.T = b.T @ a.T.
    cublas.gemmEx(
        *(cupy.cuda.get_cublas_handle(), cublas.CUBLAS_OP_T, cublas.CUBLAS_OP_N, n, m, k),
        *(one.ctypes.data, address(b), kind, k, address(a), kind, k, zero.ctypes.data),
        *(address(out), _CUBLAS_TYPES["float32"], max(out.strides[0] // out.itemsize, n)),
        *(cublas.CUBLAS_COMPUTE_32F, cublas.CUBLAS_GEMM_DEFAULT),
    )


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
