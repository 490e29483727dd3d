"""A Layout in the form that kernels take: a structure, and the constants to compile with."""

import ctypes
import functools
import math
from ctypes import c_bool, c_int, c_int64, c_void_p
from types import SimpleNamespace
from typing import Any

from floatx._base.arrays import Array, Shape
from floatx._base.dtypes import dtype_name
from floatx._base.layout import Adjustments, Axis, Layout, Packing, Streams, merged
from floatx._registry.formats import FORMAT_IDS, REGISTRY, takes_int8
from floatx._registry.table import MAX_AXES

from .launch import TILE, WARP, address, by_value, ceil_div, lanes_for
from .places import Places

_OPERANDS = ("scale", "global_scale", "zero_point", "bias")
ABSENT = -1


class Operand(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("format", c_int), ("single", c_bool))


class _Streams(ctypes.Structure):
    _fields_ = (
        ("words", c_void_p),
        ("line_step", c_int64),
        ("word_step", c_int64),
        ("style", c_int),
    )


class _Packing(ctypes.Structure):
    _fields_ = (
        *((name, c_int) for name in ("bits", "zero")),
        *((name, _Streams) for name in ("codes", "zeros")),
        *((name, c_int64) for name in ("n_groups", "row_step", "group_step")),
        *((name, c_void_p) for name in ("groups", "places")),
    )


class _Adjustments(ctypes.Structure):
    _fields_ = (
        *((name, c_bool) for name in ("any", "swap_pairs", "column_divide")),
        ("rotation", c_int),
        *((name, Operand) for name in ("row_scale", "column_scale")),
    )


class _Structure(ctypes.Structure):
    """fx_tensor (include/floatx/api/tensor.h)"""

    _fields_ = (
        ("format", c_int),
        ("data", c_void_p),
        ("end", c_void_p),
        ("rows", c_int64),
        ("cols", c_int64),
        ("n_axes", c_int),
        ("axes", c_int64 * 4 * MAX_AXES),
        *((name, Operand) for name in _OPERANDS),
        ("run", c_int64),
        ("divide", c_bool),
        ("global_divide", c_bool),
        ("first_row", c_int64),
        ("height", c_int64),
        ("in_bands", c_bool),
        ("packing", _Packing),
        ("side", c_void_p * 4),
        ("parameter", c_int64 * 4),
        ("adjustments", _Adjustments),
    )


class Tensor:
    """Kernels take `argument`, and those that read the tensor are compiled with `constants`."""

    places: Places | None = None
    """Where an encoder's rows go, if this is its target and they are not all of its rows."""

    def __init__(self, layout: Layout) -> None:
        if len(layout.axes) > MAX_AXES:
            raise ValueError(f"{len(layout.axes)} axes, where the limit is {MAX_AXES}")
        self.layout, self.rows, self.takes_int8 = layout, layout.rows, takes_int8(layout)
        self.is_rotated = REGISTRY[layout.format].is_rotated
        self.argument, self.constants = by_value(_structure(layout)), _constants(layout)

    @functools.cached_property
    def as_target(self) -> dict[str, int]:
        """`constants`, for a kernel that reads another tensor."""
        return {f"target_{key}": value for key, value in self.constants.items()}

    def changed(self, **attributes: Any) -> "Tensor":
        other = object.__new__(Tensor)
        vars(other).update(vars(self), **attributes)
        return other

    def lanes(self, values_per_lane: int = 16) -> int:
        """How many threads share a tile. It takes a whole warp to undo a rotation."""
        return WARP if self.is_rotated else lanes_for(self.layout.cols, values_per_lane)

    def threads_per_row(self) -> int:
        return ceil_div(self.layout.cols, TILE) * self.lanes()


def matrix(array: Array, format: str) -> Tensor:
    known = _matrix_at(address(array), array.shape, format)
    return known.changed(layout=known.layout._replace(data=array))


@functools.lru_cache(1024)
def _matrix_at(start: int, shape: Shape, format: str) -> Tensor:
    """It holds no memory. Allocators give activations the same few addresses at every step."""
    rows, row_bytes = math.prod(shape[:-1]), REGISTRY[format].row_bytes(shape[-1])
    axes = merged([Axis(rows, row_bytes, max(rows, 1), 0)])
    nowhere: Any = SimpleNamespace(data=SimpleNamespace(ptr=start))
    return Tensor(Layout(format, nowhere, axes, shape[-1], row_bytes))


def placed(target: Tensor, places: Places, divide: bool = False) -> Tensor:
    return target.changed(places=places, as_target=target.as_target | {"target_divide": divide})


def rows_of(array: Array) -> Tensor:
    """Any array as rows of bytes."""
    leading = zip(array.shape[:-1], array.strides[:-1], strict=True)
    axes = merged(Axis(size, stride, size, 0) for size, stride in leading)
    row_bytes = array.shape[-1] * array.itemsize
    return Tensor(Layout("uint8", array, axes, row_bytes, row_bytes))


def _structure(layout: Layout) -> _Structure:
    return _Structure(
        format=FORMAT_IDS[layout.format],
        data=address(layout.data),
        rows=layout.rows,
        cols=layout.cols,
        n_axes=len(layout.axes),
        axes=tuple(map(tuple, layout.axes)),
        run=layout.run,
        divide=layout.divide,
        global_divide=layout.global_divide,
        first_row=layout.first_row,
        height=layout.height,
        packing=_packing(layout.packing) if layout.packing else _Packing(),
        side=tuple(map(address, layout.side)),
        parameter=layout.parameters,
        adjustments=_adjustments(layout.adjustments) if layout.adjustments else _Adjustments(),
        **{name: operand(getattr(layout, name)) for name in _OPERANDS},
    )


def operand(array: Array | None) -> Operand:
    if array is None or not array.size:
        return Operand()
    return Operand(address(array), format_id(array), array.size == 1)


def _adjustments(a: Adjustments) -> _Adjustments:
    factors = (operand(a.row_scale), operand(a.column_scale))
    return _Adjustments(True, a.swap_pairs, a.column_divide, a.rotation, *factors)


def _packing(p: Packing) -> _Packing:
    steps = (p.n_groups, p.row_step, p.group_step)
    streams = (_streams(p.codes), _streams(p.zeros))
    return _Packing(p.bits, p.zero, *streams, *steps, address(p.groups), address(p.places))


def _streams(s: Streams | None) -> _Streams:
    return _Streams(address(s.words), s.line_step, s.word_step, s.style) if s else _Streams()


def _constants(layout: Layout) -> dict[str, int]:
    """See tile.cuh, lane.cuh, trellis.cuh, parts.cuh and reader.cuh."""
    format = REGISTRY[layout.format]
    runs_are_whole = layout.scale is None or layout.run % 4 == 0 or layout.run >= layout.cols
    is_power_of_two, is_whole = (
        layout.run.bit_count() == 1 and layout.run < 2**31,
        layout.run >= layout.cols,
    )
    constants = {
        "format": FORMAT_IDS[layout.format],
        "alignment": _alignment(layout),
        "whole_quads": layout.cols % 4 == 0 and runs_are_whole,
        **{name: format_id(getattr(layout, name)) for name in _OPERANDS},
        "divide": layout.divide,
        "global_divide": layout.global_divide,
        "operand_dtype": FORMAT_IDS["float32"],
        "adjusted": layout.adjustments is not None,
        "rotated": format.is_rotated and any(layout.parameters),
        "run": layout.run if is_power_of_two and layout.scale is not None and not is_whole else 0,
        "one_run": layout.scale is not None and is_whole,
        "flat": len(layout.axes) <= 1,
        "row_blocks": any(axis.block > 1 and axis.scale_stride for axis in layout.axes[-1:]),
        **dict.fromkeys(("code_bits", "code_style", "has_groups", "has_places"), 0),
        **dict.fromkeys(("words_adjoin", "is_nested"), 0),
        **dict.fromkeys(("zero_style", "scale_dtype", "bias_dtype"), ABSENT),
    }
    if format.scales == "parts":
        constants |= {
            "alignment": 4,
            "scale": ABSENT,
            "bias": ABSENT,
            "scale_dtype": constants["scale"],
            "bias_dtype": constants["bias"],
            "run": layout.run if is_power_of_two else 0,
            "is_nested": len(layout.side) > 1,
        }
    if packing := layout.packing:
        constants |= {
            "code_bits": packing.bits,
            "words_adjoin": packing.codes.word_step == 1,
            "code_style": packing.codes.style,
            "zero_style": packing.zeros.style if packing.zeros else ABSENT,
            "has_groups": packing.groups is not None,
            "has_places": packing.places is not None,
        }
    return constants


def _alignment(layout: Layout) -> int:
    """That of every row and block, up to the widest load that would read them."""
    format = REGISTRY[layout.format]
    if format.scales == "none":
        widest = min(4 * format.block_bytes, 16)
    elif format.gguf_type is not None:
        widest = math.gcd(format.block_bytes, format.row_extra_bytes, 4)
    else:
        widest = 4
    strides = (axis.stride for axis in layout.axes)
    return math.gcd(address(layout.data), layout.row_bytes, widest, *strides)


def format_id(array: Array | None) -> int:
    return ABSENT if array is None else FORMAT_IDS[dtype_name(array.dtype)]
