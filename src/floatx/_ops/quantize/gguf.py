"""Encodes GGUF blocks, plainly, by importance or with error feedback (cpu/ops/quantize/gguf)."""

from typing import Any

import numpy as np

from floatx import _cpu
from floatx._interop.arrays import cuda, on_host
from floatx._interop.devices import namespace_of
from floatx._qarray.values import Values, describe
from floatx._registry.formats import Traits

from .faults import naming_faults
from .hessian import Hessian, as_matrix
from .importance import checked_importance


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
    stored = (*x.shape[:-1], format.row_bytes(x.shape[-1]))
    q = Values(namespace_of(x.data).empty(stored, np.uint8), format, x.shape)
    if not on_host(x.data):
        with naming_faults(x, format):
            cuda().encode_gguf(x.handle(), q.handle(), check)
        return q
    if hessian is not None:
        feedback = Hessian.of(hessian, x.shape, importance).feedback(*runs_of(format.name))
        with naming_faults(x, format):
            _cpu.feed_gguf(as_matrix(x, threads), q.handle(), feedback, threads)
        return q
    if importance is not None:
        importance = describe(checked_importance(importance, x.shape), "float32").handle()
    with naming_faults(x, format):
        _cpu.encode_gguf(x.handle(), q.handle(), importance, threads)
    return q


def runs_of(format: str) -> tuple[int, int]:
    """How many columns share a scale, and how many are rounded as one."""
    return _cpu.gguf_runs(format)
