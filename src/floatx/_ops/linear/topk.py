"""The verb that searches for the rows with the largest products."""

import math
import operator
from typing import Any

import numpy as np

from floatx._base.arrays import Array
from floatx._interop.arrays import like
from floatx._interop.devices import namespace_of
from floatx._interop.runtime import thread_count
from floatx._qarray.qarray import QArray, model_of, on_device_of, values_of
from floatx._qarray.values import Values

from .product import allows_int8, check_operands, dense, multiply

_QUERIES = 512  # that meet the rows at once
_SCORES = 1 << 18  # that are held at once, unless k asks for more
_FIRST_ROWS = 256


@on_device_of("q")
def topk(
    x: Any, q: QArray, k: int, *, activations: str = "float32", threads: int | None = None
) -> tuple[Any, Any]:
    """The `k` largest of `linear(x, q)` along the last axis, without holding all the scores.

    Returns the float32 scores and their int64 row numbers, both of shape `[..., k]`. The best comes
    first, and the lower row on a tie. NaN counts as the largest, so that it is not hidden.

    The other arguments are those of `linear`.
    """
    table, int8, threads = values_of(q), allows_int8(activations), thread_count(threads)
    x, model = check_operands(x, table), model_of(x)
    if isinstance(k, bool) or not hasattr(k, "__index__"):
        raise TypeError(f"k must be an integer, not {k!r}")
    if not 0 <= (k := operator.index(k)) <= table.shape[0]:
        raise ValueError(f"k must be from 0 to the {table.shape[0]} rows of q, not {k}")

    xp, leading = namespace_of(table.data), x.shape[:-1]
    n_queries = math.prod(leading)
    scores, rows = (xp.empty((n_queries, k), dtype) for dtype in (np.float32, np.int64))
    if scores.size:
        queries = dense(x, threads)
        step = math.ceil(n_queries / math.ceil(n_queries / _QUERIES))
        for first in range(0, n_queries, step):
            part = slice(first, first + step)
            scores[part], rows[part] = _search(queries[part], table, k, int8, threads)
    return like(model, scores.reshape(*leading, k)), like(model, rows.reshape(*leading, k))


def _search(x: Array, table: Values, k: int, int8: bool, threads: int) -> tuple[Array, Array]:
    """Only rows that beat some query's k-th best score so far are sorted. Blocks of rows start
    small and double, so that each brings about k of those for a query."""
    xp, n_queries, n_rows = namespace_of(table.data), x.shape[0], table.shape[0]
    most = max(_SCORES // n_queries, k)
    room = xp.empty(n_queries * min(most, n_rows), np.float32)
    best, rows = xp.empty((n_queries, 0), np.float32), xp.empty((n_queries, 0), np.int64)
    start = 0
    while start < n_rows:
        size = min(max(start, k, _FIRST_ROWS), most, n_rows - start)
        scores = room[: n_queries * size].reshape(n_queries, size)
        multiply(x, table.sliced(0, slice(start, start + size)), scores, int8, threads)
        found = xp.flatnonzero(~(scores <= best[:, -1:]).all(axis=0)) if start else xp.arange(size)
        if found.size:
            best = xp.concatenate([best, scores.take(found, axis=1)], axis=1)
            rows = xp.concatenate(
                [rows, xp.broadcast_to(found + start, (n_queries, found.size))], axis=1
            )
            order = _falling_order(best)[:, :k]
            best, rows = (xp.take_along_axis(array, order, axis=1) for array in (best, rows))
        start += size
    return best, rows


def _falling_order(scores: Array) -> Array:
    """Of each row. The keys are integers without ties, which sort alike on every device."""
    xp, bits = namespace_of(scores), scores.view(np.int32)
    size, infinity = bits & 0x7FFFFFFF, 0x7F800000
    falling = xp.where(size > infinity, -infinity - 1, xp.where(bits < 0, size, size * -1))
    return (falling.astype(np.int64) << 32 | xp.arange(scores.shape[1])).argsort()
