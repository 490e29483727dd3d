"""Checks the scales of element formats, and works out which values each one covers."""

import math
import operator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from floatx._base.arrays import Array, Shape
from floatx._base.dtypes import FLOATS, dtype_name
from floatx._interop.arrays import as_array, contiguous, is_aligned
from floatx._interop.devices import beside, converted, gather, namespace_of
from floatx._registry.formats import Traits

OPERANDS = ("scale", "global_scale", "zero_point", "bias")


@dataclass(frozen=True)
class Scales:
    """Scales in their one general form: a grid of the data's rank, with a block for each axis."""

    scale: Array
    block: Shape
    zero_point: Array | None
    """Of the grid's shape, or 0-D; likewise `bias`."""
    bias: Array | None
    global_scale: Array | None
    divide: bool
    global_divide: bool

    def select(self, axis: int, positions: range) -> "Scales":
        """The scales of some positions along an axis, which is kept."""
        block, first = self.block[axis], positions.start
        entries: Any
        if not positions:
            block, entries = 1, slice(0, 0)
        elif first // block == positions[-1] // block:
            block, entries = len(positions), slice(first // block, first // block + 1)
        elif positions.step == 1 and first % block == 0:
            entries = slice(first // block, positions[-1] // block + 1)
        else:  # the cut runs through blocks, which become smaller ones
            run = math.gcd(first, block) if positions.step == 1 else 1
            xp = namespace_of(self.scale)
            block, entries = run, xp.arange(first, positions.stop, positions.step * run) // block
        blocks = (*self.block[:axis], block, *self.block[axis + 1 :])
        return self.indexed((slice(None),) * axis + (entries,), blocks)

    def squeeze(self, axis: int) -> "Scales":
        """The same scales without an axis of one position."""
        blocks = self.block[:axis] + self.block[axis + 1 :]
        return self.indexed((slice(None),) * axis + (0,), blocks)

    def indexed(self, index: tuple[Any, ...], block: Shape) -> "Scales":
        zero_point, bias = (
            a if a is None or a.ndim == 0 else gather(a, index)
            for a in (self.zero_point, self.bias)
        )
        return replace(
            self, scale=gather(self.scale, index), block=block, zero_point=zero_point, bias=bias
        )

    def operands(self) -> dict[str, Array]:
        return {name: array for name in OPERANDS if (array := getattr(self, name)) is not None}

    def steps(self) -> Shape | None:
        """How many entries apart the grid's neighbours lie along each axis, 0 where it has one.

        None if kernels cannot read the grids in place. They take one index for a scale, its zero
        point and its bias, and count that up along a row.
        """
        if not self.scale.size:
            return (0,) * self.scale.ndim
        steps = _steps(self.scale)
        if steps is None or (self.scale.shape[-1] > 1 and steps[-1] != 1):
            return None
        for array in (self.zero_point, self.bias, self.global_scale):
            if array is not None and not (
                _steps(array) == steps if array.size > 1 else is_aligned(array)
            ):
                return None
        return steps

    def packed(self) -> "Scales":
        """With copies in place of the arrays that are not contiguous, and so with `steps`."""
        arrays: dict[str, Any] = {name: contiguous(a) for name, a in self.operands().items()}
        return replace(self, **arrays)


def _steps(grid: Array) -> Shape | None:
    steps, item_bytes = [], grid.itemsize
    for size, stride in zip(grid.shape, grid.strides, strict=True):
        if size > 1 and stride % item_bytes:
            return None
        steps.append(stride // item_bytes if size > 1 else 0)
    return tuple(steps) if is_aligned(grid) else None


def check_scales(
    data: Array,
    format: Traits,
    shape: Shape,
    *,
    scale: Any,
    block: Any,
    axis: int,
    divide: bool,
    global_scale: Any,
    global_divide: bool,
    zero_point: Any,
    bias: Any,
) -> Scales | None:
    """QArray's scale arguments as a `Scales`, or None if the values are the codes themselves."""
    if axis != -2:
        _check_axis(axis, format, shape, scale)
    if global_divide and global_scale is None:
        raise ValueError("global_divide=True needs a global_scale")
    if divide and bias is not None:
        raise ValueError("bias cannot be combined with divide=True")
    if scale is None:
        if format.scale_dtype:
            raise ValueError(f"{format.name} needs a scale for every {format.block} values")
        if block is not None or divide:
            raise ValueError(f"{'divide=True' if divide else 'block'} needs a scale")
        if global_scale is None and zero_point is None and bias is None:
            return None
        scale = 1.0

    shape = shape or (1,)
    if format.scale_dtype:
        given, block = _scheme_scale(data, format, shape, scale, block)
    else:
        given = _numbers(data, scale, "scale")
    grid, block = _grid_and_block(given.shape, shape, block, axis)

    def companion(value: Any, name: str) -> Array | None:
        if value is None:
            return None
        array = _numbers(data, value, name, integers=name == "zero_point")
        if array.shape == given.shape:
            return array.reshape(grid)
        if array.size != 1:
            raise ValueError(f"{name} has shape {array.shape}, not the scale's {given.shape}")
        return array.reshape(())

    if global_scale is not None:
        global_scale = _numbers(data, global_scale, "global_scale")
        if global_scale.size != 1:
            raise ValueError(f"global_scale must be one number, not of shape {global_scale.shape}")
    return Scales(
        scale=given.reshape(grid),
        block=block,
        zero_point=companion(zero_point, "zero_point"),
        bias=companion(bias, "bias"),
        global_scale=global_scale,
        divide=bool(divide),
        global_divide=bool(global_divide),
    )


def full_block(block: Any, shape: Shape) -> Shape:
    """A `block` argument with an entry for each axis of `shape`, and none of them -1."""
    try:
        sizes = tuple(map(operator.index, block if np.iterable(block) else (block,)))
    except TypeError:
        raise TypeError(f"block must be an integer or a tuple of them, not {block!r}") from None
    if not 1 <= len(sizes) <= len(shape) or any(size < 1 and size != -1 for size in sizes):
        raise ValueError(
            f"block must have a positive size, or -1, for each of the last axes of {shape}; "
            f"got {sizes}"
        )
    sizes = (1,) * (len(shape) - len(sizes)) + sizes
    return tuple(max(n if b == -1 else min(b, n), 1) for b, n in zip(sizes, shape, strict=True))


def grid_shape(shape: Shape, block: Shape) -> Shape:
    return tuple(-(-size // run) for size, run in zip(shape, block, strict=True))


def private_copy(scale: Any, name: str) -> Any:
    """A scale argument that neither its owner nor `set_rows` can change under the other."""
    if scale is None or isinstance(scale, (int, float, list, tuple, np.generic)):
        return scale
    array = as_array(scale, name)
    return namespace_of(array).copy(array)


def _numbers(data: Array, value: Any, name: str, integers: bool = False) -> Array:
    array = as_array(value, name)
    is_plain_python = isinstance(value, (int, float, list, tuple))
    if array.dtype.kind in "iu" and (integers or is_plain_python):
        if array.itemsize > 1 or not integers:
            array = converted(array, np.float64)
    elif dtype_name(array.dtype) not in FLOATS:
        is_bytes = array.dtype == np.uint8
        hint = "; view exponent bytes as float8_e8m0fnu, or use mxfp8 or mxfp4" if is_bytes else ""
        raise TypeError(f"{name} must have a float dtype, not {array.dtype}{hint}")
    return beside(data, array, name, value)


def _check_axis(axis: Any, format: Traits, shape: Shape, scale: Any) -> None:
    if not hasattr(axis, "__index__"):
        raise TypeError(f"axis must be an integer, not {axis!r}")
    if not -len(shape) <= axis < len(shape):
        raise ValueError(f"axis {axis} is out of range for shape {shape}")
    if format.scale_dtype:
        raise ValueError(f"{format.name} takes no axis, as its scales run along the last")
    if scale is None or as_array(scale, "scale").ndim > 1:
        raise ValueError("axis is for a 1-D scale; a grid has the data's own axes")


def _scheme_scale(
    data: Array, format: Traits, shape: Shape, scale: Any, block: Any
) -> tuple[Array, Shape]:
    """The scale and block of MXFP8, MXFP4 or NVFP4."""
    assert format.scale_dtype
    fixed = full_block(format.block, shape)
    if block is not None and full_block(block, shape) != fixed:
        raise ValueError(f"{format.name} has a scale for every {format.block} values, not {block}")
    array = beside(data, as_array(scale, "scale"), "scale", scale)
    if array.dtype == np.uint8:
        array = array.view(FLOATS[format.scale_dtype])
    array, grid = _numbers(data, array, "scale"), grid_shape(shape, fixed)
    if array.shape not in (grid, (math.prod(grid),)):
        raise ValueError(
            f"{format.name} of shape {shape} needs a scale of shape {grid}, not {array.shape}"
        )
    return array.reshape(grid), fixed


def _grid_and_block(given: Shape, shape: Shape, block: Any, axis: int) -> tuple[Shape, Shape]:
    """The shape of a scale once it has the data's rank, and the block that each entry covers."""
    rank, grid = len(shape), given
    if given in ((), (1,)):
        grid = (1,) * rank
    elif len(given) == 1 and rank > 1:
        grid = tuple(given[0] if a == axis % rank else 1 for a in range(rank))
    elif len(given) != rank:
        raise ValueError(
            f"a scale for shape {shape} must be one number, 1-D or a grid of rank {rank}, "
            f"not of shape {given}"
        )
    if block is None:
        return grid, tuple(_quotient(n, g, shape, given) for n, g in zip(shape, grid, strict=True))

    n_named = int(np.size(block))
    sizes = full_block(block, shape)
    if len(given) == 1 and rank > 1 and n_named == 1:  # the run of a 1-D scale, along its axis
        (run,) = full_block(block, (shape[axis],))
        sizes = tuple(run if a == axis % rank else max(shape[a], 1) for a in range(rank))
    else:  # above the block's axes, one entry may serve a whole axis
        sizes = tuple(
            max(shape[a], 1) if a < rank - n_named and grid[a] == 1 else sizes[a]
            for a in range(rank)
        )
    expected = grid_shape(shape, sizes)
    if any(g != e and (e, g) != (0, 1) for g, e in zip(grid, expected, strict=True)):
        raise ValueError(
            f"shape {shape} in blocks of {block} needs a scale of shape {expected}, not {given}"
        )
    return grid, sizes


def _quotient(size: int, n_scales: int, shape: Shape, given: Shape) -> int:
    """The block along one axis, where the shapes leave no doubt about it."""
    if n_scales in (1, size):
        return max(size // max(n_scales, 1), 1)
    if not 0 < n_scales < size:
        raise ValueError(f"a scale of shape {given} does not fit values of shape {shape}")
    run, rest = divmod(size, n_scales)
    if rest:
        raise ValueError(
            f"a scale of shape {given} does not divide shape {shape} evenly; "
            "pass block= if the last block is short"
        )
    power_of_two = 1 << (run - 1).bit_length()
    if power_of_two != run and -(-size // power_of_two) == n_scales:
        raise ValueError(
            f"{n_scales} scales for {size} positions may mean blocks of {run}, or of "
            f"{power_of_two} with a short last one; pass block="
        )
    return run
