"""The verb that multiplies by quantised weights."""

import math
from typing import Any

import numpy as np

from . import tcq
from ._arrays import Array, is_contiguous
from ._backend import backend_of, beside, namespace_of, on_device_of
from ._decode import require_qarray
from ._encode import as_values
from ._output import Output
from ._qarray import QArray
from ._runtime import thread_count

_ACTIVATIONS = ("float32", "int8")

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
            products with GGUF weights. That is faster, and adds about 0.6% of error.
        out: An array of shape `[..., outputs]` to fill and return: float32, as the result is by
            default, or float16 or bfloat16.
        threads: The most threads to use; by default `cpu_info().threads`.
    """
    require_qarray(q)
    threads = thread_count(threads)
    values = as_values(x, "x")
    beside(q._array, values._array, "x")
    if activations not in _ACTIVATIONS:
        raise ValueError(f"activations must be 'float32' or 'int8', not {activations!r}")
    if q.ndim != 2:
        raise ValueError(f"q must be a matrix, not of shape {q.shape}; index its leading axes")
    n_outputs, n_inputs = q.shape
    if values.shape[-1:] != (n_inputs,):
        raise ValueError(f"x has shape {values.shape}, but q of {q.shape} needs [..., {n_inputs}]")
    inputs = q._arrays() + values._arrays()
    if bias is not None:
        bias = as_values(bias, "bias")
        if bias.shape != (n_outputs,):
            raise ValueError(f"bias has shape {bias.shape}, not {(n_outputs,)}")
        beside(q._array, bias._array, "bias")
        bias = _float32(bias, threads)

    output = Output(out, (*values.shape[:-1], n_outputs), None, inputs)
    xp = namespace_of(q._array)
    sums = output.array
    if output.dtype != "float32" or not getattr(sums.flags, "aligned", True):
        sums = xp.empty(sums.shape, np.float32)
    if sums.size and n_inputs:
        _multiply(values, q, sums.reshape(-1, n_outputs), activations == "int8", threads)
    else:
        sums[...] = 0
    if bias is not None:
        with np.errstate(all="ignore"):
            sums += bias
    if sums is not output.array:
        QArray(sums, "float32")._decode(None, output, threads)
    return output.result(values._model)


def _float32(values: QArray, threads: int) -> Array:
    return values._decode(None, Output(None, values.shape, None, [values._array]), threads).array


def _multiply(x: QArray, q: QArray, out: Array, int8: bool, threads: int) -> None:
    """Fills the float32 matrix `out`."""
    # The rotation is orthogonal, so turning x once stands for turning every row back.
    rotated = q._format.family == "trellis"
    if rotated:
        x = as_values(tcq.rotate(x, threads=threads), "x")
    int8 = int8 and q._format.family == "gguf"
    backend = backend_of(out)
    if len(out) < backend.LINEAR_PANEL_ROWS[int8]:
        backend.linear(x._tensor(), q._tensor(rotated=rotated), out, int8, threads)
    else:
        _multiply_panels(x, q, out, rotated, threads)


def _multiply_panels(x: QArray, q: QArray, out: Array, rotated: bool, threads: int) -> None:
    xp, backend = namespace_of(out), backend_of(out)
    n_outputs, n_inputs = q.shape
    is_float32 = x._array.dtype == np.float32 and (xp is np or is_contiguous(x._array))
    dense_x = (x._array if is_float32 else _float32(x, threads)).reshape(-1, n_inputs)

    n_panels = math.ceil(4 * n_inputs * n_outputs / _PANEL_BYTES)
    room = xp.empty((math.ceil(n_outputs / n_panels), n_inputs), np.float32)
    weights = q._tensor(rotated=rotated)
    for first in range(0, n_outputs, len(room)):
        rows = xp.arange(first, min(first + len(room), n_outputs), dtype=np.int64)
        panel = room[: len(rows)]
        # As fresh output, which is written to the cache and not past it.
        backend.decode(weights, rows, panel, "float32", False, True, threads)
        with np.errstate(all="ignore"):
            xp.matmul(dense_x, panel.T, out=out[:, first : first + len(rows)])
