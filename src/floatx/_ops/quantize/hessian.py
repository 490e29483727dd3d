"""Turns a layer's Hessian into the feedback that kernels take (cpu/ops/quantize/feedback).

With the columns in the order of rounding, H = Pᵀ D P, where P is lower triangular with ones on its
diagonal. For a row's errors e, the layer's error e H eᵀ is then the sum of D[j] * (P e)[j]², and
term j has only the columns up to j in it. So column j is rounded to make its term least.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from floatx._base.arrays import Array, Shape
from floatx._base.dtypes import FLOATS, dtype_name
from floatx._interop.arrays import as_array
from floatx._interop.devices import namespace_of
from floatx._qarray.values import Values

_OWN_DAMPING, _COMMON_DAMPING = 0.02, 0.01
"""Shares of a diagonal entry, and of their median, that are added to it."""
_DAMPING_FACTORS = (1, 8)
"""The second is for a Hessian that was rounded to 16 bits."""
_BLOCK = 192


class Feedback(NamedTuple):
    order: Array
    pull: Array
    """P."""
    costs: Array
    """D, by stored column."""


class Hessian:
    """One that has been checked. It keeps its last factors, for matrices that share an input."""

    def __init__(self, matrix: Array) -> None:
        self.matrix = matrix
        self._last: dict[tuple[int, int], Feedback] = {}

    @classmethod
    def of(cls, given: Any, shape: Shape, importance: Any = None) -> "Hessian":
        """From `quantize`'s arguments."""
        if importance is not None:
            raise ValueError("give importance= or hessian=, whose diagonal is that, but not both")
        matrix = given.matrix if isinstance(given, Hessian) else as_array(given, "hessian")
        if not shape or matrix.shape != 2 * shape[-1:]:
            raise ValueError(
                f"hessian must have a row and a column for each column of x, which has shape "
                f"{shape}, but has shape {matrix.shape}"
            )
        return given if isinstance(given, Hessian) else cls(_checked(matrix))

    def feedback(self, run: int = 1, together: int = 1) -> Feedback:
        """The columns that matter most go first, while many are left to make up for them. Each
        `run` of them stays whole, and each `together` within it are rounded as one."""
        if (run, together) not in self._last:
            self._last.clear()
            self._last[run, together] = self._feedback(run, together)
        return self._last[run, together]

    def factors(self, order: Array, unit: float, damping: Array) -> tuple[Array, Array]:
        """P and D of `matrix / unit`, by Cholesky's method from the last row up. It goes by blocks,
        as NumPy's own would work in float64, on three copies."""
        size = len(order)
        pull, costs = np.zeros((size, size), np.float32), np.empty(size, np.float32)
        half = np.float32(unit**-0.5)
        for end in range(size, 0, -_BLOCK):
            block = slice(max(end - _BLOCK, 0), end)
            with np.errstate(all="ignore"):
                rows = self.matrix[order[block]].take(order[:end], axis=1, mode="clip")
                rows *= half
                rows *= half
                rows -= (pull[end:, block].T * costs[end:]) @ pull[end:, :end]
            square = rows[:, block] + np.diag(damping[block])
            upper = np.linalg.cholesky(square[::-1, ::-1])[::-1, ::-1]
            if not np.isfinite(roots := upper.diagonal()).all():
                raise np.linalg.LinAlgError
            inverse = (_inverse(upper) / roots[:, None]).astype(np.float32)
            pull[block, : block.start] = inverse @ rows[:, : block.start]
            pull[block, block], costs[block] = (upper / roots).T, roots**2
        return pull, costs

    def _feedback(self, run: int, together: int) -> Feedback:
        diagonal = self.matrix.diagonal().astype(np.float64)
        live = diagonal[diagonal > 0]
        median = float(np.median(live)) if live.size else 1.0
        unit = max(median, live.max(initial=0) * 2.0**-40)  # so that float32 holds them all
        order = _order(diagonal, run, together)
        damping = _OWN_DAMPING * diagonal[order] / unit + _COMMON_DAMPING
        for factor in _DAMPING_FACTORS:
            try:
                pull, costs = self.factors(order, unit, factor * damping)
            except np.linalg.LinAlgError:
                continue
            by_column = np.empty(len(order), np.float32)
            by_column[order] = _costs_together(pull, costs, together)
            return Feedback(order, pull, by_column)
        raise ValueError("hessian must be a mean of x xᵀ, but is far from positive semi-definite")


def as_matrix(x: Values, threads: int) -> Array:
    """Its rows, as contiguous float32."""
    values = x.data if x.format.name == "float32" and not x.scales else x.decoded(threads)
    rows = values.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    return np.require(rows, np.float32, ["C_CONTIGUOUS", "ALIGNED"])


def _checked(array: Array) -> Array:
    if namespace_of(array) is not np:
        raise TypeError("hessian is on a GPU, but x is on the host")
    if array.dtype.kind not in "iub" and dtype_name(array.dtype) not in FLOATS:
        raise TypeError(f"hessian must hold real numbers, not {array.dtype}")
    with np.errstate(all="ignore"):
        matrix = np.asarray(array, np.float32)
        if not np.isfinite([matrix.min(initial=0), matrix.max(initial=0)]).all():
            i, j = np.argwhere(~np.isfinite(matrix))[0]
            raise ValueError(f"hessian[{i}, {j}] is {array[i, j]}, but must be a finite float32")
    if (matrix.diagonal() < 0).any():
        i = matrix.diagonal().argmin()
        raise ValueError(f"hessian[{i}, {i}] is {matrix[i, i]}, but must be a mean of squares")
    _require_symmetric(matrix)
    return matrix


def _require_symmetric(matrix: Array) -> None:
    """By its product with one vector from either side, which is quicker than transposing it."""
    with np.errstate(all="ignore"):
        roots = np.sqrt(matrix.diagonal())
        probe = np.cos(np.arange(len(roots), dtype="f4") ** 2) / np.where(roots, roots, np.inf)
        is_off = abs(matrix @ probe - probe @ matrix) > 0.02 * len(roots) ** 0.5 * roots
    if (is_off & (roots > 0)).any():
        i = (is_off & (roots > 0)).argmax()
        j = abs(matrix[i] - matrix[:, i]).argmax()
        raise ValueError(
            f"hessian must be symmetric, but has {matrix[i, j]:g} at [{i}, {j}] "
            f"and {matrix[j, i]:g} at [{j}, {i}]"
        )


def _order(diagonal: Array, run: int, together: int) -> Array:
    units = diagonal.reshape(-1, run // together, together).sum(2)
    runs = np.argsort(-units.sum(1), kind="stable")
    within = np.argsort(-units[runs], axis=1, kind="stable")
    starts = runs[:, None] * run + within * together
    return (starts[..., None] + np.arange(together)).reshape(-1).astype(np.int32)


def _inverse(upper: Array) -> Array:
    """Of a triangle, by halves. From 100 rows on, OpenBLAS's own would overflow a small stack."""
    if (half := len(upper) // 2) < 32:
        return np.linalg.inv(upper)
    first, last = _inverse(upper[:half, :half]), _inverse(upper[half:, half:])
    return np.block([[first, -first @ upper[:half, half:] @ last], [upper[half:, :half], last]])


def _costs_together(pull: Array, costs: Array, together: int) -> Array:
    """Values that are rounded as one cannot make up for each other, so each also bears what its
    error adds to the terms of the others."""
    columns = np.arange(len(costs)).reshape(-1, together)
    squares = pull[columns[:, :, None], columns[:, None, :]] ** 2
    return (costs.reshape(-1, together, 1) * squares).sum(1).reshape(-1)
