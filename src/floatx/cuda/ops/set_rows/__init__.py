"""Launches the scattering of rows."""

import math

import cupy
import numpy as np

from floatx._base.arrays import Array, has_contiguous_rows
from floatx.cuda.launch import address, launch
from floatx.cuda.namespace import contiguous
from floatx.cuda.tensor import rows_of


def keep_last_mentions(rows: Array, n_rows: int) -> None:
    claims = cupy.empty(n_rows, np.uint64)
    for step in range(3):
        launch("keep_last_mentions", rows.size, rows, rows.size, claims, n_rows, step)


def put_rows(out: Array, rows: Array, source: Array) -> None:
    if not source.size:
        return
    target, source = rows_of(out), contiguous(source)
    item_bytes, item_stride = out.itemsize, out.strides[-1]
    if has_contiguous_rows(out):
        item_bytes = item_stride = math.gcd(target.layout.row_bytes, 4)
    alignment = math.gcd(target.constants["alignment"], address(source), item_bytes, item_stride)
    arguments = (target.argument, item_bytes, item_stride, rows, rows.size, source)
    launch("put_rows", source.nbytes // alignment, *arguments, alignment=alignment)
