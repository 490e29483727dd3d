"""How far the tensors of one checkpoint are from those of another."""

import math
from typing import NamedTuple

import numpy as np

from .._arrays import Array
from ._checkpoint import Checkpoint
from ._pieces import can_split_rows, pieces
from ._stored import Shape, Tensor

_IN_CACHE = 1 << 14


class Difference(NamedTuple):
    name: str
    shape: Shape
    formats: tuple[str, str]
    relative_error: float
    """The norm of the difference over the norm of the first tensor."""
    rms_error: float
    max_error: float


class Comparison(NamedTuple):
    tensors: list[Difference]
    """Worst first."""
    relative_error: float
    """Of all of them taken as one."""
    unmatched: dict[str, str]
    """Why each other tensor could not be compared."""


def compare(a: Checkpoint, b: Checkpoint) -> Comparison:
    """Equal infinities, and two NaNs, agree. Any other that is not finite is infinitely wrong."""
    tensors, unmatched, all_errors, all_values = [], {}, 0.0, 0.0
    for name in a._entries | b._entries:
        first, second = a._entries.get(name), b._entries.get(name)
        if first is None or second is None:
            unmatched[name] = f"is only in {'B' if first is None else 'A'}"
        elif first.shape != second.shape:
            unmatched[name] = f"has shape {first.shape} in A and {second.shape} in B"
        elif fault := first.fault or second.fault:
            unmatched[name] = fault
        else:
            errors, values, largest = _measure(a[name], b[name])
            all_errors, all_values = all_errors + errors, all_values + values
            formats, rms = (first.format, second.format), _root(errors, math.prod(first.shape))
            tensors.append(
                Difference(name, first.shape, formats, _root(errors, values), rms, largest)
            )
    tensors.sort(key=lambda tensor: (-tensor.relative_error, tensor.name))
    return Comparison(tensors, _root(all_errors, all_values), unmatched)


def _root(squares: float, divisor: float) -> float:
    if not squares:
        return 0.0
    return math.sqrt(squares / divisor) if divisor and math.isfinite(squares) else math.inf


def _measure(a: Tensor, b: Tensor) -> tuple[float, float, float]:
    """The sums of the squared errors and of the squares of `a`, and the largest error."""
    errors = values = largest = 0.0
    split_rows = can_split_rows(a) and can_split_rows(b)
    with np.errstate(all="ignore"):
        for pair in zip(pieces(a, split_rows), pieces(b, split_rows), strict=True):  # type: ignore[type-var]
            flat = [np.asarray(piece).reshape(-1) for piece in pair]
            for start in range(0, flat[0].size, _IN_CACHE):
                x, error = _magnitudes(*(f[start : start + _IN_CACHE] for f in flat))
                errors += float(np.einsum("i,i", error, error))
                values += float(np.einsum("i,i", x, x))
                largest = max(largest, float(error.max()))
    return errors, values, largest


def _magnitudes(a: Array, b: Array) -> tuple[Array, Array]:
    """Of the finite values of `a`, and of the differences, in float64."""
    wide = np.complex128 if "c" in (a.dtype.kind, b.dtype.kind) else np.float64
    x, y = a.astype(wide), b.astype(wide)
    error = abs(x - y)
    if not np.isfinite(error.max()):
        error[(x == y) | (np.isnan(x) & np.isnan(y))] = 0
        error[np.isnan(error)] = np.inf
        x[~np.isfinite(x)] = 0
    return np.abs(x), error
