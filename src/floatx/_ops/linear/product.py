"""The product that `linear` and `topk` share."""

import math
from typing import Any

import numpy as np

from floatx._base.arrays import Array
from floatx._base.backend import Handle
from floatx._base.layout import Adjustments, Layout
from floatx._interop.arrays import is_contiguous, on_host
from floatx._interop.devices import backend_of, beside, namespace_of
from floatx._ops.decode import as_float32
from floatx._ops.rotate import transform
from floatx._qarray.qarray import as_values
from floatx._qarray.values import Values
from floatx._registry.formats import REGISTRY

_GROUP = 16  # integer levels share a scale in runs of this many

# BLAS repacks x for each panel, so smaller panels lose more to that than they gain from the cache.
_PANEL_BYTES = 16 << 20


def check_operands(x: Any, weights: Values, rank: int = 2) -> Values:
    """Checks that the arguments `x` and `q` can be multiplied."""
    values, shape = as_values(x, "x"), weights.shape
    beside(weights.data, values.data, "x")
    if len(shape) != rank:
        if rank == 3:
            raise ValueError(f"with experts, q must be a stack of matrices, not of shape {shape}")
        raise ValueError(f"q must be a matrix, not of shape {shape}; index its leading axes")
    if values.shape[-1:] != shape[-1:]:
        raise ValueError(f"x has shape {values.shape}, but q of {shape} needs [..., {shape[-1]}]")
    return values


def allows_int8(activations: Any) -> bool:
    if activations not in ("float32", "int8"):
        raise ValueError(f"activations must be 'float32' or 'int8', not {activations!r}")
    return activations == "int8"


def multiply(x: Values, weights: Values, out: Array, int8: bool, threads: int) -> None:
    """Fills the float32 matrix `out`."""
    if not (out.size and weights.shape[1]):
        out[...] = 0
        return
    x = _as_stored(x, weights, threads)
    handle, backend = weights.handle(as_stored=True), backend_of(out)
    int8 = int8 and weights.format.has_integer_levels and _has_whole_groups(handle.layout)
    if len(out) < backend.LINEAR_PANEL_ROWS[int8]:
        backend.linear(x.handle(), handle, out, int8, threads)
    else:
        _multiply_panels(dense(x, threads), handle, out, threads)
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
        x = floats(transform("rotate", x, None, threads).array)
    elif weights.parts and weights.parts.order is not None:
        x = floats(dense(x, threads).take(weights.parts.order, axis=1))
    return x


def _adjusted(x: Values, adjustments: Adjustments, threads: int) -> Values:
    x = floats(dense(x, threads))
    x.adjustments = adjustments
    return floats(x.decoded(threads))


def floats(array: Array) -> Values:
    return Values(array, REGISTRY["float32"], array.shape)


def _has_whole_groups(layout: Layout) -> bool:
    if layout.packing and layout.packing.groups is not None:
        return False
    return layout.scale is None or layout.run % _GROUP == 0 or layout.run >= layout.cols


def dense(x: Values, threads: int) -> Array:
    """As a matrix of float32."""
    is_ready = x.data.dtype == np.float32 and (on_host(x.data) or is_contiguous(x.data))
    return (x.data if is_ready else x.decoded(threads)).reshape(
        math.prod(x.shape[:-1]), x.shape[-1]
    )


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
