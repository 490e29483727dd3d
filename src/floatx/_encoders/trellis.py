"""tcq3 and tcq2."""

import math
import numbers
from typing import Any

import numpy as np

from .._arrays import Array
from .._backend import backend_of, namespace_of
from .._codebook import GROUP, codebook_for
from .._formats import Format
from .._qarray import QArray
from ._faults import row_values


def encode(
    x: QArray,
    format: Format,
    *,
    threads: int,
    check: bool,
    codebook: Any = None,
    alpha: Any = 1.0,
    accumulate: Any = "float32",
) -> QArray:
    codebook = codebook_for(format, codebook)
    alpha, float64 = _check_alpha(alpha), _is_float64(accumulate)
    shape = x.shape or (1,)
    data = namespace_of(x._array).empty((*shape[:-1], format._row_bytes(shape[-1])), np.uint8)
    if data.size:
        refused = backend_of(data).tcq_encode(
            x._tensor(), codebook.bits, codebook._beside(data), alpha, float64, data, check, threads
        )
        if refused >= 0:
            raise refusal(x, refused, f"{format.name}, whose scale is a float16")
    return QArray._of(data, format, shape, codebook=codebook)


def encode_into(
    q: QArray, rows: Array, x: QArray, *, alpha: Any = 1.0, accumulate: Any = "float32"
) -> None:
    """On a GPU, and unchecked: encodes straight into the rows of `q` with those flat numbers."""
    assert q._codebook
    data, bits, levels = q._array, q._codebook.bits, q._codebook._beside(q._array)
    alpha, float64 = _check_alpha(alpha), _is_float64(accumulate)
    backend_of(data).tcq_encode(x._tensor(), bits, levels, alpha, float64, data, False, 1, rows)


def refusal(x: QArray, group: int, purpose: str) -> ValueError:
    """Says what is wrong with the group of that number."""
    *row, first = map(int, np.unravel_index(group * GROUP, x.shape))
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
