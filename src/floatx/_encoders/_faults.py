"""How kernels report the first value that they cannot encode."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from .._arrays import Array
from .._backend import namespace_of
from .._decode import dequantize
from .._formats import Format
from .._qarray import QArray

_NO_FAULT = np.iinfo(np.int64).max


def must_check(x: QArray, check: bool) -> bool:
    """`check=False` spares a GPU from synchronising. On the CPU there is nothing to gain."""
    return check or namespace_of(x._array) is np


@contextmanager
def faults(x: QArray, format: Format, check: bool) -> Iterator[Array]:
    """One int64, which kernels lower to a bad value's position. That becomes a ValueError."""
    fault = namespace_of(x._array).full(1, _NO_FAULT, np.int64)
    yield fault
    if not must_check(x, check) or (position := int(fault[0])) == _NO_FAULT:
        return
    index = tuple(map(int, np.unravel_index(position, x.shape)))
    value = _value_at(x, index)
    where = f"x[{', '.join(map(str, index))}]" if index else "x"
    if not math.isfinite(value):
        raise ValueError(f"{where} is {value}; encoding as {format.name} needs a finite value")
    raise ValueError(f"{where} is {value:g}, which is too large for {format.name}")


def _value_at(x: QArray, index: tuple[int, ...]) -> float:
    row = x[index[:-1]] if x.ndim > 1 else x
    return float((row._array if x._format.family == "dense" else dequantize(row))[index[-1:]])
