"""How kernels report the first value that they cannot encode."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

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
    value = float(row_values(x, index[:-1])[index[-1:]])
    where = f"x[{', '.join(map(str, index))}]" if index else "x"
    if not math.isfinite(value):
        raise ValueError(f"{where} is {value}; encoding as {format.name} needs a finite value")
    raise ValueError(f"{where} is {value:g}, which is too large for {format.name}")


def row_values(x: QArray, position: tuple[int, ...]) -> Any:
    """One row, for a message. Float64 stays so, as its fault may be that float32 cannot hold it."""
    row = x[position] if position else x
    return row._array if row._array.itemsize == 8 else dequantize(row)
