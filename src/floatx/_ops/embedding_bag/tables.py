"""Many tables, which are checked once and then pooled in one pass."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from floatx._base.arrays import Array
from floatx._base.backend import Bags, Fault, Handle
from floatx._base.dtypes import dtype_name
from floatx._interop.arrays import address_of, as_array, is_torch
from floatx._interop.devices import backend_of, beside
from floatx._interop.loans import Loans, borrow, joined
from floatx._interop.output import float32_output
from floatx._interop.runtime import thread_count
from floatx._qarray.indices import as_integers, kernel_integers
from floatx._qarray.qarray import QArray, on_device_of, values_of
from floatx._qarray.values import Values

from .bags import as_table, check_mode, check_offsets, check_weights


class Tables:
    """A recommender's embedding tables, all looked up in one call. It shares their memory.

    Args:
        tables: Matrices on one device, of any formats and widths: QArrays or float arrays.
        remap: For each table, None or a 1-D array from index to stored row. An entry of -1 is a
            pruned row, which adds nothing but counts in a mean's length.
    """

    __module__ = "floatx"
    __slots__ = ("_checked", "_remap", "_tables")

    def __init__(self, tables: Sequence[Any], *, remap: Sequence[Any] | None = None) -> None:
        self._tables = tuple(_as_qarray(x, t) for t, x in enumerate(_listed(tables, "tables")))
        if not self._tables:
            raise ValueError("tables is empty")
        maps: list[Any] = [None] * len(self) if remap is None else _listed(remap, "remap")
        if len(maps) != len(self):
            raise ValueError(f"remap has {len(maps)} entries, but there are {len(self)} tables")
        self._checked = _check(self._tables[0], self._tables, maps)
        self._remap = tuple(map(_kept_map, maps, self._checked.remap))

    @property
    def widths(self) -> tuple[int, ...]:
        """How many columns of a result each table fills."""
        return tuple(q.shape[1] for q in self._tables)

    def __len__(self) -> int:
        return len(self._tables)

    def __call__(
        self,
        indices: Any,
        offsets: Any,
        weights: Any = None,
        *,
        mode: str = "sum",
        out: Any = None,
        threads: int | None = None,
        check: bool = True,
    ) -> Any:
        """Pools a batch of bags from each table, into float32 `[batch, the widths added up]`.

        Args:
            indices: 1-D. All those of the first table, bag by bag, then those of the next.
            offsets: `len(self) * batch + 1` of them. Bag b of table t starts at
                `offsets[t * batch + b]`, and the last is the number of indices.
            weights: As in `embedding_bag`; likewise `mode`, `out`, `threads` and `check`.
        """
        checked, first = self._checked, self._tables[0]
        if checked.loans.have_moved():
            checked = self._checked = _check(first, self._tables, self._remap)
        look_up = _look_up if type(checked.arrays[0]) is np.ndarray else _look_up_on_gpu
        return look_up(first, checked, indices, offsets, weights, mode, out, threads, check)

    def __repr__(self) -> str:
        formats = ", ".join(dict.fromkeys(q.format for q in self._tables))
        return f"Tables({len(self)} of {formats}, width={self._checked.cols})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self._tables, self._remap)


class _Checked(NamedTuple):
    """All of which holds until `loans` have moved."""

    handle: Handle
    tables: tuple[Values, ...]
    remap: tuple[Array | None, ...]
    arrays: list[Array]
    loans: Loans
    cols: int
    model: Any


@on_device_of("first")
def _check(first: QArray, qarrays: Sequence[QArray], maps: Sequence[Any]) -> _Checked:
    """`first`, the first table, only tells the device. Likewise below."""
    tables = tuple(map(values_of, qarrays))
    data = tables[0].data
    for t, q in enumerate(tables):
        beside(data, q.data, f"tables[{t}]")
        if not q.is_read_in_place():
            raise ValueError(
                f"tables[{t}] would be copied for each call, as it is transposed, byte-swapped or "
                "has gaps within its rows or scales; pass arrays that are in C order"
            )
    remap = tuple(None if x is None else _as_map(x, tables[t], t) for t, x in enumerate(maps))
    arrays = [a for q in tables for a in q.arrays()] + [a for a in remap if a is not None]
    model = next((q.model for q in tables if q.model is not None), None)
    return _Checked(
        backend_of(data).Tables(tuple(q.handle() for q in tables), remap),
        tables,
        remap,
        arrays,
        joined([borrow(*maps), *(q.loans for q in tables)], model),
        sum(q.shape[1] for q in tables),
        model,
    )


def _look_up(
    first: QArray,
    checked: _Checked,
    indices: Any,
    offsets: Any,
    weights: Any,
    mode: str,
    out: Any,
    threads: int | None,
    check: bool,
) -> Any:
    data, n_tables = checked.arrays[0], len(checked.tables)
    indices, offsets = as_integers(data, indices, "indices"), as_integers(data, offsets, "offsets")
    if indices.ndim != 1 or offsets.ndim != 1:
        raise ValueError(
            f"indices and offsets must both be 1-D, not of shapes {indices.shape} and "
            f"{offsets.shape}"
        )
    batch, rest = divmod(offsets.size - 1, n_tables)
    if rest or batch < 0:
        raise ValueError(
            f"offsets has {offsets.size} entries, but {n_tables} tables need "
            f"{n_tables} * batch + 1, of which the last is the number of indices"
        )
    weights = check_weights(indices, weights, check_mode(mode))
    bags = Bags(kernel_integers(indices), kernel_integers(offsets), weights, -1, mode)
    inputs = [data] if out is None else [*checked.arrays, *bags.arrays()]
    output = float32_output(out, (batch, checked.cols), inputs)
    try:
        backend_of(data).embedding_bag(
            checked.handle, bags, output.array, output.fresh, check, thread_count(threads)
        )
    except Fault:
        pass
    else:
        return output.result(checked.model)
    check_offsets(offsets, indices.size, has_last=True)
    for t in range(n_tables):
        _check_indices(checked, t, indices, offsets[t * batch : (t + 1) * batch + 1])
    raise IndexError("an index was out of range, and has changed since")


_look_up_on_gpu = on_device_of("first")(_look_up)


def _check_indices(checked: _Checked, t: int, indices: Array, bounds: Array) -> None:
    """Raises IndexError for the first of table t's indices that names no row."""
    remap, n_rows, start = checked.remap[t], checked.tables[t].shape[0], int(bounds[0])
    own, limit = indices[start : int(bounds[-1])], n_rows if remap is None else remap.size
    if (wrong := (own < 0) | (own >= limit)).any():
        i = start + int(wrong.argmax())
        things = f"rows of table {t}" if remap is None else f"entries of table {t}'s remap"
        raise IndexError(
            f"indices[{i}] is {int(indices[i])}, out of range for the {limit} {things}; "
            f"it is in that table's bag {int((bounds <= i).sum()) - 1}"
        )
    if remap is not None and own.size:
        rows = remap.take(own)
        if (wrong := (rows < -1) | (rows >= n_rows)).any():
            i = int(wrong.argmax())
            raise IndexError(
                f"{_bad_entry(remap, int(own[i]), n_rows, t)}; indices[{start + i}] names it"
            )


def _as_map(value: Any, table: Values, t: int) -> Array:
    remap = as_integers(table.data, value, f"remap[{t}]")
    if remap.ndim != 1:
        raise ValueError(f"remap[{t}] must be 1-D, not of shape {remap.shape}")
    n_rows = table.shape[0]
    if remap.size and (int(remap.min()) < -1 or int(remap.max()) >= n_rows):
        first = int(((remap < -1) | (remap >= n_rows)).argmax())
        raise IndexError(f"{_bad_entry(remap, first, n_rows, t)}; -1 marks a pruned row")
    return kernel_integers(remap)[...]  # a view, whose shape its owner cannot change


def _kept_map(given: Any, checked: Array | None) -> Any:
    """A tensor that is shared, which may move, or else the array that kernels read."""
    is_shared = is_torch(given) and checked is not None and given.data_ptr() == address_of(checked)
    return given.detach() if is_shared else checked


def _bad_entry(remap: Array, i: int, n_rows: int, t: int) -> str:
    return f"remap[{t}][{i}] is {int(remap[i])}, out of range for the {n_rows} rows of table {t}"


def _listed(value: Any, name: str) -> list[Any]:
    """It refuses a QArray or an array, which `list` would take apart by rows."""
    if hasattr(value, "shape") or hasattr(value, "keys") or not hasattr(value, "__iter__"):
        raise TypeError(
            f"{name} must be a list with an entry for each table, not {type(value).__name__}"
        )
    return list(value)


def _as_qarray(table: Any, t: int) -> QArray:
    """A float table becomes one too, as a QArray follows a tensor's memory when that moves."""
    as_table(table, f"tables[{t}]")
    if isinstance(table, QArray):
        return table
    return QArray(table, dtype_name(as_array(table, "table").dtype))


def _unpickle(tables: Sequence[QArray], remap: Sequence[Any]) -> Tables:
    return Tables(tables, remap=remap)
