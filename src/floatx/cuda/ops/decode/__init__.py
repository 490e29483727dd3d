"""Launches the decoders."""

import cupy
import numpy as np

from floatx._base.arrays import Array
from floatx._registry.formats import FORMAT_IDS
from floatx.cuda.launch import WARP, ceil_div, launch, row_alignment
from floatx.cuda.tensor import Tensor, matrix

_BAND_WIDTH = 128  # as in decode_bands.cu


def decode(
    tensor: Tensor,
    indices: Array | None,
    out: Array,
    dtype: str,
    round_operands: bool,
    fresh: bool,
    threads: int,
) -> None:
    cols = tensor.layout.cols
    alignment = row_alignment(out, cols * out.itemsize, 4 * out.itemsize)
    constants = tensor.constants | {"dtype": FORMAT_IDS[dtype], "out_alignment": alignment}
    if tensor.layout.in_bands and indices is None:
        n_warps = ceil_div(tensor.rows, WARP) * ceil_div(cols, _BAND_WIDTH)
        launch("decode_bands", n_warps * WARP, tensor.argument, out, **constants)
        return
    if round_operands:
        constants["operand_dtype"] = FORMAT_IDS[dtype]
    n_rows = tensor.rows if indices is None else indices.size
    arguments = (tensor.argument, indices, n_rows, out)
    launch(
        "decode", n_rows * tensor.threads_per_row(), *arguments, lanes=tensor.lanes(), **constants
    )


def as_floats(tensor: Tensor) -> Tensor:
    """A decoded copy, for a kernel in which a warp cannot read a trellis format's groups whole."""
    floats = cupy.empty((tensor.rows, tensor.layout.cols), np.float32)
    decode(tensor, None, floats, "float32", False, True, 1)
    return matrix(floats, "float32")
