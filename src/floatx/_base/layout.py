"""A checked tensor as kernels see it (include/floatx/api/tensor.h), the same for every back end."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from .arrays import Array

# The styles of Streams.
DOWN, INTERLEAVED, ONE_LOW, SIGNED = 1, 2, 4, 8


class Axis(NamedTuple):
    size: int
    stride: int
    """In bytes."""
    block: int
    """How many positions share a scale."""
    scale_stride: int
    """In scales; 0 if one serves the whole axis."""


class Streams(NamedTuple):
    """A matrix of bit fields, each of whose lines is a stream of 32-bit words."""

    words: Array
    line_step: int
    word_step: int
    style: int = 0

    @classmethod
    def in_rows(cls, words: Array, style: int = 0) -> "Streams":
        """Each row of the contiguous `words` is a stream."""
        return cls(words, words.shape[-1], 1, style)

    @classmethod
    def in_columns(cls, words: Array, style: int = 0) -> "Streams":
        return cls(words, 1, words.shape[1], style)


class Packing(NamedTuple):
    """Where the parts of packed integers lie (include/floatx/formats/packed_int.h)."""

    bits: int
    codes: Streams
    zeros: Streams | None
    n_groups: int
    row_step: int
    """Among the scales; likewise `group_step`."""
    group_step: int
    zero: int = 0
    """The zero point, if there are no `zeros`."""
    groups: Array | None = None
    """The int32 group of each column, if groups are not runs of them."""
    places: Array | None = None
    """Where in the row the code of each column is, if not in order."""


class Adjustments(NamedTuple):
    """Steps that follow decoding, in this order."""

    swap_pairs: bool = False
    rotation: int = 0
    row_scale: Array | None = None
    """One for each row."""
    column_scale: Array | None = None
    column_divide: bool = False


class Layout(NamedTuple):
    format: str
    """The kernel's name for it: its own where the user's is a variant."""
    data: Array
    axes: tuple[Axis, ...]
    """All but the last, merged where they can be."""
    cols: int
    row_bytes: int
    run: int = 1
    """How many columns share a scale."""
    scale: Array | None = None
    global_scale: Array | None = None
    zero_point: Array | None = None
    bias: Array | None = None
    divide: bool = False
    global_divide: bool = False
    side: tuple[Array | None, ...] = ()
    parameters: tuple[int, ...] = ()
    adjustments: Adjustments | None = None
    # For a format that is stored in parts, whose axes count rows in `scale_stride`.
    first_row: int = 0
    height: int = 0
    in_bands: bool = False
    packing: Packing | None = None

    @property
    def rows(self) -> int:
        return math.prod(axis.size for axis in self.axes)

    def with_longest_rows(self) -> "Layout":
        """The same values in the same order, with rows joined end to end where that is possible.

        Narrow rows then decode as fast as wide ones. Not for formats that store something per row.
        """
        if not self.axes or self.axes[-1].stride != self.row_bytes:
            return self
        outer = self.axes[-1]
        run = self.run if self.scale is not None else self.cols
        joint_run = _joint_block(outer, Axis(self.cols, 0, run, 1))
        if joint_run is None:
            return self
        return self._replace(
            axes=self.axes[:-1],
            cols=outer.size * self.cols,
            row_bytes=outer.size * self.row_bytes,
            run=joint_run,
        )


def merged(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    """As few axes as number the same rows in the same order."""
    result: list[Axis] = []
    for inner in axes:
        if inner.size == 1:
            continue
        if result and result[-1].stride == inner.size * inner.stride:
            block = _joint_block(result[-1], inner)
            if block is not None:
                outer = result.pop()
                scale_stride = inner.scale_stride or outer.scale_stride
                inner = Axis(outer.size * inner.size, inner.stride, block, scale_stride)
        result.append(inner)
    return tuple(result)


def _joint_block(outer: Axis, inner: Axis) -> int | None:
    """The block of two neighbouring axes taken as one, if their scales then fall in equal runs."""
    if inner.block >= inner.size:
        return outer.block * max(inner.size, 1)
    if outer.block == 1 and inner.size % inner.block == 0:
        return inner.block
    return None
