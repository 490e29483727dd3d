"""Checks tables and the ways of cutting indices into bags, and brings those to one form."""

import operator
from typing import Any

import numpy as np

from floatx._base.arrays import Array
from floatx._base.backend import MODES
from floatx._base.dtypes import FLOATS, dtype_name
from floatx._interop.arrays import as_array
from floatx._interop.devices import beside, namespace_of
from floatx._ops.decode import as_float32
from floatx._qarray.indices import as_integers
from floatx._qarray.qarray import as_values
from floatx._qarray.values import Values


def as_table(table: Any, name: str) -> Values:
    try:
        q = as_values(table, name)
    except TypeError as error:
        raise TypeError(f"{error}; a quantised table goes in as QArray(table, format)") from None
    if len(q.shape) != 2:
        raise ValueError(f"{name} must be a matrix, not of shape {q.shape}")
    return q


def as_offsets(indices: Array, offsets: Any, lengths: Any, has_last: bool) -> tuple[Array, int]:
    """Offsets, whose values are unchecked, and the number of bags."""
    if offsets is not None and lengths is not None:
        raise ValueError("give offsets or lengths, not both")
    if has_last and offsets is None:
        raise ValueError("include_last_offset=True needs offsets")
    if offsets is None and lengths is None:
        if indices.ndim != 2:
            raise ValueError(
                f"indices of shape {indices.shape} need offsets or lengths; "
                "without either they must be 2-D, a bag to each line"
            )
        n_bags, length = indices.shape
        return namespace_of(indices).arange(n_bags, dtype=np.int64) * length, n_bags

    name = "offsets" if lengths is None else "lengths"
    given = as_integers(indices, offsets if lengths is None else lengths, name)
    if indices.ndim != 1 or given.ndim != 1:
        raise ValueError(
            f"indices and {name} must both be 1-D, not of shapes {indices.shape} and {given.shape}"
        )
    if has_last and not given.size:
        raise ValueError("offsets is empty, but include_last_offset=True needs at least [0]")
    if lengths is None:
        return given, given.size - bool(has_last)
    bounds = namespace_of(indices).zeros(given.size + 1, np.int64)
    given.cumsum(dtype=np.int64, out=bounds[1:])
    return bounds, given.size


def check_mode(mode: str) -> str:
    if mode not in MODES:
        raise ValueError(f"mode must be 'sum', 'mean' or 'max', not {mode!r}")
    return mode


def check_weights(indices: Array, weights: Any, mode: str) -> Array | None:
    if weights is None:
        return None
    if mode == "max":
        raise ValueError("weights are for the modes 'sum' and 'mean', not 'max'")
    array = beside(indices, as_array(weights, "weights"), "weights", weights)
    if dtype_name(array.dtype) not in FLOATS and array.dtype.kind not in "iu":
        raise TypeError(f"weights must be floats or integers, not {array.dtype}")
    if array.shape != indices.shape:
        raise ValueError(f"weights has shape {array.shape}, not the indices' {indices.shape}")
    return as_float32(array)


def check_padding(padding_idx: Any, n_rows: int) -> int:
    """`Bags.padding`."""
    if padding_idx is None:
        return -1
    if isinstance(padding_idx, bool) or not hasattr(padding_idx, "__index__"):
        raise TypeError(f"padding_idx must be an integer or None, not {padding_idx!r}")
    row = operator.index(padding_idx)
    if not -n_rows <= row < n_rows:
        raise IndexError(f"padding_idx is {row}, out of range for {n_rows} rows")
    return row % n_rows


def check_offsets(offsets: Array, n_indices: int, has_last: bool) -> None:
    """Raises ValueError for the first offset that does not fit the indices."""
    if not offsets.size:
        if n_indices:
            raise ValueError(f"offsets is empty, which leaves the {n_indices} indices in no bag")
        return
    if offsets[0]:
        raise ValueError(f"offsets[0] is {int(offsets[0])}, not 0")
    wrong = offsets > n_indices
    wrong[1:] |= offsets[1:] < offsets[:-1]
    if wrong.any():
        i = int(wrong.argmax())
        offset, before = int(offsets[i]), int(offsets[i - 1])
        if offset > n_indices:
            raise ValueError(f"offsets[{i}] is {offset}, beyond the {n_indices} indices")
        raise ValueError(f"offsets[{i}] is {offset}, less than the {before} before it")
    if has_last and int(offsets[-1]) != n_indices:
        raise ValueError(
            f"offsets[{offsets.size - 1}] is {int(offsets[-1])}, but the last offset must be the "
            f"number of indices, {n_indices}"
        )


def check_lengths(lengths: Array, n_indices: int) -> None:
    """Likewise for lengths."""
    wrong = (lengths < 0) | (lengths > n_indices)
    if wrong.any():
        i = int(wrong.argmax())
        raise ValueError(
            f"lengths[{i}] is {int(lengths[i])}, not from 0 to the {n_indices} indices"
        )
    totals = lengths.cumsum(dtype=np.int64)
    total = int(totals[-1]) if totals.size else 0
    fault = f"lengths add up to {total}, but there are {n_indices} indices"
    if total < n_indices:
        raise ValueError(fault)
    if total > n_indices:
        i = int((totals > n_indices).argmax())
        raise ValueError(f"{fault}: lengths[{i}] is {int(lengths[i])}, and runs past the last")
