"""Launches the trellis encoder and the rotation."""

from typing import Any

import numpy as np

from floatx._base.arrays import Array
from floatx._base.backend import TCQ_MAPS
from floatx._registry.formats import REGISTRY
from floatx.cuda.launch import WARP, launch_checked, row_alignment
from floatx.cuda.places import launch_writer
from floatx.cuda.tensor import Tensor, rows_of

_GROUP = REGISTRY["tcq3"].block_values


def tcq_encode(
    x: Tensor,
    bits: int,
    levels: Array,
    alpha: float,
    float64: bool,
    out: Array,
    check: bool,
    threads: int,
) -> None:
    _encode(x, rows_of(out), bits, levels, alpha, float64, check)


def tcq_encode_rows(x: Tensor, target: Tensor, alpha: float, float64: bool, check: bool) -> None:
    bits, (levels,) = int(REGISTRY[target.layout.format].bits), target.layout.side
    _encode(x, target, bits, levels, alpha, float64, check)


def tcq_transform(x: Tensor, name: str, out: Array, check: bool, threads: int) -> None:
    launch_checked(
        check and name == "whiten",
        "tcq_transform",
        out.size // 4,
        x.argument,
        out,
        map=TCQ_MAPS.index(name),
        out_alignment=row_alignment(out, 4 * _GROUP, 16),
        **x.constants,
    )


def _encode(
    x: Tensor, out: Tensor, bits: int, levels: Any, alpha: float, float64: bool, check: bool
) -> None:
    launch_writer(
        out.places,
        check,
        "tcq_encode",
        x.rows * x.layout.cols // _GROUP * WARP,
        *(x.argument, out.argument, levels, np.float32(alpha)),
        bits=bits,
        float64=float64,
        **x.constants,
    )
