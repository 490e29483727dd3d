"""What holds for an array on either device."""

from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, Any]
"""NumPy's, or on a GPU CuPy's."""
Shape: TypeAlias = tuple[int, ...]


def native(array: Array) -> Array:
    """`array` in this machine's byte order; a copy only if need be."""
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def has_contiguous_rows(array: Array) -> bool:
    """Whether kernels can read `array` where it lies."""
    in_order = array.ndim == 0 or array.shape[-1] < 2 or array.strides[-1] == array.itemsize
    return in_order and array.dtype.isnative
