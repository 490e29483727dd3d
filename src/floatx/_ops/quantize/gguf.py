"""Encodes GGUF blocks, plainly, by importance or with error feedback (cpu/ops/quantize/gguf)."""

from typing import Any

import numpy as np

from floatx import _cpu
from floatx._base.arrays import Array
from floatx._base.dtypes import FLOATS, dtype_name
from floatx._interop.arrays import as_array
from floatx._interop.devices import namespace_of
from floatx._qarray.values import Values, describe
from floatx._registry.formats import Traits

from .faults import naming_faults
from .hessian import Hessian, as_matrix


def encode(
    x: Values,
    format: Traits,
    *,
    threads: int,
    check: bool,
    importance: Any = None,
    hessian: Any = None,
) -> Values:
    if not x.shape:
        raise ValueError(f"{format.name} needs rows of {format.block} values, not one number")
    q = Values(np.empty((*x.shape[:-1], format.row_bytes(x.shape[-1])), np.uint8), format, x.shape)
    if hessian is not None:
        feedback = Hessian.of(hessian, x.shape, importance).feedback(*runs_of(format.name))
        with naming_faults(x, format):
            _cpu.feed_gguf(as_matrix(x, threads), q.handle(), feedback, threads)
        return q
    if importance is not None:
        importance = describe(_checked_importance(importance, x.shape), "float32").handle()
    with naming_faults(x, format):
        _cpu.encode_gguf(x.handle(), q.handle(), importance, threads)
    return q


def runs_of(format: str) -> tuple[int, int]:
    """How many columns share a scale, and how many are rounded as one."""
    return _cpu.gguf_runs(format)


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
