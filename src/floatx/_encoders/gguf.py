"""Encodes GGUF blocks, with or without importance (cpu/kernels/gguf_encoder.h)."""

from typing import Any

import numpy as np

from .. import _cpu
from .._arrays import Array, as_array
from .._backend import namespace_of
from .._dtypes import FLOATS, dtype_name
from .._formats import Format
from .._qarray import QArray
from ._faults import faults


def encode(
    x: QArray, format: Format, *, threads: int, check: bool, importance: Any = None
) -> QArray:
    if namespace_of(x._array) is not np:
        raise TypeError(f"floatx encodes {format.name} on the CPU only; move x to the host")
    if x.ndim == 0:
        raise ValueError(f"{format.name} needs rows of {format.block} values, not one number")
    q = QArray(np.empty((*x.shape[:-1], format._row_bytes(x.shape[-1])), np.uint8), format)
    if importance is not None:
        importance = QArray(_checked_importance(importance, x.shape), "float32")._tensor()
    with faults(x, format, check) as fault:
        _cpu.encode_gguf(x._tensor(), q._tensor(), importance, fault, threads)
    return q


def _checked_importance(given: Any, shape: tuple[int, ...]) -> Array:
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
