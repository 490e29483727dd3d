"""Checks the ways of cutting indices into bags, and brings them to one form."""

import operator
from typing import Any

import numpy as np

from floatx._base.arrays import Array
from floatx._base.dtypes import FLOATS, dtype_name
from floatx._interop.arrays import as_array, contiguous
from floatx._interop.devices import beside, namespace_of
from floatx._ops.decode import as_float32
from floatx._qarray.indices import as_integers


def kernel_indices(indices: Array) -> Array:
    """A uint64 that is too large becomes negative, and so stays out of range."""
    is_ready = indices.dtype.kind == "i" and indices.itemsize >= 4
    return contiguous(indices) if is_ready else indices.astype(np.int64, order="C")


def as_bounds(indices: Array, offsets: Any, lengths: Any, include_last_offset: bool) -> Array:
    """`Bags.bounds`. The values of `offsets` and `lengths` are left to `check_bounds`."""
    xp = namespace_of(indices)
    if offsets is not None and lengths is not None:
        raise ValueError("give offsets or lengths, not both")
    if include_last_offset and offsets is None:
        raise ValueError("include_last_offset=True needs offsets")
    if offsets is None and lengths is None:
        if indices.ndim != 2:
            raise ValueError(
                f"indices of shape {indices.shape} need offsets or lengths; "
                "without either they must be 2-D, a bag to each line"
            )
        return xp.arange(len(indices) + 1, dtype=np.int64) * indices.shape[1]

    name, value = ("offsets", offsets) if lengths is None else ("lengths", lengths)
    given = as_integers(indices, value, name)
    if indices.ndim != 1 or given.ndim != 1:
        raise ValueError(
            f"indices and {name} must both be 1-D, not of shapes {indices.shape} and {given.shape}"
        )
    if include_last_offset and not given.size:
        raise ValueError("offsets is empty, but include_last_offset=True needs at least [0]")

    bounds = xp.empty(given.size + (not include_last_offset), np.int64)
    if lengths is None:
        bounds[-1] = indices.size
        bounds[: given.size] = given
    else:
        bounds[0] = 0
        given.cumsum(dtype=np.int64, out=bounds[1:])
    return bounds


def check_bounds(bounds: Array, indices: Array, offsets: Any, lengths: Any) -> None:
    """Raises ValueError for the first offset or length that does not fit the indices."""
    # A number or a sum beyond int64 has wrapped round, and so shows as a decrease.
    if bounds[0] or bounds[-1] != indices.size or (bounds[1:] < bounds[:-1]).any():
        if lengths is None:
            raise ValueError(_offsets_fault(as_integers(indices, offsets, "offsets"), indices.size))
        raise ValueError(_lengths_fault(as_integers(indices, lengths, "lengths"), indices.size))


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


def _offsets_fault(offsets: Array, n_indices: int) -> str:
    if not offsets.size:
        return f"offsets is empty, which leaves the {n_indices} indices in no bag"
    if offsets[0]:
        return f"offsets[0] is {int(offsets[0])}, not 0"
    wrong = offsets > n_indices
    wrong[1:] |= offsets[1:] < offsets[:-1]
    if not wrong.any():
        return (
            f"offsets[{offsets.size - 1}] is {int(offsets[-1])}, but with include_last_offset=True "
            f"the last offset is the number of indices, {n_indices}"
        )
    i = int(wrong.argmax())
    if offsets[i] > n_indices:
        return f"offsets[{i}] is {int(offsets[i])}, beyond the {n_indices} indices"
    return f"offsets[{i}] is {int(offsets[i])}, less than the {int(offsets[i - 1])} before it"


def _lengths_fault(lengths: Array, n_indices: int) -> str:
    wrong = (lengths < 0) | (lengths > n_indices)
    if wrong.any():
        i = int(wrong.argmax())
        return f"lengths[{i}] is {int(lengths[i])}, not from 0 to the {n_indices} indices"
    totals = lengths.cumsum(dtype=np.int64)
    total = int(totals[-1]) if totals.size else 0
    fault = f"lengths add up to {total}, but there are {n_indices} indices"
    if total < n_indices:
        return fault
    i = int((totals > n_indices).argmax())
    return f"{fault}: lengths[{i}] is {int(lengths[i])}, and runs past the last"
