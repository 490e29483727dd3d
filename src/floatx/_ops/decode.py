"""The verbs that decode."""

import inspect
from typing import Any

import numpy as np

from floatx._base.arrays import Array
from floatx._base.dtypes import FLOATS, dtype_name
from floatx._interop.arrays import on_host
from floatx._interop.devices import converted
from floatx._interop.output import Output
from floatx._qarray.indices import flat_rows
from floatx._qarray.qarray import QArray, on_device_of, values_of
from floatx._qarray.values import describe

_LAYOUT = inspect.signature(describe).parameters.keys()


@on_device_of("q")
def dequantize(
    q: Any,
    format: Any = None,
    *,
    dtype: Any = None,
    round_operands: bool = False,
    out: Any = None,
    threads: int | None = None,
    **layout: Any,
) -> Any:
    """Decodes a whole tensor: each value is computed in float32 and rounded once, to nearest even.

    Args:
        q: A QArray, or the data from which `format` and QArray's other arguments build one.
        dtype: float32, float16 or bfloat16. By default `out`'s, or else float32.
        round_operands: For element formats, round the code's value and the scale to `dtype`
            first, as PyTorch's `w.to(dtype) * s.to(dtype)` does.
        out: An array of `q.shape` to fill and return.
        threads: The most threads to use; by default `cpu_info().threads`.
    """
    if not isinstance(q, QArray):
        if unknown := layout.keys() - _LAYOUT:
            raise TypeError(f"dequantize takes no {min(unknown)}=, and neither does QArray")
        values = describe(q, format, **layout)
    elif format is not None or layout:
        extra = "format" if format is not None else next(iter(layout))
        raise TypeError(f"dequantize takes no {extra}= with a QArray, which describes itself")
    else:
        values = values_of(q)
    if round_operands and values.format.scales != "beside":
        raise ValueError(f"round_operands is for element formats, not {values.format.name}")
    output = Output(out, values.shape, dtype, [values.data] if out is None else values.arrays())
    return values.decode(None, output, threads, round_operands).result(values.model)


@on_device_of("q")
def get_rows(
    q: QArray,
    indices: Any,
    *,
    dtype: Any = None,
    out: Any = None,
    threads: int | None = None,
    check: bool = True,
) -> Any:
    """Decodes the rows that `indices` names along axis -2. Negative indices are errors.

    For a matrix, `indices` may have any shape. At higher rank it is `[..., n]`, and its leading
    axes broadcast against those of `q`. The result has one more axis, the row.

    `check=False` skips the test of the indices on a GPU, where it would synchronise. The other
    arguments are those of `dequantize`.
    """
    values = values_of(q)
    rows = flat_rows(values.data, values.shape, indices, check)
    inputs = [values.data] if out is None else values.arrays()
    output = Output(out, (*rows.shape, values.shape[-1]), dtype, inputs)
    return values.decode(rows, output, threads).result(values.model)


def as_float32(array: Array) -> Array:
    """Real numbers as a contiguous array, rounded as by NumPy; a copy only if need be."""
    dtype = dtype_name(array.dtype)
    if on_host(array) or dtype == "float32" or dtype not in FLOATS:
        return converted(array, np.float32)
    return describe(array, dtype).decoded()
