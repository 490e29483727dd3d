"""Checks a QArray's `data` against its format and shape."""

import math
import operator
from typing import Any

import numpy as np

from floatx._base.arrays import Array, has_contiguous_rows
from floatx._base.dtypes import FLOATS, FP8, dtype_name
from floatx._interop.arrays import as_array, contiguous, on_host
from floatx._registry.formats import Traits, find_format


def check_storage(data: Any, format: Any, shape: Any) -> tuple[Array, Traits, tuple[int, ...]]:
    """The data as an array whose last axis is one row, with its format and decoded shape."""
    array = as_array(data, "data")
    if format is None:
        if dtype_name(array.dtype) not in FP8:
            raise TypeError(f"data of dtype {array.dtype} needs a format; only FP8 names its own")
        format = dtype_name(array.dtype)
    found = find_format(format)
    if found.scales == "parts":
        raise ValueError(f"{found.name} is a layout of several arrays, which floatx.load builds")
    _check_dtype(array, found)

    if array is data and on_host(array):  # or its owner could change its shape under us
        array = array.view()

    if shape is None:
        if found.row_extra_bytes and not hasattr(data, "dtype"):
            raise ValueError(f"{found.name} stores something per row, so a buffer needs shape=")
        if array.ndim == 0 and found.cols(array.itemsize) == 1:
            return array, found, ()
        array = array.reshape(1) if array.ndim == 0 else array
        return array, found, (*array.shape[:-1], found.cols(array.shape[-1] * array.itemsize))

    shape = check_shape(shape)
    row_bytes = found.row_bytes(shape[-1] if shape else 1)
    needed = math.prod(shape[:-1]) * row_bytes
    if array.nbytes != needed:
        raise ValueError(f"{found.name} of shape {shape} takes {needed} bytes, not {array.nbytes}")
    stored = (*shape[:-1], row_bytes // array.itemsize) if shape else ()
    # A matrix with the right byte count but other rows is most likely a reversed GGUF shape.
    if array.ndim > 1 and array.shape[: len(shape) - 1] != shape[:-1]:
        raise ValueError(f"{found.name} of shape {shape} is stored as {stored}, not {array.shape}")
    rows = array.reshape(stored)
    if on_host(rows) and rows.size and not np.may_share_memory(rows, array):
        rows.flags.writeable = False  # set_rows would write to the copy, unseen
    return rows, found, shape


def check_shape(shape: Any) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, shape if np.iterable(shape) else (shape,)))
    except TypeError:
        raise TypeError(f"shape must be a tuple of integers, not {shape!r}") from None
    if any(size < 0 for size in sizes):
        raise ValueError(f"shape must have no negative size, not {sizes}")
    return sizes


def readable(array: Array) -> Array:
    """`array` with rows that kernels can read; a copy only if need be."""
    return array if has_contiguous_rows(array) else contiguous(array)


def _check_dtype(array: Array, format: Traits) -> None:
    """Data is raw bytes, or has the very dtype that the format names."""
    name = dtype_name(array.dtype)
    is_bytes = name == "uint8" or (name == "int8" and format.name != "uint8")
    if not is_bytes and name != format.kernel:
        own = f" or {format.kernel}" if format.kernel in (*FLOATS, "int8") else ""
        hint = "; it must hold two values to a byte" if name in ("float4_e2m1fn", "uint4") else ""
        raise TypeError(f"{format.name} data must be uint8{own}, not {array.dtype}{hint}")
