"""Last steps that some checkpoints take after decoding (include/floatx/api/tensor.h)."""

from typing import Any

from floatx._base.arrays import Array, Shape
from floatx._base.dtypes import OUTPUTS, dtype_name
from floatx._base.layout import Adjustments
from floatx._interop.arrays import as_array, contiguous
from floatx._interop.devices import beside, namespace_of
from floatx._registry.formats import Traits

from .arrangements import flag, number

ROTATIONS = (4, 16, 64, 256, 1024, 4096)


def check_adjustments(
    data: Array,
    format: Traits,
    shape: Shape,
    *,
    swap_pairs: Any = False,
    rotation: Any = 0,
    row_scale: Any = None,
    column_scale: Any = None,
    column_divide: Any = False,
) -> Adjustments:
    """Its keyword arguments are what `save` stores, and so may not change.

    Args:
        row_scale: Of the shape `shape[:-1]`, in which any axis may be 1.
    """
    if format.scales == "none" or format.has_codebook or not shape:
        raise ValueError(f"{format.name} of shape {shape} cannot be rotated or scaled again")
    cols, xp = shape[-1], namespace_of(data)
    if flag(swap_pairs, "swap_pairs") and cols % 2:
        raise ValueError(f"{cols} columns are not pairs")
    if rotation and cols % number(rotation, "rotation", ROTATIONS):
        raise ValueError(f"a rotation of {rotation} does not divide {cols} columns")
    if flag(column_divide, "column_divide") and column_scale is None:
        raise ValueError("column_divide=True needs a column_scale")
    if row_scale is not None:
        row_scale = _factors(data, row_scale, "row_scale")
        sizes = zip(row_scale.shape, shape, strict=False)
        if row_scale.ndim != len(shape) - 1 or any(n not in (1, size) for n, size in sizes):
            raise ValueError(f"row_scale has shape {row_scale.shape}, not {shape[:-1]}")
        row_scale = contiguous(xp.broadcast_to(row_scale, shape[:-1]))
    if column_scale is not None:
        column_scale = contiguous(_factors(data, column_scale, "column_scale"))
        if column_scale.shape != (cols,):
            raise ValueError(f"column_scale has shape {column_scale.shape}, not {(cols,)}")
    return Adjustments(swap_pairs, rotation or 0, row_scale, column_scale, column_divide)


def of_rows(adjustments: Adjustments | None, key: tuple[Any, ...]) -> Adjustments | None:
    """Those of the view that `key` selects."""
    if adjustments is None or adjustments.row_scale is None:
        return adjustments
    return adjustments._replace(row_scale=adjustments.row_scale[(*key, ...)])


def _factors(data: Array, given: Any, name: str) -> Array:
    array = beside(data, as_array(given, name), name)
    if dtype_name(array.dtype) not in OUTPUTS:
        raise TypeError(f"{name} must be {' or '.join(OUTPUTS)}, not {array.dtype}")
    return array
