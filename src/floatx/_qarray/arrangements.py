"""How other libraries arrange a matrix in arrays. Each function checks one, and tells the kernels
where its parts are. Its keyword arguments are what `save` stores, and so may not change."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from floatx._base.arrays import Array, Shape
from floatx._base.dtypes import OUTPUTS, dtype_name
from floatx._base.layout import DOWN, INTERLEAVED, ONE_LOW, SIGNED, Layout, Packing, Streams
from floatx._interop.devices import namespace_of


class Arrangement(NamedTuple):
    """The fields of `Parts` that differ among them."""

    whole: Layout
    by_columns: bool = False
    order: Array | None = None


def n_words(n_fields: int, bits: int) -> int:
    return -(-n_fields * bits // 32)


def _require(array: Array, name: str, dtypes: Any, shape: Shape) -> Array:
    if dtype_name(array.dtype) not in dtypes or array.shape != shape:
        raise ValueError(
            f"{name} is {array.dtype} {array.shape}, not {' or '.join(dtypes)} {shape}"
        )
    return array


def _words(array: Array, name: str, *shape: int) -> Array:
    return _require(array, name, ("int32",), shape)


def number(value: Any, name: str, allowed: Any = range(1, 2**62)) -> int:
    if type(value) is not int or value not in allowed:
        raise ValueError(f"{name} cannot be {value!r}")
    return value


def flag(value: Any, name: str) -> bool:
    if type(value) is not bool:
        raise ValueError(f"{name} cannot be {value!r}")
    return value


# ---- Packed integers: include/floatx/formats/packed_int.h ----


def _style(signed: Any, interleaved: Any, bits: int) -> int:
    if flag(interleaved, "interleaved") and bits != 4:
        raise ValueError(f"codes of {bits} bits cannot be interleaved")
    return SIGNED * flag(signed, "signed") | INTERLEAVED * interleaved


def _gptq(
    data: Array,
    shape: Shape,
    *,
    scale: Array,
    zeros: Array,
    bits: int,
    version: int,
    group_size: int | None = None,
    groups: Array | None = None,
) -> Arrangement:
    (rows, cols), n_groups = shape, len(scale)
    _words(data, "qweight", n_words(cols, number(bits, "bits", (2, 3, 4, 8))), rows)
    _words(zeros, "qzeros", n_groups, n_words(rows, bits))
    _require(scale, "scales", OUTPUTS, (n_groups, rows))
    style = DOWN | ONE_LOW if number(version, "version", (1, 2)) == 1 else DOWN
    packing = Packing(
        bits, Streams.in_columns(data), Streams.in_rows(zeros, style), n_groups, 1, rows
    )
    return Arrangement(_grouped(packing, cols, scale, group_size, groups), by_columns=True)


def _awq(
    data: Array,
    shape: Shape,
    *,
    scale: Array,
    zeros: Array,
    group_size: int,
    signed: bool = False,
    interleaved: bool = True,
) -> Arrangement:
    (rows, cols), n_groups = shape, len(scale)
    _words(data, "qweight", cols, n_words(rows, 4))
    _words(zeros, "qzeros", n_groups, n_words(rows, 4))
    _require(scale, "scales", OUTPUTS, (n_groups, rows))
    style = DOWN | _style(signed, interleaved, 4)
    codes, points = (Streams.in_rows(words, style) for words in (data, zeros))
    packing = Packing(4, codes, points, n_groups, 1, rows)
    return Arrangement(_grouped(packing, cols, scale, group_size, None), by_columns=True)


def _packed_int(
    data: Array,
    shape: Shape,
    *,
    scale: Array,
    bits: int,
    group_size: int | None = None,
    zeros: Array | None = None,
    bias: Array | None = None,
    groups: Array | None = None,
    order: Array | None = None,
    signed: bool = False,
    interleaved: bool = False,
) -> Arrangement:
    """With neither `zeros` nor `bias`, the zero point is the middle code."""
    (*stack, rows, cols), n_groups = shape, scale.shape[-1] if scale.ndim else 0
    _words(data, "weight_packed", *stack, rows, n_words(cols, number(bits, "bits", range(1, 9))))
    _require(scale, "weight_scale", OUTPUTS, (*stack, rows, n_groups))
    if stack and (zeros is not None or groups is not None or interleaved):
        raise ValueError("a stack of matrices has no zero points, g_idx or interleaving")
    style, points = _style(signed, interleaved, bits), None
    if zeros is not None:
        _words(zeros, "weight_zero_point", n_words(rows, bits), n_groups)
        points = Streams.in_columns(zeros, DOWN | style)
    if bias is not None:
        _require(bias, "bias", OUTPUTS, scale.shape)
        if signed:
            raise ValueError("signed codes have no bias")
    zero = 1 << bits - 1 if bias is None else 0
    packing = Packing(bits, Streams.in_rows(data, style), points, n_groups, n_groups, 1, zero)
    layout = _grouped(packing, cols, scale, group_size, groups)._replace(bias=bias)
    if order is None:
        return Arrangement(layout)
    if groups is not None:
        raise ValueError("columns that are sorted into an order have no groups of their own")
    order, places = _order_and_places(order, cols)
    packing = packing._replace(groups=places // min(layout.run, max(cols, 1)), places=places)
    return Arrangement(layout._replace(run=max(cols, 1), packing=packing), order=order)


def _grouped(
    packing: Packing, cols: int, scale: Array, group_size: Any, groups: Array | None
) -> Layout:
    """Groups are runs of `group_size` columns, unless `groups` names that of each."""
    n_groups = packing.n_groups
    if groups is None:
        if -(-cols // number(group_size, "group_size")) != n_groups and cols:
            raise ValueError(f"{cols} columns in groups of {group_size} are not {n_groups} groups")
    else:
        groups = _indices(groups, "g_idx", cols, n_groups, "groups")
        group_size = max(int((groups == 0).sum()), 1)
        in_order = (groups == namespace_of(groups).arange(cols) // group_size).all()
        if not in_order or -(-cols // group_size) != n_groups:
            group_size, packing = max(cols, 1), packing._replace(groups=groups.astype(np.int32))
    return Layout(
        "packed_int", packing.codes.words, (), cols, 0, group_size, scale, packing=packing
    )


def _indices(given: Array, name: str, cols: int, limit: int, things: str) -> Array:
    """One for each column. It is a private copy, which nobody can change once it is checked."""
    indices = _require(given, name, ("int32", "int64"), (cols,)).astype(np.int64)
    if cols and not 0 <= indices.min() <= indices.max() < limit:
        col = int(((indices < 0) | (indices >= limit)).argmax())
        raise ValueError(f"{name}[{col}] is {int(indices[col])}, out of range for {limit} {things}")
    return indices


def _order_and_places(given: Array, cols: int) -> tuple[Array, Array]:
    order, xp = _indices(given, "order", cols, cols, "columns"), namespace_of(given)
    places = xp.full(cols, -1, np.int32)
    places[order] = xp.arange(cols, dtype=np.int32)
    if cols and places.min() < 0:
        raise ValueError(f"order does not name column {int(places.argmin())}")
    return order, places


# ---- include/floatx/formats/bitsandbytes.h and transposed_fp4.h ----


def _bnb4(
    data: Array,
    shape: Shape,
    *,
    scale: Array,
    levels: Array,
    group_size: int,
    nested_levels: Array | None = None,
    nested_scale: Array | None = None,
    nested_group_size: int | None = None,
    nested_offset: float | None = None,
) -> Arrangement:
    size, float32 = math.prod(shape), ("float32",)
    n_blocks = -(-size // number(group_size, "blocksize"))
    _require(data, "weight", ("uint8",), (-(-size // 2),))
    _require(levels, "quant_map", float32, (16,))
    layout = Layout("bnb4", data, (), shape[-1], 0, group_size, scale, side=(levels,))
    if nested_levels is None or nested_scale is None:
        _require(scale, "absmax", float32, (n_blocks,))
        return Arrangement(layout)
    nested_run = number(nested_group_size, "nested_blocksize")
    _require(scale, "absmax", ("uint8",), (n_blocks,))
    _require(nested_levels, "nested_quant_map", float32, (256,))
    _require(nested_scale, "nested_absmax", float32, (-(-n_blocks // nested_run),))
    if not isinstance(nested_offset, (int, float)) or not abs(nested_offset) < 2**127:
        raise ValueError(f"nested_offset cannot be {nested_offset!r}")
    offset = namespace_of(data).asarray([nested_offset], np.float32)
    side = (levels, nested_levels, nested_scale, offset)
    return Arrangement(layout._replace(side=side, parameters=(nested_run,)))


def _bnb8(data: Array, shape: Shape, *, scale: Array) -> Arrangement:
    rows, cols = shape
    _require(data, "weight", ("int8",), shape)
    _require(scale, "SCB", OUTPUTS, (rows,))
    return Arrangement(Layout("bnb8", data, (), cols, 0, max(cols, 1), scale))


def _mxfp4_transposed(data: Array, shape: Shape, *, scale: Array) -> Arrangement:
    *experts, rows, cols = shape
    if rows % 32:
        raise ValueError(f"{rows} rows are not a multiple of 32")
    _require(data, "blocks", ("uint8",), (*experts, cols, rows // 2))
    _require(scale, "scales", ("float8_e8m0fnu",), (*experts, cols, rows // 32))
    return Arrangement(Layout("mxfp4_transposed", data, (), cols, 0, 1, scale), by_columns=True)


def _nvfp4_transposed(
    data: Array, shape: Shape, *, scale: Array, global_scale: Array
) -> Arrangement:
    *experts, rows, cols = shape
    if rows % 16:
        raise ValueError(f"{rows} rows are not a multiple of 16")
    _require(data, "weight", ("uint8",), (*experts, rows // 2, cols))
    _require(scale, "weight_scale", ("float8_e4m3fn",), (*experts, rows // 16, cols))
    _require(global_scale, "weight_scale_2", ("float32",), (1,) * global_scale.ndim)
    return Arrangement(
        Layout("nvfp4_transposed", data, (), cols, 0, 1, scale, side=(global_scale,))
    )


ARRANGEMENTS: dict[str, Callable[..., Arrangement]] = {
    "gptq": _gptq,
    "awq": _awq,
    "packed_int": _packed_int,
    "bnb4": _bnb4,
    "bnb8": _bnb8,
    "mxfp4_transposed": _mxfp4_transposed,
    "nvfp4_transposed": _nvfp4_transposed,
}
