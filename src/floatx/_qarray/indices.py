"""Checks row indices, and the keys of views."""

import math
import operator
from typing import Any

import numpy as np

from floatx._base.arrays import Array, Shape
from floatx._base.backend import Fault, Handle
from floatx._interop.arrays import as_array, contiguous, cuda, on_host
from floatx._interop.devices import beside, namespace_of

_KERNEL_DTYPES = (np.dtype(np.int64), np.dtype(np.int32))


def as_integers(data: Array, value: Any, name: str) -> Array:
    """The argument `name` as an array of any integer dtype, on the same device as `data`."""
    array = as_array(value, name)
    if type(array) is type(data) is np.ndarray and array.dtype.kind == "i":
        return array
    if array.size == 0 and isinstance(value, (list, tuple, range)):
        array = array.astype(np.int64)
    if array.dtype.kind not in "iu":
        raise TypeError(f"{name} must be integers of at most 64 bits, not {array.dtype}")
    array = beside(data, array, name, value)
    return array if on_host(array) else contiguous(array)


def check_range(indices: Array, n_rows: int, name: str = "indices", things: str = "rows") -> None:
    """Raises IndexError for the first index that names no row. Negative ones do not wrap."""
    if not indices.size:
        return
    # For the few indices of one token, Python is quicker than NumPy's reductions.
    few = indices.ravel().tolist() if indices.size <= 16 else (indices.min(), indices.max())
    if int(min(few)) < 0 or int(max(few)) >= n_rows:
        first = int(((indices < 0) | (indices >= n_rows)).argmax())
        position = ", ".join(map(str, np.unravel_index(first, indices.shape))) or "()"
        raise IndexError(
            f"{name}[{position}] is {int(indices.reshape(-1)[first])}, "
            f"out of range for {n_rows} {things}"
        )


def kernel_integers(array: Array) -> Array:
    """Contiguous int32 or int64. A huge uint64 becomes negative, and so stays out of range."""
    if array.dtype in _KERNEL_DTYPES and array.flags.c_contiguous:
        return array
    return array.astype(np.int64, order="C")


def check_indices(data: Array, shape: Shape, indices: Any) -> tuple[Array, Shape]:
    """Indices along axis -2, and their shape once broadcast against the leading axes.

    On the CPU they are then int64 and in range. On a GPU, kernels see to that.
    """
    if len(shape) < 2:
        raise ValueError(f"rows need at least two axes, and the shape is {shape}")
    rows, leading = as_integers(data, indices, "indices"), shape[:-2]
    if on_host(data):
        check_range(rows, shape[-2])
        rows = rows.astype(np.int64, order="C")
    if not leading:
        return rows, rows.shape
    if rows.ndim == 0:
        raise ValueError(f"indices for shape {shape} need an axis, as in [..., n]")
    if rows.ndim > 1:
        try:
            leading = np.broadcast_shapes(leading, rows.shape[:-1])
        except ValueError:
            raise ValueError(
                f"indices of shape {rows.shape} do not broadcast against the leading axes {leading}"
            ) from None
    return rows, (*leading, rows.shape[-1])


def counted_over_leading_axes(rows: Array, shape: tuple[int, ...]) -> Array:
    """Indices along axis -2 as row numbers that count over all axes but the last.

    On a GPU they may be unchecked. One that is out of range stays so.
    """
    if len(shape) == 2:
        return rows
    xp, leading = namespace_of(rows), shape[:-2]
    first_rows = xp.arange(math.prod(leading), dtype=np.int64).reshape(*leading, 1) * shape[-2]
    counted = first_rows + rows
    if xp is not np:
        counted = xp.where(rows.view(np.uint64) < shape[-2], counted, -1)
    return xp.ascontiguousarray(counted)


def leading_positions(data: Array, shape: tuple[int, ...], end: int) -> list[Array]:
    """The positions along each axis before `end`, shaped to broadcast against `shape[:-1]`."""
    arange, rank = namespace_of(data).arange, len(shape)
    return [arange(n).reshape(-1, *(1,) * (rank - 2 - a)) for a, n in enumerate(shape[:end])]


def places_of(indices: Array, shape: Shape) -> Handle:
    """On a GPU: indices along axis -2, from which kernels find their rows."""
    leading, own, integers = shape[:-2], indices.shape[:-1], kernel_integers(indices)
    n_heads, height = math.prod(leading), shape[-2]
    if n_heads == 1 or math.prod(own) == 1:
        return cuda().Places(integers.reshape(1, -1), n_heads, height)
    if own == leading:
        return cuda().Places(integers.reshape(n_heads, indices.shape[-1]), n_heads, height)
    rows = counted_over_leading_axes(integers.astype(np.int64, copy=False), shape)
    return cuda().Places(rows.reshape(1, -1), 1, n_heads * height)


def find_rows(
    indices: Array, shape: Shape, check: bool, name: str = "indices", things: str = "rows"
) -> Array:
    """On a GPU: their row numbers, flat, in one launch and one synchronisation at most."""
    if not check and len(shape) == 2 and indices.dtype == np.int64:
        return indices.reshape(-1)
    if check and 0 in shape[:-2]:  # no thread would look at them
        check_range(indices, shape[-2], name, things)
    try:
        return cuda().find_rows(places_of(indices, shape), check)
    except Fault:
        pass
    check_range(indices, shape[-2], name, things)
    raise IndexError("an index was out of range, and has changed since")


def flat_rows(data: Array, shape: Shape, indices: Any, check: bool) -> Array:
    """Checks indices along axis -2, and gives them as `counted_over_leading_axes` does."""
    rows, full = check_indices(data, shape, indices)
    if on_host(data):
        return counted_over_leading_axes(rows, shape)
    return find_rows(rows, shape, check).reshape(full)


def leading_indices(key: Any, shape: tuple[int, ...]) -> list[int | slice]:
    """Checks the key of `q[key]`, and gives an entry for each axis that it cuts."""
    indices = list(key) if isinstance(key, tuple) else [key]
    ellipses = [i for i, index in enumerate(indices) if index is Ellipsis]
    if ellipses:
        indices[ellipses[0] : ellipses[0] + 1] = [slice(None)] * (len(shape) - len(indices) + 1)
    if indices and len(indices) == len(shape) and isinstance(indices[-1], slice):
        cols = range(shape[-1])
        if cols[indices[-1]] == cols:
            indices.pop()
    if len(indices) >= max(len(shape), 1):
        raise IndexError(
            f"a QArray keeps its rows whole, so the last axis of {shape} takes no index; "
            "dequantize first"
        )
    for axis, (index, size) in enumerate(zip(indices, shape, strict=False)):
        if isinstance(index, slice):
            continue
        if isinstance(index, bool) or not isinstance(index, (int, np.integer)):
            raise TypeError(
                f"a QArray takes integers and slices, not {type(index).__name__}; "
                "floatx.get_rows takes an array of indices"
            )
        if not -size <= index < size:
            raise IndexError(f"index {index} is out of range for axis {axis} of size {size}")
        indices[axis] = operator.index(index) % size
    return indices
