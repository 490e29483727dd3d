"""The verb that pools rows."""

from typing import Any

import numpy as np

from . import _cpu
from ._arrays import Array, like, plain_view
from ._backend import backend_of, namespace_of, on_device_of
from ._bags import (
    MODES,
    Bags,
    as_bounds,
    check_bounds,
    check_padding,
    check_weights,
    kernel_indices,
)
from ._encode import as_values
from ._indices import as_integers, check_range
from ._output import float32_output
from ._qarray import QArray
from ._runtime import thread_count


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
    data, (n_rows, cols), threads = q._array, q._shape, thread_count(threads)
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
    inputs = [*q._arrays(), given, *([] if bags.weights is None else [bags.weights])]
    output = float32_output(out, (len(bags.bounds) - 1, cols), inputs)

    def check_values() -> None:
        check_bounds(bags.bounds, given, offsets, lengths)
        check_range(given, n_rows)

    # The CPU's kernel tests the values as it goes, but leaves it to us to say which was bad.
    on_cpu, has_work = namespace_of(data) is np, output.array.size > 0
    if (on_cpu and not has_work) or (check and not on_cpu):
        check_values()
    if has_work and not backend_of(data).embedding_bag(
        *_kernel_table(q), bags, output.array, output.fresh, threads
    ):
        check_values()
        raise IndexError("an index was out of range, and has changed since")
    return output.result(q._model)


def _pool_directly(
    q: QArray, indices: Any, offsets: Any, weights: Any, mode: str, has_last: bool, threads: int
) -> Any:
    """A short cut for the CPU's usual call. None leaves the work, or the error, to the verb."""
    indices, offsets, factors = plain_view(indices), plain_view(offsets), plain_view(weights)
    if indices is None or offsets is None or (factors is None and weights is not None):
        return None
    if q._format.name == "uint8":  # see _kernel_table
        return None
    pooled = _cpu.pool_by_offsets(q._tensor(), indices, offsets, factors, mode, has_last, threads)
    return pooled if pooled is None else like(q._model, pooled)


def _as_table(table: Any) -> QArray:
    try:
        q = as_values(table, "table")
    except TypeError as error:
        raise TypeError(f"{error}; a quantised table goes in as QArray(table, format)") from None
    if q.ndim != 2:
        raise ValueError(f"table must be a matrix, not of shape {q.shape}")
    return q


def _kernel_table(q: QArray) -> tuple[Any, Array | None, Array | None]:
    """The back end's handle, and apart from it the scale and bias of uint8 codes, if that is all.

    Those are often the two columns of one array, which a handle would copy whole at every call.
    """
    s, xp = q._scales, namespace_of(q._array)
    if q.format != "uint8" or s is None or xp is not np:
        return q._tensor(), None, None
    bias = xp.asarray(-0.0, np.float32) if s.bias is None else s.bias  # x + -0.0 is always x
    is_plain = s.zero_point is None and s.global_scale is None and not s.divide
    is_per_row = s.scale.size == 1 or (s.block[0] == 1 and s.scale.shape[1] == 1)
    if not (is_plain and is_per_row and s.scale.dtype == bias.dtype == np.float32):
        return q._tensor(), None, None
    scale, bias = (xp.broadcast_to(a, (len(q), 1)) for a in (s.scale, bias))
    return q._with(q._array, q._shape, None)._tensor(), scale, bias
