"""The CUDA back end, with the interface of _cpu.pyi. Nothing in it is public.

The verbs have checked the arguments, and made the arrays' device the current one. No function
synchronises unless it is asked to `check`.
"""

import math
from typing import Any

import numpy as np

try:
    import cupy
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "arrays on a GPU need CuPy: install floatx[cuda13], or floatx[cuda12] for CUDA 12",
        name="cupy",
    ) from error

from .._arrays import Array, contiguous, has_contiguous_rows
from .._bags import MODES, Bags
from .._codebook import GROUP
from .._cpu import SCALE_RULES
from .._formats import find_format
from .._layout import Axis, Layout, merged
from . import _exchange as exchange
from . import _namespace as namespace
from ._launch import FORMAT_IDS, WARP, address, ceil_div, launch, row_alignment
from ._tensor import Tensor

__all__ = ["SCALE_RULES", "Tensor", "exchange", "namespace"]

# From here on, `linear` decodes panels for cuBLAS: with float32 activations, and with int8 ones.
LINEAR_PANEL_ROWS = (17, 33)

_MAX_BATCH = 8  # as in linear.cu
_INT8_BLOCK = 32  # as in activations.cuh
_TRANSPOSED_WIDTH = 128  # as in decode_transposed.cu
_TCQ_MAPS = ("rotate", "unrotate", "whiten")  # fx_tcq_map
_MAXIMA = ("magnitudes", "values", "negated")  # fx_maximum_of


def decode(
    tensor: Tensor,
    indices: Array | None,
    out: Array,
    dtype: str,
    round_operands: bool,
    fresh: bool,
    threads: int,
) -> None:
    n_rows = tensor.rows if indices is None else indices.size
    constants = tensor.constants | _output(out, tensor.layout.cols, dtype)
    if round_operands:
        constants["operand_dtype"] = FORMAT_IDS[dtype]
    arguments = (tensor.argument, indices, n_rows, out)
    launch(
        "decode", n_rows * tensor.threads_per_row(), *arguments, lanes=tensor.lanes(), **constants
    )


def decode_transposed(tensor: Tensor, out: Array, dtype: str, threads: int) -> None:
    cols = tensor.layout.cols
    n_warps = ceil_div(tensor.rows, WARP) * ceil_div(cols, _TRANSPOSED_WIDTH)
    constants = tensor.constants | _output(out, cols, dtype)
    launch("decode_transposed", n_warps * WARP, tensor.argument, out, **constants)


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


def embedding_bag(
    table: Tensor, scale: None, bias: None, bags: Bags, out: Array, fresh: bool, threads: int
) -> bool:
    (n_bags, cols), lanes, indices = out.shape, table.lanes(4), bags.indices
    launch(
        "embedding_bag",
        n_bags * ceil_div(cols, 4 * lanes) * lanes,
        *(table.argument, indices, indices.size, bags.weights, bags.bounds, n_bags),
        *(bags.padding, out),
        lanes=lanes,
        mode=MODES.index(bags.mode),
        index_bytes=indices.itemsize,
        out_alignment=row_alignment(out, 4 * cols, 16),
        **table.constants,
    )
    return True


def block_maxima(source: Tensor, target: Tensor, of: str, fault: Array, threads: int) -> None:
    lanes, run = source.lanes(), target.layout.run
    sharing = lanes if run >= source.layout.cols else math.gcd(run // 4, lanes)
    launch(
        "block_maxima",
        source.rows * source.threads_per_row(),
        *(source.argument, target.argument, fault),
        lanes=lanes,
        sharing=sharing,
        of=_MAXIMA.index(of),
        **source.constants,
        **target.as_target(),
    )


def compute_scales(
    maxima: Array, rule: str, element: str, global_scale: Array | None, scales: Array, threads: int
) -> None:
    launch(
        "compute_scales",
        maxima.size,
        *(maxima, maxima.size, global_scale, scales),
        rule=list(SCALE_RULES).index(rule),
        element=FORMAT_IDS[element],
        dtype=FORMAT_IDS[SCALE_RULES[rule]],
    )


def encode_elements(
    source: Tensor, target: Tensor, saturate: bool, through_bf16: bool, fault: Array, threads: int
) -> None:
    """Unlike the CPU's, this rounds a float64 only once in a plain cast."""
    launch(
        "encode_elements",
        source.rows * source.threads_per_row(),
        *(source.argument, target.argument, fault),
        lanes=source.lanes(),
        saturate=saturate,
        through_bf16=through_bf16,
        **source.constants,
        **target.as_target(),
    )


def encode_rowwise(
    source: Tensor, format: str, out: Array, threads: int, check: bool
) -> int | None:
    refused = _place_for_refusal(check)
    launch(
        "encode_rowwise",
        source.rows * source.lanes(),
        *(source.argument, out, refused),
        bits=int(find_format(format).bits),
        lanes=source.lanes(),
        out_alignment=row_alignment(out, out.shape[-1], 4),
        **source.constants,
    )
    first = _first(refused)
    return None if first < 0 else first


def tcq_encode(
    x: Tensor,
    bits: int,
    levels: Array,
    alpha: float,
    float64: bool,
    out: Array,
    check: bool,
    threads: int,
    rows: Array | None = None,
) -> int:
    """With `rows`, those of `out` are written, as by `put_rows`. They need only be contiguous."""
    refused = _place_for_refusal(check)
    launch(
        "tcq_encode",
        x.rows * x.layout.cols // GROUP * WARP,
        *(x.argument, _rows_of(out).argument, rows, levels, np.float32(alpha), refused),
        bits=bits,
        float64=float64,
        **x.constants,
    )
    return _first(refused)


def tcq_transform(x: Tensor, name: str, out: Array, check: bool, threads: int) -> int:
    refused = _place_for_refusal(check and name == "whiten")
    launch(
        "tcq_transform",
        out.size // 4,
        *(x.argument, out, refused),
        map=_TCQ_MAPS.index(name),
        out_alignment=row_alignment(out, 4 * GROUP, 16),
        **x.constants,
    )
    return _first(refused)


def keep_last_mentions(rows: Array, n_rows: int) -> None:
    """Overwrites with -1 each of the contiguous int64 `rows` that comes again later."""
    claims = cupy.empty(n_rows, np.uint64)
    for step in range(3):
        launch("keep_last_mentions", rows.size, rows, rows.size, claims, n_rows, step)


def put_rows(out: Array, rows: Array, source: Array) -> None:
    """Copies row i of `source` to row `rows[i]` of `out`, if it has one. Rows count in C order."""
    if not source.size:
        return
    target, source = _rows_of(out), contiguous(source)
    item_bytes, item_stride = out.itemsize, out.strides[-1]
    if has_contiguous_rows(out):
        item_bytes = item_stride = math.gcd(target.layout.row_bytes, 4)
    alignment = math.gcd(target.constants["alignment"], address(source), item_bytes, item_stride)
    arguments = (target.argument, item_bytes, item_stride, rows, rows.size, source)
    launch("put_rows", source.nbytes // alignment, *arguments, alignment=alignment)


def _rows_of(array: Array) -> Tensor:
    """Any array as rows of bytes."""
    leading = zip(array.shape[:-1], array.strides[:-1], strict=True)
    axes = merged(Axis(size, stride, size, 0) for size, stride in leading)
    row_bytes = array.shape[-1] * array.itemsize
    return Tensor(Layout("uint8", array, axes, row_bytes, row_bytes))


def _output(out: Array, cols: int, dtype: str) -> dict[str, Any]:
    alignment = row_alignment(out, cols * out.itemsize, 4 * out.itemsize)
    return {"dtype": FORMAT_IDS[dtype], "out_alignment": alignment}


def _place_for_refusal(check: bool) -> Array | None:
    """Kernels take the -1 for the largest unsigned number."""
    return cupy.full(1, -1, np.int64) if check else None


def _first(refused: Array | None) -> int:
    return -1 if refused is None else refused.item()
