"""Launches products."""

import cupy
import numpy as np

from floatx._base.arrays import Array
from floatx.cuda.launch import WARP, ceil_div, launch
from floatx.cuda.tensor import Tensor

LINEAR_PANEL_ROWS: tuple[float, float] = (17, 33)

_MAX_BATCH = 8  # as in linear.cu
_INT8_BLOCK = 32  # as in activations.cuh


def linear(x: Tensor, weights: Tensor, out: Array, int8: bool, threads: int) -> None:
    cols = x.layout.cols
    size = x.rows * ceil_div(cols, _INT8_BLOCK) * _INT8_BLOCK
    values, codes, summaries = cupy.empty(size, np.float32), None, None
    if int8:
        codes, summaries = cupy.empty(size, np.int8), cupy.empty((size // 16, 2), np.float32)
    laid_out = (values, codes, summaries)
    n_threads = x.rows * ceil_div(cols, 4 * WARP) * WARP
    launch("lay_out_activations", n_threads, x.argument, *laid_out, int8=int8, **x.constants)

    batch = min(1 << (x.rows - 1).bit_length(), _MAX_BATCH)
    for first in range(0, x.rows, batch):
        arguments = (weights.argument, *laid_out, first, min(first + batch, x.rows), out)
        launch(
            "linear", weights.rows * WARP, *arguments, batch=batch, int8=int8, **weights.constants
        )
