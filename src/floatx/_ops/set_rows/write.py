"""Puts finished rows in their places, with their scales."""

from typing import Any

import numpy as np

from floatx._base.arrays import Array
from floatx._interop.arrays import cuda, on_host
from floatx._ops.casts import cast
from floatx._qarray.indices import counted_over_leading_axes, leading_positions, places_of
from floatx._qarray.values import Values

from .rows import row_arrays


def write_rows(q: Values, indices: Array, new: Values) -> None:
    """All or nothing, as new codes under old scales would be neither the old rows nor the new."""
    targets = row_arrays(q)
    sources = [
        new.data.view(target.dtype)
        if name == "data"
        else cast(getattr(new.scales, name), target.dtype)
        for name, target in targets.items()
    ]
    if q.loans:
        q.loans.note_writes(targets.values())
    if on_host(q.data):
        if (last := _last_mentions(q, indices, new.shape[:-1])) is not None:
            sources = [a.reshape(-1, a.shape[-1])[last] if a.size else a for a in sources]
        # Python handles signals between its own instructions, and this loop has none.
        where = [_selection(q, indices)] * len(sources)
        list(map(np.ndarray.__setitem__, targets.values(), where, sources))
        return
    places = places_of(indices, q.shape)

    def put() -> None:
        for target, source in zip(targets.values(), sources, strict=True):
            cuda().put_rows(target, places, source)

    try:
        put()
    except KeyboardInterrupt:
        put()
        raise


def _selection(q: Values, indices: Array) -> tuple[Any, ...]:
    """The NumPy index of the named rows."""
    if len(q.shape) == 2 or indices.ndim == 1:
        return ..., indices, slice(None)
    return *leading_positions(q.data, q.shape, -2), indices


def _last_mentions(q: Values, indices: Array, shape: tuple[int, ...]) -> Array | None:
    """For each row of `x`, the last one with the same destination; None if that is itself.

    NumPy promises no order of writes, so all that collide must write the same.
    """
    if indices.size < 2:
        return None
    rows = counted_over_leading_axes(indices, q.shape).reshape(-1)
    if (rows[1:] > rows[:-1]).all():
        return None
    order = np.argsort(rows, kind="stable")
    return order[np.searchsorted(rows[order], rows, side="right") - 1].reshape(shape)
