"""Launches the scattering of rows."""

import math

from floatx._base.arrays import Array, has_contiguous_rows
from floatx.cuda.launch import address
from floatx.cuda.namespace import contiguous
from floatx.cuda.places import Places, launch_writer
from floatx.cuda.tensor import rows_of


def put_rows(out: Array, places: Places, source: Array) -> None:
    if not source.size:
        return
    target, source = rows_of(out), contiguous(source)
    item_bytes, item_stride = out.itemsize, out.strides[-1]
    if has_contiguous_rows(out):
        item_bytes = item_stride = math.gcd(target.layout.row_bytes, 4)
    alignment = math.gcd(target.constants["alignment"], address(source), item_bytes, item_stride)
    arguments = (target.argument, item_bytes, item_stride, places.n_mentions, source)
    launch_writer(
        places, False, "put_rows", source.nbytes // alignment, *arguments, alignment=alignment
    )
