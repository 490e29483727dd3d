"""The verb that pools rows."""

from typing import Any

import numpy as np

from floatx import _cpu
from floatx._base.backend import MODES, Bags, Fault
from floatx._interop.arrays import like, on_host, plain_view
from floatx._interop.devices import backend_of
from floatx._interop.output import float32_output
from floatx._interop.runtime import thread_count
from floatx._qarray.indices import as_integers, check_range
from floatx._qarray.qarray import as_values, on_device_of
from floatx._qarray.values import Values

from .bags import (
    as_bounds,
    check_bounds,
    check_padding,
    check_weights,
    kernel_indices,
)


@on_device_of("table")
def embedding_bag(
    table: Any,
    indices: Any,
    offsets: Any = None,
    *,
    lengths: Any = None,
    weights: Any = None,
    mode: str = "sum",
    padding_idx: int | None = None,
    include_last_offset: bool = False,
    out: Any = None,
    threads: int | None = None,
    check: bool = True,
) -> Any:
    """Pools the rows of `table` by bags, giving a float32 row for each. An empty bag gives zeros.

    Args:
        table: A matrix: a QArray of any format, or a float array with any distance between rows.
        indices: Row numbers; negative ones are errors. 1-D with `offsets` or `lengths`, or else
            2-D, a bag to each line.
        offsets: Where each bag starts. The last runs to the end of `indices`.
        lengths: The size of each bag, in place of `offsets`.
        weights: A factor for each index. Not for "max".
        mode: "sum", "mean" or "max". The mean is over the bag's length, whatever the weights.
        padding_idx: A row that is left out, of a mean's length too. Negative counts from the end.
        include_last_offset: `offsets` has one more entry, the number of indices.
        out: A float32 array of shape `(bags, columns)` to fill and return.
        threads: The most threads to use; by default `cpu_info().threads`.
        check: False skips the test of indices, offsets and lengths on a GPU, where it would
            synchronise.
    """
    q = _as_table(table)
    data, (n_rows, cols), threads = q.data, q.shape, thread_count(threads)
    if mode not in MODES:
        raise ValueError(f"mode must be 'sum', 'mean' or 'max', not {mode!r}")
    if lengths is None and padding_idx is None and out is None and type(data) is np.ndarray:
        pooled = _pool_directly(q, indices, offsets, weights, mode, include_last_offset, threads)
        if pooled is not None:
            return pooled
    given = as_integers(data, indices, "indices")
    bags = Bags(
        kernel_indices(given),
        as_bounds(given, offsets, lengths, include_last_offset),
        check_weights(given, weights, mode),
        check_padding(padding_idx, n_rows),
        mode,
    )
    inputs = [*q.arrays(), given, *([] if bags.weights is None else [bags.weights])]
    output = float32_output(out, (len(bags.bounds) - 1, cols), inputs)

    def check_values() -> None:
        check_bounds(bags.bounds, given, offsets, lengths)
        check_range(given, n_rows)

    try:
        if output.array.size:
            source, bags = _gathered(q, bags) if q.should_gather(given.size) else (q, bags)
            backend_of(data).embedding_bag(
                source.handle(), bags, output.array, output.fresh, check, threads
            )
        elif check or on_host(data):
            check_values()
    except Fault:
        pass
    else:
        return output.result(q.model)
    check_values()
    raise IndexError("an index was out of range, and has changed since")


def _pool_directly(
    q: Values, indices: Any, offsets: Any, weights: Any, mode: str, has_last: bool, threads: int
) -> Any:
    """A short cut for the CPU's usual call. None leaves the work, or the error, to the verb."""
    indices, offsets, factors = plain_view(indices), plain_view(offsets), plain_view(weights)
    if indices is None or offsets is None or (factors is None and weights is not None):
        return None
    if q.should_gather(indices.size):
        return None
    pooled = _cpu.pool_by_offsets(q.handle(), indices, offsets, factors, mode, has_last, threads)
    return pooled if pooled is None else like(q.model, pooled)


def _gathered(q: Values, bags: Bags) -> tuple[Values, Bags]:
    """A table of just the rows that are named, and the same bags out of that."""
    rows, places = np.unique(bags.indices, return_inverse=True)
    if rows.size and not 0 <= rows[0] <= rows[-1] < q.shape[0]:
        raise Fault(0)
    padding = int(rows.searchsorted(bags.padding)) if bags.padding in rows else -1
    return q.gathered(rows), bags._replace(indices=kernel_indices(places), padding=padding)


def _as_table(table: Any) -> Values:
    try:
        q = as_values(table, "table")
    except TypeError as error:
        raise TypeError(f"{error}; a quantised table goes in as QArray(table, format)") from None
    if len(q.shape) != 2:
        raise ValueError(f"table must be a matrix, not of shape {q.shape}")
    return q
