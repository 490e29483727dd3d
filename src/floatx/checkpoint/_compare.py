"""How far the tensors of one checkpoint are from those of another."""

import math
from typing import Any, NamedTuple

import numpy as np

from .._arrays import Array
from .._decode import dequantize
from .._qarray import QArray
from ._checkpoint import Checkpoint
from ._pieces import can_split_rows, pieces
from ._stored import Shape, Tensor

_IN_CACHE = 1 << 13  # and too few for BLAS to wake its threads


class Squares(NamedTuple):
    """Sums of squares, of a tensor's errors and of its values, and the largest error."""

    errors: float = 0.0
    values: float = 0.0
    largest: float = 0.0

    def joined(self, *others: "Squares") -> "Squares":
        errors, values, largest = zip(self, *others, strict=True)
        return Squares(sum(errors), sum(values), max(largest))

    @property
    def relative_error(self) -> float:
        return _root(self.errors, self.values)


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
    tensors, unmatched, total = [], {}, Squares()
    for name in a._entries | b._entries:
        first, second = a._entries.get(name), b._entries.get(name)
        if first is None or second is None:
            unmatched[name] = f"is only in {'B' if first is None else 'A'}"
        elif first.shape != second.shape:
            unmatched[name] = f"has shape {first.shape} in A and {second.shape} in B"
        elif fault := first.fault or second.fault:
            unmatched[name] = fault
        else:
            squares = measure(a[name], b[name])
            total, rms = total.joined(squares), _root(squares.errors, math.prod(first.shape))
            errors = (squares.relative_error, rms, squares.largest)
            tensors.append(Difference(name, first.shape, (first.format, second.format), *errors))
    tensors.sort(key=lambda tensor: (-tensor.relative_error, tensor.name))
    return Comparison(tensors, total.relative_error, unmatched)


def _root(squares: float, divisor: float) -> float:
    if not squares:
        return 0.0
    return math.sqrt(squares / divisor) if divisor and math.isfinite(squares) else math.inf


def measure(a: Tensor, b: Tensor, threads: int | None = None) -> Squares:
    """How far `b` is from `a`, in float64."""
    total, split_rows = Squares(), can_split_rows(a) and can_split_rows(b)
    both: list[Any] = [a, b]
    with np.errstate(all="ignore"):
        for pair in zip(*(pieces(tensor, split_rows) for tensor in both), strict=True):
            x, y = (_flat(piece, threads) for piece in pair)
            spans = (slice(i, i + _IN_CACHE) for i in range(0, x.size, _IN_CACHE))
            total = total.joined(*(_squares(x[span], y[span]) for span in spans))
    return total


def _flat(piece: Tensor, threads: int | None) -> Array:
    values = dequantize(piece, threads=threads) if isinstance(piece, QArray) else piece
    return values.reshape(-1)


def _squares(a: Array, b: Array) -> Squares:
    wide = np.complex128 if "c" in (a.dtype.kind, b.dtype.kind) else np.float64
    x: Array = a.astype(wide)
    y: Array = b.astype(wide)
    error = np.abs(x - y)
    if not math.isfinite(largest := error.max()):
        error[(x == y) | (np.isnan(x) & np.isnan(y))] = 0
        error[np.isnan(error)] = np.inf
        x[~np.isfinite(x)], largest = 0, error.max()
    return Squares(float(error @ error), float(np.vdot(x, x).real), float(largest))
