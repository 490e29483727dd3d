"""Launches the trellis encoder and the rotation."""

import numpy as np

from floatx._base.arrays import Array
from floatx._base.backend import TCQ_MAPS
from floatx._registry.formats import REGISTRY
from floatx.cuda.launch import WARP, launch_checked, row_alignment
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
    _encode(x, bits, levels, alpha, float64, out, None, check)


def tcq_encode_rows(
    x: Tensor, bits: int, levels: Array, alpha: float, float64: bool, out: Array, rows: Array
) -> None:
    _encode(x, bits, levels, alpha, float64, out, rows, False)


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
    x: Tensor,
    bits: int,
    levels: Array,
    alpha: float,
    float64: bool,
    out: Array,
    rows: Array | None,
    check: bool,
) -> None:
    launch_checked(
        check,
        "tcq_encode",
        x.rows * x.layout.cols // _GROUP * WARP,
        *(x.argument, rows_of(out).argument, rows, levels, np.float32(alpha)),
        bits=bits,
        float64=float64,
        **x.constants,
    )
