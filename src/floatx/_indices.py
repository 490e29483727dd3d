"""Checks row indices."""

import math
from typing import Any

import numpy as np

from ._arrays import Array, as_array
from ._backend import beside, namespace_of


def as_integers(data: Array, value: Any, name: str) -> Array:
    """The argument `name` as an array of any integer dtype, on the same device as `data`."""
    array = as_array(value, name)
    if array.size == 0 and isinstance(value, (list, tuple, range)):
        array = array.astype(np.int64)
    if array.dtype.kind not in "iu":
        raise TypeError(f"{name} must be integers of at most 64 bits, not {array.dtype}")
    return beside(data, array, name)


def check_range(indices: Array, n_rows: int) -> None:
    """Raises IndexError for the first index that names no row. Negative ones do not wrap."""
    if indices.size and (int(indices.min()) < 0 or int(indices.max()) >= n_rows):
        first = int(((indices < 0) | (indices >= n_rows)).argmax())
        position = ", ".join(map(str, np.unravel_index(first, indices.shape))) or "()"
        raise IndexError(
            f"indices[{position}] is {int(indices.reshape(-1)[first])}, "
            f"out of range for {n_rows} rows"
        )


def flat_rows(data: Array, shape: tuple[int, ...], indices: Any, check: bool) -> Array:
    """Indices along axis -2 as int64 row numbers that count over all axes but the last."""
    if len(shape) < 2:
        raise ValueError(f"rows need at least two axes, and the shape is {shape}")
    xp = namespace_of(data)
    given = as_integers(data, indices, "indices")
    if check or xp is np:
        check_range(given, shape[-2])
    rows = given.astype(np.int64, order="C")
    if len(shape) == 2:
        return rows

    leading = shape[:-2]
    if rows.ndim == 0:
        raise ValueError(f"indices for shape {shape} need an axis, as in [..., n]")
    try:
        np.broadcast_shapes(leading, rows.shape[:-1])
    except ValueError:
        raise ValueError(
            f"indices of shape {rows.shape} do not broadcast against the leading axes {leading}"
        ) from None
    first_rows = xp.arange(math.prod(leading), dtype=np.int64).reshape(*leading, 1) * shape[-2]
    return xp.ascontiguousarray(first_rows + rows)
