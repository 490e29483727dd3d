"""Cuts a tensor of any size into views of bounded size."""

import math
from collections.abc import Iterator
from typing import TypeVar

from floatx._base.arrays import Array
from floatx._qarray.qarray import QArray, values_of, wrap

from .files.stored import Tensor

PIECE_VALUES = 1 << 21

AnyTensor = TypeVar("AnyTensor", QArray, Array)


def can_split_rows(tensor: Tensor) -> bool:
    return not isinstance(tensor, QArray) or values_of(tensor).can_cut_rows


def pieces(tensor: AnyTensor, split_rows: bool = True, most: int = 0) -> Iterator[AnyTensor]:
    """Views that hold the values in order, by default at `most` PIECE_VALUES each. Tensors of one
    shape are cut alike, if `can_split_rows` holds for both or `split_rows` is False."""
    shape, most = tensor.shape, most or PIECE_VALUES
    size = math.prod(shape)
    if size <= most or (len(shape) == 1 and not (split_rows and can_split_rows(tensor))):
        if size:
            yield tensor
    elif size // shape[0] > most:
        for i in range(shape[0]):
            yield from pieces(tensor[i], split_rows, most)
    else:
        # A power of two, so that a cut seldom runs through the block of a scale.
        step = 1 << (most // (size // shape[0])).bit_length() - 1
        for start in range(0, shape[0], step):
            if isinstance(tensor, QArray) and len(shape) == 1:
                yield wrap(values_of(tensor).columns(range(start, min(start + step, size))))
            else:
                yield tensor[start : start + step]
