"""The verb that pools rows."""

from typing import Any

import numpy as np

from floatx._base.backend import Bags, Fault
from floatx._interop.devices import backend_of
from floatx._interop.output import float32_output
from floatx._interop.runtime import thread_count
from floatx._qarray.indices import as_integers, check_range, kernel_integers
from floatx._qarray.qarray import on_device_of
from floatx._qarray.values import Values

from .bags import (
    as_offsets,
    as_table,
    check_lengths,
    check_mode,
    check_offsets,
    check_padding,
    check_weights,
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
    q = as_table(table, "table")
    data, (n_rows, cols), threads = q.data, q.shape, thread_count(threads)
    indices = as_integers(data, indices, "indices")
    offsets, n_bags = as_offsets(indices, offsets, lengths, include_last_offset)
    weights = check_weights(indices, weights, check_mode(mode))
    padding = check_padding(padding_idx, n_rows)
    bags = Bags(kernel_integers(indices), kernel_integers(offsets), weights, padding, mode)
    inputs = [data] if out is None else [*q.arrays(), *bags.arrays()]
    output, backend = float32_output(out, (n_bags, cols), inputs), backend_of(data)
    try:
        source, bags = _gathered(q, bags) if q.should_gather(indices.size) else (q, bags)
        tables = backend.Tables((source.handle(),), (None,))
        backend.embedding_bag(tables, bags, output.array, output.fresh, check, threads)
    except Fault:
        pass
    else:
        return output.result(q.model)
    if lengths is None:
        check_offsets(offsets, indices.size, include_last_offset)
    else:
        check_lengths(as_integers(data, lengths, "lengths"), indices.size)
    check_range(indices, n_rows)
    raise IndexError("an index was out of range, and has changed since")


def _gathered(q: Values, bags: Bags) -> tuple[Values, Bags]:
    """A table of just the rows that are named, and the same bags out of that."""
    rows, places = np.unique(bags.indices, return_inverse=True)
    if rows.size and not 0 <= rows[0] <= rows[-1] < q.shape[0]:
        raise Fault(0)
    padding = int(rows.searchsorted(bags.padding)) if bags.padding in rows else -1
    return q.gathered(rows), bags._replace(indices=kernel_integers(places), padding=padding)
