"""How far the tensors of one checkpoint are from those of another."""

import math
from typing import Any, NamedTuple

import numpy as np

from floatx._base.arrays import Array, Shape
from floatx._base.dtypes import dtype_name
from floatx._ops.decode import dequantize
from floatx._qarray.qarray import QArray

from .contents import Contents
from .files.stored import Tensor
from .pieces import can_split_rows, pieces

_AT_ONCE, _IN_CACHE = 1 << 19, 1 << 16
_LEAST_SUM = 1e-25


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


def compare(a: Contents, b: Contents) -> Comparison:
    """Equal infinities, and two NaNs, agree. Any other that is not finite is infinitely wrong."""
    tensors, unmatched, total, meter = [], {}, Squares(), Meter()
    for name in a.entries | b.entries:
        first, second = a.entries.get(name), b.entries.get(name)
        if first is None or second is None:
            unmatched[name] = f"is only in {'B' if first is None else 'A'}"
        elif first.shape != second.shape:
            unmatched[name] = f"has shape {first.shape} in A and {second.shape} in B"
        elif fault := first.fault or second.fault:
            unmatched[name] = fault
        else:
            squares = meter.measure(first.build(), second.build())
            total, rms = total.joined(squares), _root(squares.errors, math.prod(first.shape))
            errors = (squares.relative_error, rms, squares.largest)
            tensors.append(Difference(name, first.shape, (first.format, second.format), *errors))
    tensors.sort(key=lambda tensor: (-tensor.relative_error, tensor.name))
    return Comparison(tensors, total.relative_error, unmatched)


def _root(squares: float, divisor: float) -> float:
    if not squares:
        return 0.0
    return math.sqrt(squares / divisor) if divisor and math.isfinite(squares) else math.inf


class Meter:
    """Measures errors. It decodes into buffers that it keeps, as fresh ones cost more to fill."""

    def __init__(self, threads: int | None = None) -> None:
        self._threads = threads
        self._buffers = [np.empty(0, np.float32)] * 2

    def measure(self, a: Tensor, b: Tensor) -> Squares:
        """How far `b` is from `a`."""
        total, split_rows = Squares(), can_split_rows(a) and can_split_rows(b)
        both: list[Any] = [a, b]
        with np.errstate(all="ignore"):
            for pair in zip(
                *(pieces(tensor, split_rows, _AT_ONCE) for tensor in both), strict=True
            ):
                x, y = (self._flat(piece, side) for side, piece in enumerate(pair))
                spans = (slice(i, i + _IN_CACHE) for i in range(0, x.size, _IN_CACHE))
                total = total.joined(*(_squares(x[span], y[span]) for span in spans))
        return total

    def _flat(self, piece: Tensor, side: int) -> Array:
        if not isinstance(piece, QArray):
            if dtype_name(piece.dtype) not in ("float16", "bfloat16"):
                return piece.reshape(-1)
            piece = QArray(piece, dtype_name(piece.dtype))
        if self._buffers[side].size < (size := math.prod(piece.shape)):
            self._buffers[side] = np.empty(size, np.float32)
        values = self._buffers[side][:size]
        dequantize(piece, out=values.reshape(piece.shape), threads=self._threads)
        return values


def _squares(a: Array, b: Array) -> Squares:
    """In float32, which is good for five digits, unless a square would leave its range."""
    if a.dtype == b.dtype == np.float32:
        error = a - b
        largest = float(max(error.max(), -error.min()))
        errors, values = float(error @ error), float(a @ a)
        if _LEAST_SUM < values < math.inf and (not largest or _LEAST_SUM < errors < math.inf):
            return Squares(errors, values, abs(largest))
    return _wide_squares(a, b)


def _wide_squares(a: Array, b: Array) -> Squares:
    wide = np.complex128 if "c" in (a.dtype.kind, b.dtype.kind) else np.float64
    x: Array = a.astype(wide)
    y: Array = b.astype(wide)
    error = np.abs(x - y)
    if not math.isfinite(largest := error.max()):
        error[(x == y) | (np.isnan(x) & np.isnan(y))] = 0
        error[np.isnan(error)] = np.inf
        x[~np.isfinite(x)], largest = 0, error.max()
    return Squares(float(error @ error), float(np.vdot(x, x).real), float(largest))
