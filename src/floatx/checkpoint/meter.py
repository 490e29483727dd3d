"""How far one tensor is from another."""

import math
from typing import Any, NamedTuple

import numpy as np

from floatx._base.arrays import Array
from floatx._base.dtypes import dtype_name
from floatx._ops.decode import dequantize
from floatx._qarray.qarray import QArray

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
        return root(self.errors, self.values)


def root(squares: float, divisor: float) -> float:
    """Of the quotient, which is never NaN."""
    if not squares:
        return 0.0
    return math.sqrt(squares / divisor) if divisor and math.isfinite(squares) else math.inf


class Meter:
    """Measures errors. It decodes into buffers that it keeps, as fresh ones cost more to fill."""

    def __init__(self, threads: int | None = None) -> None:
        self._threads = threads
        self._buffers = [np.empty(0, np.float32)] * 2

    def measure(self, a: Tensor, b: Tensor, weights: Array | None = None) -> Squares:
        """How far `b` is from `a`. Each column's squares count by its weight, which is positive.
        Equal infinities, and two NaNs, agree. Any other that is not finite is infinitely wrong."""
        total, step, roots = Squares(), _IN_CACHE, None
        if weights is not None:
            roots = np.tile(np.sqrt(weights), max(step // weights.size, 1))
            step = roots.size
        split_rows = weights is None and can_split_rows(a) and can_split_rows(b)
        both: list[Any] = [a, b]
        cut = [pieces(tensor, split_rows, _AT_ONCE) for tensor in both]
        with np.errstate(all="ignore"):
            for pair in zip(*cut, strict=True):
                x, y = (self._flat(piece, side) for side, piece in enumerate(pair))
                spans = (slice(i, i + step) for i in range(0, x.size, step))
                total = total.joined(*(_squares(x[span], y[span], roots) for span in spans))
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


def _squares(a: Array, b: Array, roots: Array | None) -> Squares:
    """In float32, which is good for five digits, unless a square would leave its range."""
    if a.dtype == b.dtype == np.float32:
        error = a - b
        largest = float(max(error.max(), -error.min()))
        errors, values = _sum_of_squares(error, roots), _sum_of_squares(a, roots)
        if _LEAST_SUM < values < math.inf and (not largest or _LEAST_SUM < errors < math.inf):
            return Squares(errors, values, abs(largest))
    return _wide_squares(a, b, roots)


def _wide_squares(a: Array, b: Array, roots: Array | None) -> Squares:
    wide = np.complex128 if "c" in (a.dtype.kind, b.dtype.kind) else np.float64
    x: Array = a.astype(wide)
    y: Array = b.astype(wide)
    error = np.abs(x - y)
    if not math.isfinite(largest := error.max()):
        error[(x == y) | (np.isnan(x) & np.isnan(y))] = 0
        error[np.isnan(error)] = np.inf
        x[~np.isfinite(x)], largest = 0, error.max()
    return Squares(_sum_of_squares(error, roots), _sum_of_squares(x, roots), float(largest))


def _sum_of_squares(values: Array, roots: Array | None) -> float:
    values = values if roots is None else values * roots[: values.size]
    return float(np.vdot(values, values).real)
