"""QArrays in the layouts of include/floatx/checkpoint.h, whose rows are not runs of bytes."""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._arrays import Array, as_array, contiguous
from .._backend import backend_of, beside, namespace_of, on_device_of
from .._dtypes import OUTPUTS, dtype_name
from .._formats import find_format
from .._layout import Axis, Layout
from .._output import Output
from .._qarray import QArray
from .._runtime import thread_count
from .._scales import Scales
from .._storage import check_shape

Shape = tuple[int, ...]

_TRANSPOSED = ("gptq", "awq", "mxfp4_transposed")


def n_words(n_fields: int, bits: int) -> int:
    return -(-n_fields * bits // 32)


class _Slots(NamedTuple):
    """The fields of a Layout that differ among the layouts; see checkpoint.h."""

    scale: Array
    run: int = 1
    side: tuple[Array | None, ...] = ()
    bits: int = 4
    variant: int = 0


class PackedArray(QArray):
    """Every view keeps the stored arrays whole, and notes which of their rows it shows.

    Args:
        shape: The decoded shape of the whole.
        view: The number of a view's first row, and the size and step in rows of each of its axes.
        parts: What the layout stores besides `data`.
    """

    __slots__ = ("_first", "_parts", "_slots", "_steps", "_whole")

    @on_device_of("data")
    def __init__(
        self, data: Any, format: str, *, shape: Any, view: Any = None, **parts: Any
    ) -> None:
        self._format, self._whole = find_format(format), check_shape(shape)
        self._array = contiguous(as_array(data, "data"))
        self._parts = {
            name: contiguous(beside(self._array, as_array(part, name), name))
            if hasattr(part, "dtype")
            else part
            for name, part in parts.items()
            if part is not None
        }
        self._scales = self._codebook = self._model = None
        self._owns_scales, self._handles = False, {}
        if not self._whole:
            raise ValueError("shape must have an axis")
        self._slots = _CHECKS[self._format.name](self._array, self._whole, **self._parts)

        *leading, cols = self._whole
        axes = [(size, math.prod(leading[a + 1 :])) for a, size in enumerate(leading)]
        first, axes = (0, axes) if view is None else _check_view(view, math.prod(leading))
        self._first, self._steps = first, tuple(step for _, step in axes)
        self._shape = (*(size for size, _ in axes), cols)

    @property
    def scale(self) -> Any:
        """The scales as they are stored."""
        return self._parts["scale"]

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self._array, self.format, self._options())

    def _options(self) -> dict[str, Any]:
        view = (self._first, tuple(zip(self._shape, self._steps, strict=False)))
        return {"shape": self._whole, "view": view, **self._parts}

    def _arrays(self) -> list[Array]:
        return [self._array, *(part for part in self._parts.values() if hasattr(part, "dtype"))]

    def _with(self, array: Array, shape: Shape, scales: Scales | None) -> "PackedArray":
        other = super()._with(array, shape, scales)
        assert isinstance(other, PackedArray)
        for name in PackedArray.__slots__:
            setattr(other, name, getattr(self, name))
        return other

    def _sliced(self, axis: int, index: slice) -> "PackedArray":
        positions, steps = range(self._shape[axis])[index], list(self._steps)
        shape = (*self._shape[:axis], len(positions), *self._shape[axis + 1 :])
        other = self._with(self._array, shape, None)
        other._first += positions.start * steps[axis] if positions else 0
        steps[axis] *= positions.step if len(positions) > 1 else 1
        other._steps = tuple(steps)
        return other

    def _squeezed(self, axis: int) -> "PackedArray":
        other = self._with(self._array, self._shape[:axis] + self._shape[axis + 1 :], None)
        other._steps = self._steps[:axis] + self._steps[axis + 1 :]
        return other

    def _layout(self) -> Layout:
        scale, run, side, bits, variant = self._slots
        axes = tuple(Axis(n, 0, 1, step) for n, step in zip(self._shape, self._steps, strict=False))
        height = self._whole[-2] if len(self._whole) > 1 else 1
        layout = Layout(self.format, self._array, axes, self._shape[-1], 0, run, scale)
        return layout._replace(side=side, parameters=(self._first, height, bits, variant))

    def _tensor(self, keep_rows: bool = True, rotated: bool = False) -> Any:
        if not self._handles:
            self._handles[True, False] = backend_of(self._array).Tensor(self._layout())
        return self._handles[True, False]

    def _decode(
        self,
        rows: Array | None,
        output: Output,
        threads: int | None,
        round_operands: bool = False,
        rotated: bool = False,
    ) -> Output:
        out = output.array
        is_band = rows is None and self._steps[-1:] == (1,) and self._shape[-2] > 1
        if not (is_band and self.format in _TRANSPOSED and out.size):
            return super()._decode(rows, output, threads, round_operands)
        backend_of(out).decode_transposed(self._tensor(), out, output.dtype, thread_count(threads))
        return output


def _unpickle(data: Array, format: str, options: dict[str, Any]) -> PackedArray:
    return PackedArray(data, format, **options)


def _check_view(view: Any, n_rows: int) -> tuple[int, list[tuple[int, int]]]:
    first, pairs = view
    first = _number(first, "the first row of a view", range(max(n_rows, 1)))
    axes = [(_number(size, "a size", range(2**62)), operator.index(step)) for size, step in pairs]
    reaches = [(size - 1) * step for size, step in axes]
    lowest, highest = (first + sum(pick(0, reach) for reach in reaches) for pick in (min, max))
    is_empty = not all(size for size, _ in axes)
    count = math.prod(size for size, _ in axes)
    if not is_empty and (lowest < 0 or highest >= n_rows or count > n_rows):
        raise ValueError(f"the view {view} does not lie within {n_rows} rows")
    return first, [(size, step if size > 1 and not is_empty else 1) for size, step in axes]


def _require(array: Array, name: str, dtypes: Any, shape: Shape) -> Array:
    if dtype_name(array.dtype) not in dtypes or array.shape != shape:
        raise ValueError(
            f"{name} is {array.dtype} {array.shape}, not {' or '.join(dtypes)} {shape}"
        )
    return array


def _words(array: Array, name: str, *shape: int) -> Array:
    return _require(array, name, ("int32",), shape)


def _number(value: Any, name: str, allowed: Any = range(1, 2**62)) -> int:
    if type(value) is not int or value not in allowed:
        raise ValueError(f"{name} cannot be {value!r}")
    return value


def _groups(groups: Array | None, group_size: Any, cols: int, n_groups: int) -> tuple[int, Any]:
    """The columns to a group, and a private copy of each column's group if they are scattered."""
    if groups is None:
        if -(-cols // _number(group_size, "group_size")) != n_groups and cols:
            raise ValueError(f"{cols} columns in groups of {group_size} are not {n_groups} groups")
        return group_size, None
    groups = _require(groups, "g_idx", ("int32", "int64"), (cols,)).copy()
    if cols and not 0 <= groups.min() <= groups.max() < n_groups:
        col = int(((groups < 0) | (groups >= n_groups)).argmax())
        raise ValueError(f"g_idx[{col}] is {int(groups[col])}, out of range for {n_groups} groups")
    run = max(int((groups == 0).sum()), 1)
    in_order = (groups == namespace_of(groups).arange(cols) // run).all()
    if in_order and -(-cols // run) == n_groups:
        return run, None
    return max(cols, 1), groups.astype(np.int32)


def _gptq(
    data: Array,
    shape: Shape,
    *,
    scale: Array,
    zeros: Array,
    bits: int,
    version: int,
    group_size: int | None = None,
    groups: Array | None = None,
) -> _Slots:
    (rows, cols), n_groups = shape, len(scale)
    _words(data, "qweight", n_words(cols, _number(bits, "bits", (2, 3, 4, 8))), rows)
    _words(zeros, "qzeros", n_groups, n_words(rows, bits))
    _require(scale, "scales", OUTPUTS, (n_groups, rows))
    run, groups = _groups(groups, group_size, cols, n_groups)
    return _Slots(scale, run, (zeros, groups), bits, _number(version, "version", (1, 2)))


def _awq(data: Array, shape: Shape, *, scale: Array, zeros: Array, group_size: int) -> _Slots:
    (rows, cols), n_groups = shape, len(scale)
    _words(data, "qweight", cols, n_words(rows, 4))
    _words(zeros, "qzeros", n_groups, n_words(rows, 4))
    _require(scale, "scales", OUTPUTS, (n_groups, rows))
    return _Slots(scale, _groups(None, group_size, cols, n_groups)[0], (zeros,))


def _packed_int(
    data: Array,
    shape: Shape,
    *,
    scale: Array,
    bits: int,
    group_size: int | None = None,
    zeros: Array | None = None,
    groups: Array | None = None,
) -> _Slots:
    (rows, cols), n_groups = shape, scale.shape[-1] if scale.ndim else 0
    _words(data, "weight_packed", rows, n_words(cols, _number(bits, "bits", range(1, 9))))
    _require(scale, "weight_scale", OUTPUTS, (rows, n_groups))
    if zeros is not None:
        _words(zeros, "weight_zero_point", n_words(rows, bits), n_groups)
    run, groups = _groups(groups, group_size, cols, n_groups)
    return _Slots(scale, run, (zeros, groups), bits, n_groups)


def _bnb4(
    data: Array,
    shape: Shape,
    *,
    scale: Array,
    levels: Array,
    group_size: int,
    nested_levels: Array | None = None,
    nested_scale: Array | None = None,
    nested_group_size: int | None = None,
    nested_offset: float | None = None,
) -> _Slots:
    size, float32 = math.prod(shape), ("float32",)
    n_blocks = -(-size // _number(group_size, "blocksize"))
    _require(data, "weight", ("uint8",), (-(-size // 2),))
    _require(levels, "quant_map", float32, (16,))
    if nested_levels is None or nested_scale is None:
        return _Slots(_require(scale, "absmax", float32, (n_blocks,)), group_size, (levels,))
    nested_run = _number(nested_group_size, "nested_blocksize")
    _require(scale, "absmax", ("uint8",), (n_blocks,))
    _require(nested_levels, "nested_quant_map", float32, (256,))
    _require(nested_scale, "nested_absmax", float32, (-(-n_blocks // nested_run),))
    if not isinstance(nested_offset, (int, float)) or not abs(nested_offset) < 2**127:
        raise ValueError(f"nested_offset cannot be {nested_offset!r}")
    offset = namespace_of(data).asarray([nested_offset], np.float32)
    return _Slots(scale, group_size, (levels, nested_levels, nested_scale, offset), 4, nested_run)


def _bnb8(data: Array, shape: Shape, *, scale: Array) -> _Slots:
    rows, cols = shape
    _require(data, "weight", ("int8",), shape)
    return _Slots(_require(scale, "SCB", OUTPUTS, (rows,)), max(cols, 1), bits=8)


def _mxfp4_transposed(data: Array, shape: Shape, *, scale: Array) -> _Slots:
    *experts, rows, cols = shape
    if rows % 32:
        raise ValueError(f"{rows} rows are not a multiple of 32")
    _require(data, "blocks", ("uint8",), (*experts, cols, rows // 2))
    return _Slots(_require(scale, "scales", ("float8_e8m0fnu",), (*experts, cols, rows // 32)))


_CHECKS: dict[str, Callable[..., _Slots]] = {
    "gptq": _gptq,
    "awq": _awq,
    "packed_int": _packed_int,
    "bnb4": _bnb4,
    "bnb8": _bnb8,
    "mxfp4_transposed": _mxfp4_transposed,
}
