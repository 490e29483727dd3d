"""Error feedback for integers and small floats, whose scales have been chosen already."""

from typing import NamedTuple

import numpy as np

from floatx import _cpu
from floatx._base.arrays import Array
from floatx._qarray.values import Values

from .hessian import Hessian, as_matrix


class Spacing(NamedTuple):
    """Levels lie `precision` times the power of two below them apart, but at least `step`."""

    lowest: float
    highest: float
    precision: float = 0
    step: float = 1


SPACINGS = {
    "float8_e4m3fn": Spacing(-448, 448, 2**-3, 2**-9),
    "float8_e4m3fnuz": Spacing(-240, 240, 2**-3, 2**-10),
    "float8_e5m2": Spacing(-57344, 57344, 2**-2, 2**-16),
    "float8_e5m2fnuz": Spacing(-57344, 57344, 2**-2, 2**-17),
    "float4_e2m1fn_x2": Spacing(-6, 6, 2**-1, 2**-1),
    "int8": Spacing(-127, 127),
    "uint8": Spacing(0, 255),
    "uint4_x2": Spacing(0, 15),
}


def feed_back(
    x: Values,
    spacing: Spacing,
    scale: Array,
    bias: Array | None,
    group: int,
    hessian: Hessian,
    threads: int,
) -> Array:
    """The level of each value of `x`, which is finite. It stands for `level * scale + bias`, of
    which each row has one for every `group` columns."""
    levels = np.empty(x.shape, np.float32)
    scales = np.ascontiguousarray(scale, np.float32)
    biases = None if bias is None else np.ascontiguousarray(bias, np.float32)
    if levels.size:
        values, feedback = as_matrix(x, threads), hessian.feedback()
        _cpu.feed_levels(values, spacing, scales, biases, group, feedback, levels, threads)
    return levels
