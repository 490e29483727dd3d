"""Launches products: one kernel to lay out x, and one for all the rest."""

import ctypes
from ctypes import c_uint64, c_void_p

import cupy
import numpy as np

from floatx._base.arrays import Array
from floatx._base.backend import Layer
from floatx._base.layout import Layout
from floatx._registry.formats import REGISTRY
from floatx.cuda.launch import TILE, WARP, address, by_value, ceil_div, launch
from floatx.cuda.tensor import Operand, Tensor, format_id, operand

LINEAR_PANEL_ROWS: tuple[float, float] = (17, 33)

_MAX_BATCH, _MAX_ROWS = 8, 2  # as in linear.cu
_RUN, _FLOAT_TILE_BYTES, _INT8_TILE_BYTES = 32, 4096, 1536  # as in activations.cuh
_SECTOR_ROWS = 8  # whose words fill the least that is fetched, if they are stored by columns
_ENOUGH_WARPS = 2048  # to keep a large card's memory busy


class _Layer(ctypes.Structure):
    """fx_layer (linear.cu)"""

    _fields_ = (
        *((name, c_void_p) for name in ("x", "experts", "out")),
        *((name, Operand) for name in ("row_scale", "bias")),
        *((name, c_uint64) for name in ("n_results", "n_outputs", "results_per_x", "dtype")),
    )


def linear(x: Tensor, weights: Tensor, out: Array, int8: bool, threads: int) -> None:
    apply_layer(x, weights, out, int8, Layer())


def apply_layer(x: Tensor, weights: Tensor, out: Array, int8: bool, layer: Layer) -> None:
    layout, n_outputs = weights.layout, out.shape[-1]
    how = {"int8": int8, "by_runs": int8 or REGISTRY[layout.format].bits < 8 or _is_gguf(layout)}
    how["by_runs"] &= not weights.is_rotated
    n_tiles = x.rows * ceil_div(layout.cols, TILE)
    tiles = cupy.empty(n_tiles * (_INT8_TILE_BYTES if int8 else _FLOAT_TILE_BYTES), np.uint8)
    launch(
        "lay_out_activations",
        n_tiles * TILE // 4,
        *(x.argument, layer.order, tiles),
        rotates=layer.rotates,
        reorders=layer.order is not None,
        **how,
        **x.constants,
    )

    n_results = out.size // n_outputs
    batch = min(1 << (x.rows - 1).bit_length(), _MAX_BATCH) if layer.experts is None else 1
    rows = _MAX_ROWS if batch > 2 and n_outputs >= _ENOUGH_WARPS else 1
    across = 1
    while layout.in_bands and across < _SECTOR_ROWS and n_outputs >= _ENOUGH_WARPS * across * rows:
        across *= 2
    structure = _Layer(
        *map(address, (tiles, layer.experts, out)),
        *map(operand, (layer.row_scale, layer.bias)),
        *(n_results, n_outputs, n_results // x.rows, format_id(out)),
    )
    launch(
        "linear",
        ceil_div(n_results, batch) * ceil_div(n_outputs, across * rows) * WARP,
        *(weights.argument, by_value(structure)),
        batch=batch,
        rows=rows,
        across=across,
        whole_runs=layout.cols % _RUN == 0,
        scales_of_32=_has_scales_of_32(layout),
        **how,
        **weights.constants,
    )


def _is_gguf(layout: Layout) -> bool:
    return REGISTRY[layout.format].family == "gguf"


def _has_scales_of_32(layout: Layout) -> bool:
    if layout.scale is None:
        return not REGISTRY[layout.format].has_scales_of_16
    return layout.run % _RUN == 0 or layout.run >= layout.cols
