"""Launches pooling: a kernel for each table, and to check them, another."""

import ctypes
import math
from collections.abc import Iterator
from ctypes import c_int64, c_void_p
from typing import NamedTuple

from floatx._base.arrays import Array
from floatx._base.backend import MODES, Bags
from floatx.cuda.launch import WARP, address, by_value, ceil_div, faults, launch, row_alignment
from floatx.cuda.tensor import Tensor


class Tables(NamedTuple):
    matrices: tuple[Tensor, ...]
    remap: tuple[Array | None, ...]


class _Bags(ctypes.Structure):
    """fx_bags (bags.cuh)"""

    _fields_ = (
        *((name, c_void_p) for name in ("indices", "offsets", "remap")),
        *((name, c_int64) for name in ("n_indices", "n_offsets", "n_named", "n_rows")),
        *((name, c_int64) for name in ("first", "batch")),
    )


def embedding_bag(
    tables: Tables, bags: Bags, out: Array, fresh: bool, check: bool, threads: int
) -> None:
    (batch, out_cols), column = out.shape, 0
    parts = list(_by_table(tables, bags, batch))
    if check:  # before anything is written
        with faults() as place:
            for t, (_, argument, constants) in enumerate(parts):
                is_last, n_threads = int(t == len(parts) - 1), max(batch, 1) * WARP
                launch("check_bags", n_threads, argument, is_last, place, **constants)
    for table, argument, constants in parts:
        cols, lanes = table.layout.cols, table.lanes(4)
        launch(
            "embedding_bag",
            batch * ceil_div(cols, 4 * lanes) * lanes,
            *(table.argument, argument, bags.weights, bags.padding, out, out_cols, column),
            lanes=lanes,
            mode=MODES.index(bags.mode),
            out_alignment=row_alignment(out, 4 * math.gcd(out_cols, column, cols), 16),
            **constants,
            **table.constants,
        )
        column += cols


def _by_table(
    tables: Tables, bags: Bags, batch: int
) -> Iterator[tuple[Tensor, Array, dict[str, int]]]:
    """Each table, with its bags as kernels take them and the constants of those."""
    indices, offsets = bags.indices, bags.offsets
    for t, (table, remap) in enumerate(zip(*tables, strict=True)):
        structure = _Bags(
            *(address(indices), address(offsets), address(remap)),
            *(indices.size, offsets.size, table.rows if remap is None else remap.size, table.rows),
            *(t * batch, batch),
        )
        constants = {
            "index_bytes": indices.itemsize,
            "offset_bytes": offsets.itemsize,
            "remap_bytes": 0 if remap is None else remap.itemsize,
        }
        yield table, by_value(structure), constants
