"""The verb that multiplies by quantised weights."""

import math
from typing import Any

import numpy as np

from floatx._base.arrays import Array
from floatx._base.backend import Handle
from floatx._base.layout import Adjustments, Layout
from floatx._interop.arrays import is_contiguous, on_host
from floatx._interop.devices import backend_of, beside, namespace_of
from floatx._interop.output import Output
from floatx._interop.runtime import thread_count
from floatx._qarray.qarray import QArray, as_values, on_device_of, values_of
from floatx._qarray.values import Values, describe
from floatx._registry.formats import REGISTRY

from .decode import as_float32
from .rotate import transform

_ACTIVATIONS = ("float32", "int8")
_GROUP = 16  # integer levels share a scale in runs of this many

# BLAS repacks x for each panel, so smaller panels lose more to that than they gain from the cache.
_PANEL_BYTES = 16 << 20


@on_device_of("q")
def linear(
    x: Any,
    q: QArray,
    bias: Any = None,
    *,
    activations: str = "float32",
    out: Any = None,
    threads: int | None = None,
) -> Any:
    """Computes `x @ dequantize(q).T + bias` without ever holding the dense weights.

    Sums are kept in float32. They do not depend on `threads`, except for a large batch, which goes
    to BLAS and follows BLAS's own threads and order.

    Args:
        x: A float array of shape `[..., inputs]`.
        q: A matrix of shape `[outputs, inputs]`, in any format.
        bias: A float array of shape `[outputs]`.
        activations: "int8" allows `x` to be rounded to 8 bits in blocks of 32, for integer dot
            products with weights whose levels are integers. That is faster, and adds about 0.6%
            of error.
        out: An array of shape `[..., outputs]` to fill and return: float32, as the result is by
            default, or float16 or bfloat16.
        threads: The most threads to use; by default `cpu_info().threads`.
    """
    weights, threads = values_of(q), thread_count(threads)
    values = as_values(x, "x")
    beside(weights.data, values.data, "x")
    if activations not in _ACTIVATIONS:
        raise ValueError(f"activations must be 'float32' or 'int8', not {activations!r}")
    if len(weights.shape) != 2:
        raise ValueError(f"q must be a matrix, not of shape {q.shape}; index its leading axes")
    n_outputs, n_inputs = weights.shape
    if values.shape[-1:] != (n_inputs,):
        raise ValueError(f"x has shape {values.shape}, but q of {q.shape} needs [..., {n_inputs}]")
    inputs = weights.arrays() + values.arrays()
    if bias is not None:
        bias = as_values(bias, "bias")
        if bias.shape != (n_outputs,):
            raise ValueError(f"bias has shape {bias.shape}, not {(n_outputs,)}")
        beside(weights.data, bias.data, "bias")
        bias = bias.decoded(threads)

    output = Output(out, (*values.shape[:-1], n_outputs), None, inputs)
    xp = namespace_of(weights.data)
    sums = output.array
    if output.dtype != "float32" or not getattr(sums.flags, "aligned", True):
        sums = xp.empty(sums.shape, np.float32)
    if sums.size and n_inputs:
        _multiply(values, weights, sums.reshape(-1, n_outputs), activations == "int8", threads)
    else:
        sums[...] = 0
    if bias is not None:
        with np.errstate(all="ignore"):
            sums += bias
    if sums is not output.array:
        describe(sums, "float32").decode(None, output, threads)
    return output.result(values.model)


def _multiply(x: Values, weights: Values, out: Array, int8: bool, threads: int) -> None:
    """Fills the float32 matrix `out`."""
    x = _as_stored(x, weights, threads)
    handle, backend = weights.handle(as_stored=True), backend_of(out)
    int8 = int8 and weights.format.has_integer_levels and _has_whole_groups(handle.layout)
    if len(out) < backend.LINEAR_PANEL_ROWS[int8]:
        backend.linear(x.handle(), handle, out, int8, threads)
    else:
        _multiply_panels(_dense(x, threads), handle, out, threads)
    if weights.adjustments and (factors := weights.adjustments.row_scale) is not None:
        with np.errstate(all="ignore"):
            out *= as_float32(factors)


def _as_stored(x: Values, weights: Values, threads: int) -> Values:
    """A step on x stands for one on every row of the weights, and they come in reverse order."""
    if a := weights.adjustments:
        if a.column_scale is not None:
            x = _adjusted(x, Adjustments(False, 0, None, a.column_scale, a.column_divide), threads)
        if a.swap_pairs or a.rotation:  # these two commute
            x = _adjusted(x, Adjustments(a.swap_pairs, a.rotation), threads)
    if weights.format.is_rotated:
        x = _floats(transform("rotate", x, None, threads).array)
    elif weights.parts and weights.parts.order is not None:
        x = _floats(_dense(x, threads).take(weights.parts.order, axis=1))
    return x


def _adjusted(x: Values, adjustments: Adjustments, threads: int) -> Values:
    x = _floats(_dense(x, threads))
    x.adjustments = adjustments
    return _floats(x.decoded(threads))


def _floats(array: Array) -> Values:
    return Values(array, REGISTRY["float32"], array.shape)


def _has_whole_groups(layout: Layout) -> bool:
    if layout.packing and layout.packing.groups is not None:
        return False
    return layout.scale is None or layout.run % _GROUP == 0 or layout.run >= layout.cols


def _dense(x: Values, threads: int) -> Array:
    """As a matrix of float32."""
    is_ready = x.data.dtype == np.float32 and (on_host(x.data) or is_contiguous(x.data))
    return (x.data if is_ready else x.decoded(threads)).reshape(-1, x.shape[-1])


def _multiply_panels(x: Array, weights: Handle, out: Array, threads: int) -> None:
    xp, backend = namespace_of(out), backend_of(out)
    n_outputs, n_inputs = out.shape[1], x.shape[1]
    n_panels = math.ceil(4 * n_inputs * n_outputs / _PANEL_BYTES)
    room = xp.empty((math.ceil(n_outputs / n_panels), n_inputs), np.float32)
    for first in range(0, n_outputs, len(room)):
        rows = xp.arange(first, min(first + len(room), n_outputs), dtype=np.int64)
        panel = room[: len(rows)]
        # As fresh output, which is written to the cache and not past it.
        backend.decode(weights, rows, panel, "float32", False, True, threads)
        with np.errstate(all="ignore"):
            xp.matmul(x, panel.T, out=out[:, first : first + len(rows)])
