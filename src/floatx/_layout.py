"""A checked tensor as kernels see it (include/floatx/tensor.h), the same for every back end."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from ._arrays import Array


class Axis(NamedTuple):
    size: int
    stride: int
    """In bytes."""
    block: int
    """How many positions share a scale."""
    scale_stride: int
    """In scales; 0 if one serves the whole axis."""


class Layout(NamedTuple):
    format: str
    """The kernel's name for it: an element format where the user's is a scheme."""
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
