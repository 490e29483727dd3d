"""Words for a value that a kernel could not encode."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from floatx._base.arrays import Array
from floatx._base.backend import Fault
from floatx._interop.arrays import on_host
from floatx._qarray.values import Values
from floatx._registry.formats import Traits


def must_check(x: Values, check: bool) -> bool:
    """`check=False` spares a GPU from synchronising. On the CPU there is nothing to gain."""
    return check or on_host(x.data)


@contextmanager
def naming_faults(x: Values, format: Traits) -> Iterator[None]:
    """Turns a Fault at one value of `x` into a ValueError."""
    try:
        yield
    except Fault as fault:
        index = tuple(map(int, np.unravel_index(fault.position, x.shape)))
        value = float(row_values(x, index[:-1])[index[-1:]])
        where = f"x[{', '.join(map(str, index))}]" if index else "x"
        if math.isfinite(value):
            message = f"{where} is {value:g}, which is too large for {format.name}"
        else:
            message = f"{where} is {value}; encoding as {format.name} needs a finite value"
        raise ValueError(message) from None


def row_values(x: Values, position: tuple[int, ...]) -> Array:
    """One row, for a message. Float64 stays so, as its fault may be that float32 cannot hold it."""
    row = x[position] if position else x
    return row.data if row.data.itemsize == 8 else row.decoded()
