"""tcq3 and tcq2."""

import math
import numbers
from typing import Any

import numpy as np

from floatx._base.backend import Fault, Handle
from floatx._interop.arrays import cuda
from floatx._interop.devices import backend_of, namespace_of
from floatx._qarray.codebook import GROUP, codebook_for, levels_beside
from floatx._qarray.values import Values
from floatx._registry.formats import Traits

from .faults import row_values


def encode(
    x: Values,
    format: Traits,
    *,
    threads: int,
    check: bool,
    codebook: Any = None,
    alpha: Any = 1.0,
    accumulate: Any = "float32",
) -> Values:
    codebook = codebook_for(format, codebook)
    alpha, float64 = _check_alpha(alpha), _is_float64(accumulate)
    shape = x.shape or (1,)
    data = namespace_of(x.data).empty((*shape[:-1], format.row_bytes(shape[-1])), np.uint8)
    if data.size:
        bits, levels = codebook.bits, levels_beside(codebook, data)
        try:
            backend_of(data).tcq_encode(
                x.handle(), bits, levels, alpha, float64, data, check, threads
            )
        except Fault as fault:
            raise refusal(x, fault.position, f"{format.name}, whose scale is a float16") from None
    return Values(data, format, shape, codebook)


def encode_into(
    x: Handle, target: Handle, check: bool, *, alpha: Any = 1.0, accumulate: Any = "float32"
) -> None:
    """On a GPU: encodes straight into the places of a target."""
    cuda().tcq_encode_rows(x, target, _check_alpha(alpha), _is_float64(accumulate), check)


def refusal(x: Values, position: int, purpose: str) -> ValueError:
    """Says what is wrong with the group that begins there."""
    *row, first = map(int, np.unravel_index(position, x.shape))
    values = row_values(x, tuple(row))[first : first + GROUP].tolist()
    prefix = "".join(f"{i}, " for i in row)
    for col, value in enumerate(values, first):
        if not math.isfinite(value):
            return ValueError(f"x[{prefix}{col}] is {value}; trellis formats take finite values")
    return ValueError(
        f"x[{prefix}{first}:{first + GROUP}] has norm {math.hypot(*values):.6g}, "
        f"too large for {purpose}"
    )


def _check_alpha(alpha: Any) -> float:
    if type(alpha) is not float and not isinstance(alpha, numbers.Real):
        raise TypeError(f"alpha must be a number, not {alpha!r}")
    if not 0 < float(alpha) < 10:
        raise ValueError(f"alpha must lie between 0 and 10, not {alpha}")
    return float(alpha)


def _is_float64(accumulate: Any) -> bool:
    for name, dtype in (("float32", np.float32), ("float64", np.float64)):
        if accumulate == name or accumulate is dtype:
            return dtype is np.float64
    raise ValueError(f'accumulate must be "float32" or "float64", not {accumulate!r}')
