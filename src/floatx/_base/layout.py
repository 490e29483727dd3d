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
    """In scales, and so too in zero points and biases; 0 if one serves the whole axis."""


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
        run = self.run if self.scale is not None else self.cols
        joint = _joined(self.axes[-1], Axis(self.cols, 0, run, int(run < self.cols)))
        if joint is None or joint.scale_stride not in (0, 1):
            return self
        row_bytes = self.axes[-1].size * self.row_bytes
        return self._replace(
            axes=self.axes[:-1], cols=joint.size, row_bytes=row_bytes, run=joint.block
        )


def merged(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    """As few axes as number the same rows in the same order."""
    result: list[Axis] = []
    for inner in axes:
        if inner.size == 1:
            continue
        adjoins = result and result[-1].stride == inner.size * inner.stride
        if adjoins and (joint := _joined(result[-1], inner)):
            result[-1] = joint
        else:
            result.append(inner)
    return tuple(result)


def _joined(outer: Axis, inner: Axis) -> Axis | None:
    """Two neighbouring axes as one, if their scales then fall in equal runs, evenly spaced."""
    size = outer.size * inner.size
    if inner.block >= inner.size:
        return Axis(size, inner.stride, outer.block * max(inner.size, 1), outer.scale_stride)
    n_scales, rest = divmod(inner.size, inner.block)
    if outer.block == 1 and not rest and outer.scale_stride == n_scales * inner.scale_stride:
        return inner._replace(size=size)
    return None
