"""Checks row indices, and the keys of views."""

import math
import operator
from typing import Any

import numpy as np

from floatx._base.arrays import Array
from floatx._interop.arrays import as_array, contiguous, on_host
from floatx._interop.devices import beside, namespace_of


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


def check_indices(
    data: Array, shape: tuple[int, ...], indices: Any, check: bool
) -> tuple[Array, tuple[int, ...]]:
    """Indices along axis -2 as int64, and their shape once broadcast against the leading axes."""
    if len(shape) < 2:
        raise ValueError(f"rows need at least two axes, and the shape is {shape}")
    given = as_integers(data, indices, "indices")
    if check or namespace_of(data) is np:
        check_range(given, shape[-2])
    rows, leading = given.astype(np.int64, order="C"), shape[:-2]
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


def flat_rows(data: Array, shape: tuple[int, ...], indices: Any, check: bool) -> Array:
    """Checks indices along axis -2, and gives them as `counted_over_leading_axes` does."""
    rows, _ = check_indices(data, shape, indices, check)
    return counted_over_leading_axes(rows, shape)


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
