"""A Layout in the form that kernels take: a structure, and the constants to compile with."""

import ctypes
import math
from ctypes import c_bool, c_int, c_int64, c_void_p

import numpy as np

from .. import _cpu
from .._arrays import Array
from .._dtypes import dtype_name
from .._formats import find_format
from .._layout import Layout
from ._launch import FORMAT_IDS, TILE, WARP, address, ceil_div, lanes_for

_OPERANDS = ("scale", "global_scale", "zero_point", "bias")
_ABSENT = -1


class _Operand(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("format", c_int), ("single", c_bool))


class _Structure(ctypes.Structure):
    """fx_tensor (include/floatx/tensor.h)"""

    _fields_ = (
        ("format", c_int),
        ("data", c_void_p),
        ("rows", c_int64),
        ("cols", c_int64),
        ("n_axes", c_int),
        ("axes", c_int64 * 4 * _cpu.MAX_AXES),
        *((name, _Operand) for name in _OPERANDS),
        ("run", c_int64),
        ("divide", c_bool),
        ("global_divide", c_bool),
        ("side", c_void_p * 4),
        ("parameter", c_int64 * 4),
    )


class Tensor:
    """Kernels take `argument`, and those that read the tensor are compiled with `constants`."""

    __slots__ = ("argument", "constants", "is_trellis", "layout", "rows")

    def __init__(self, layout: Layout) -> None:
        if len(layout.axes) > _cpu.MAX_AXES:
            raise ValueError(f"{len(layout.axes)} axes, where the limit is {_cpu.MAX_AXES}")
        self.layout, self.rows = layout, layout.rows
        self.is_trellis = find_format(layout.format).family == "trellis"
        # CuPy passes a NumPy array of one item by value.
        self.argument = np.frombuffer(bytes(_structure(layout)), f"V{ctypes.sizeof(_Structure)}")
        self.constants = _constants(layout)

    def as_target(self) -> dict[str, int]:
        """`constants`, for a kernel that reads another tensor."""
        return {f"target_{key}": value for key, value in self.constants.items()}

    def lanes(self, values_per_lane: int = 16) -> int:
        """How many threads share a tile. It takes a whole warp to undo a rotation."""
        return WARP if self.is_trellis else lanes_for(self.layout.cols, values_per_lane)

    def threads_per_row(self) -> int:
        return ceil_div(self.layout.cols, TILE) * self.lanes()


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
        side=tuple(None if array is None else address(array) for array in layout.side),
        parameter=layout.parameters,
        **{
            name: _Operand(address(array), _format_id(array), array.size == 1)
            for name in _OPERANDS
            if (array := getattr(layout, name)) is not None and array.size
        },
    )


def _constants(layout: Layout) -> dict[str, int]:
    """See tile.cuh, lane.cuh, reader.cuh and read_checkpoint.cuh."""
    format = find_format(layout.format)
    runs_are_whole = layout.scale is None or layout.run % 4 == 0 or layout.run >= layout.cols
    constants = {
        "format": FORMAT_IDS[layout.format],
        "alignment": _alignment(layout),
        "whole_quads": layout.cols % 4 == 0 and runs_are_whole,
        **{name: _format_id(getattr(layout, name)) for name in _OPERANDS},
        "divide": layout.divide,
        "global_divide": layout.global_divide,
        "operand_dtype": FORMAT_IDS["float32"],
        "rotated": format.family == "trellis" and any(layout.parameters),
        **dict.fromkeys(("code_bits", "scale_dtype", "run", "has_second_side"), 0),
    }
    if format.family == "checkpoint":
        constants |= {
            "alignment": 4,
            "scale": _ABSENT,
            "scale_dtype": constants["scale"],
            "code_bits": layout.parameters[2],
            "run": layout.run if layout.run.bit_count() == 1 else 0,
            "has_second_side": len(layout.side) > 1 and layout.side[1] is not None,
        }
    return constants


def _alignment(layout: Layout) -> int:
    """That of every row and block, up to the widest load that would read them."""
    format = find_format(layout.format)
    if format.family == "dense":
        widest = min(4 * format._unit_bytes, 16)
    elif format.family == "gguf":
        widest = math.gcd(format._unit_bytes, format._row_extra_bytes, 4)
    else:
        widest = 4
    strides = (axis.stride for axis in layout.axes)
    return math.gcd(address(layout.data), layout.row_bytes, widest, *strides)


def _format_id(array: Array | None) -> int:
    return _ABSENT if array is None else FORMAT_IDS[dtype_name(array.dtype)]
