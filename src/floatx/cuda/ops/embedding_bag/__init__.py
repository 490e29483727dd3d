"""Launches pooling."""

import numpy as np

from floatx._base.arrays import Array
from floatx._base.backend import MODES, Bags, Fault
from floatx.cuda.launch import ceil_div, launch, row_alignment
from floatx.cuda.tensor import Tensor


def embedding_bag(
    table: Tensor, bags: Bags, out: Array, fresh: bool, check: bool, threads: int
) -> None:
    if check and not _are_good(bags, table.rows):
        raise Fault(0)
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


def _are_good(bags: Bags, n_rows: int) -> bool:
    """With one synchronisation, and before anything is written."""
    bounds, indices = bags.bounds, bags.indices
    bad = (bounds[0] != 0) | (bounds[-1] != indices.size) | (bounds[1:] < bounds[:-1]).any()
    if indices.size:
        bad |= (indices.min() < 0) | (indices.max().astype(np.int64) >= n_rows)
    return not bad
