"""Checks how much each column is said to matter."""

from typing import Any

import numpy as np

from floatx._base.arrays import Array
from floatx._base.dtypes import FLOATS, dtype_name
from floatx._interop.arrays import as_array
from floatx._interop.devices import namespace_of


def checked_importance(given: Any, shape: tuple[int, ...]) -> Array:
    """As float32, broadcast to `shape`."""
    array = as_array(given, "importance")
    if namespace_of(array) is not np:
        raise TypeError("importance is on a GPU, but x is on the host")
    if array.dtype.kind not in "iub" and dtype_name(array.dtype) not in FLOATS:
        raise TypeError(f"importance must hold real numbers, not {array.dtype}")
    leading = zip(array.shape[::-1], shape[::-1], strict=False)
    if (
        array.shape[-1:] != shape[-1:]
        or array.ndim > len(shape)
        or any(a not in (1, b) for a, b in leading)
    ):
        raise ValueError(
            f"importance must have a number for each of the {shape[-1]} columns and broadcast to "
            f"{shape}, but has shape {array.shape}"
        )

    with np.errstate(all="ignore"):
        numbers = np.ascontiguousarray(array, np.float32)
        good = np.isfinite(numbers) & (array >= 0)
    if not good.all():
        index = np.argwhere(~good)[0].tolist()
        raise ValueError(
            f"importance{index} is {array[tuple(index)]}, but must be a finite float32 "
            "that is not negative"
        )
    return np.broadcast_to(numbers, shape)
