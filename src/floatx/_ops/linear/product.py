"""The product that `linear` and `topk` share."""

import math
from typing import Any

import numpy as np

from floatx._base.arrays import Array
from floatx._base.backend import Handle
from floatx._base.dtypes import dtype_name, named
from floatx._base.layout import Adjustments
from floatx._interop.arrays import is_contiguous, on_host
from floatx._interop.devices import backend_of, beside, namespace_of
from floatx._interop.output import Output
from floatx._ops.casts import cast
from floatx._ops.decode import as_float32
from floatx._ops.rotate import transform
from floatx._qarray.qarray import as_floats
from floatx._qarray.values import Values, decode_floats, floats, handle_of

# BLAS repacks x for each panel, so smaller panels lose more to that than they gain from the cache.
_PANEL_BYTES = 16 << 20
_GPU_PANEL_BYTES = 256 << 20  # each costs three launches


def check_operands(x: Any, weights: Values, rank: int = 2) -> Array:
    """Checks that the arguments `x` and `q` can be multiplied."""
    array, shape = as_floats(x, "x"), weights.shape
    if len(shape) != rank:
        if rank == 3:
            raise ValueError(f"with experts, q must be a stack of matrices, not of shape {shape}")
        raise ValueError(f"q must be a matrix, not of shape {shape}; index its leading axes")
    if not array.ndim or array.shape[-1] != shape[-1]:
        raise ValueError(f"x has shape {array.shape}, but q of {shape} needs [..., {shape[-1]}]")
    return beside(weights.data, array, "x")


def allows_int8(activations: Any) -> bool:
    if activations not in ("float32", "int8"):
        raise ValueError(f"activations must be 'float32' or 'int8', not {activations!r}")
    return activations == "int8"


def multiply(x: Array, weights: Values, out: Array, int8: bool, threads: int) -> None:
    """Fills the contiguous float32 `out`, which is not empty."""
    if not x.size:
        out[...] = 0
        return
    is_batch = wants_panels(x.size // x.shape[-1], weights, int8)
    if is_batch and int8 and _is_for_tensor_cores(x):
        # Never float16, which is no faster, and in which weights could overflow or vanish.
        rows = cast(x, named("bfloat16")).reshape(-1, x.shape[-1])
        _multiply_panels(rows, weights.handle(), out.reshape(len(rows), -1), threads)
        return
    x, handle = _as_stored(x, weights, threads), weights.handle(as_stored=True)
    if is_batch:
        rows = dense(x, threads)
        _multiply_panels(rows, handle, out.reshape(len(rows), -1), threads)
    else:
        backend_of(out).linear(handle_of(x), handle, out, int8 and handle.takes_int8, threads)
    if weights.adjustments and (factors := weights.adjustments.row_scale) is not None:
        with np.errstate(all="ignore"):
            out *= as_float32(factors)


def wants_panels(n_rows: int, weights: Values, int8: bool) -> bool:
    """Whether x has so many rows that BLAS on decoded panels wins."""
    int8 = int8 and weights.handle(as_stored=True).takes_int8
    return n_rows >= backend_of(weights.data).LINEAR_PANEL_ROWS[int8]


def _is_for_tensor_cores(x: Array) -> bool:
    return not on_host(x) and x.itemsize == 2 and namespace_of(x).multiplies_bfloat16()


def adjusted(x: Array, weights: Values, threads: int) -> Array:
    """A step on x stands for one on every row of the weights, and they come in reverse order."""
    if a := weights.adjustments:
        if a.column_scale is not None:
            x = _adjusted(x, Adjustments(False, 0, None, a.column_scale, a.column_divide), threads)
        if a.swap_pairs or a.rotation:  # these two commute
            x = _adjusted(x, Adjustments(a.swap_pairs, a.rotation), threads)
    return x


def _as_stored(x: Array, weights: Values, threads: int) -> Array:
    x = adjusted(x, weights, threads)
    if weights.format.is_rotated:
        x = transform("rotate", floats(x), None, threads).array
    elif weights.parts and weights.parts.order is not None:
        x = dense(x, threads).take(weights.parts.order, axis=1)
    return x


def _adjusted(x: Array, adjustments: Adjustments, threads: int) -> Array:
    values = floats(dense(x, threads))
    values.adjustments = adjustments
    return values.decoded(threads)


def widened(x: Array, threads: int) -> Array:
    """As float32."""
    if x.dtype == np.float32 and (on_host(x) or is_contiguous(x)):
        return x
    return decode_floats(x, Output(None, x.shape, None, [x]), threads).array


def dense(x: Array, threads: int) -> Array:
    """As a matrix of float32."""
    return widened(x, threads).reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _multiply_panels(x: Array, weights: Handle, out: Array, threads: int) -> None:
    xp, backend = namespace_of(out), backend_of(out)
    n_outputs, n_inputs = out.shape[1], x.shape[1]
    most = _PANEL_BYTES if on_host(x) else _GPU_PANEL_BYTES
    n_panels = math.ceil(x.itemsize * n_inputs * n_outputs / most)
    room = xp.empty((math.ceil(n_outputs / n_panels), n_inputs), x.dtype)
    for first in range(0, n_outputs, len(room)):
        span, panel = slice(first, first + len(room)), room[: n_outputs - first]
        rows = None if n_panels == 1 else xp.arange(first, first + len(panel), dtype=np.int64)
        # As fresh output, which is written to the cache and not past it.
        backend.decode(weights, rows, panel, dtype_name(x.dtype), False, True, threads)
        with np.errstate(all="ignore"):
            xp.matmul(x, panel.T, out=out[:, span])
