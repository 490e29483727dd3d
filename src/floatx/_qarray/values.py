"""What a QArray holds, and the verbs work on."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from floatx._base.arrays import Array, Shape, has_contiguous_rows
from floatx._base.backend import Handle
from floatx._base.dtypes import dtype_name
from floatx._base.layout import Adjustments, Axis, Layout, merged
from floatx._interop.arrays import (
    contiguous,
    empty_model,
    exposed,
    is_contiguous,
    is_torch,
    on_host,
)
from floatx._interop.devices import backend_of, moved, running_beside
from floatx._interop.loans import Loans, borrow
from floatx._interop.output import Output
from floatx._interop.runtime import thread_count
from floatx._registry.formats import REGISTRY, Traits, find_format

from .adjustments import check_adjustments, of_rows
from .codebook import Codebook, codebook_for, decoding_tables
from .indices import leading_indices
from .parts import Parts, check_parts
from .scales import Scales, check_scales
from .storage import check_storage, readable

# Gathering a row costs about as much as copying this many along with all the others.
_GATHER_COST = 8
_SMALL_TABLE_BYTES = 1 << 18  # copying so few is as quick as gathering any


class Values:
    """Data with all that is needed to decode it, which is known to fit. `describe` checks that."""

    __slots__ = (
        "_handles",
        "_matrices",
        "adjustments",
        "codebook",
        "data",
        "format",
        "loans",
        "model",
        "owns_scales",
        "parts",
        "scales",
        "shape",
    )

    def __init__(
        self,
        data: Array,
        format: Traits,
        shape: Shape,
        codebook: Codebook | None = None,
        model: Any = None,
    ) -> None:
        self.data, self.format, self.shape, self.codebook = data, format, shape, codebook
        self.model = model
        """A PyTorch tensor if the values came as one: results come back in kind."""
        self.loans: Loans | None = None
        """Of the tensors whose memory the arrays lie in, if they are kept beyond one call."""
        self.scales: Scales | None = None
        self.owns_scales = False
        """Whether each scale belongs to one row. Views inherit it from their parent."""
        self.parts: Parts | None = None
        self.adjustments: Adjustments | None = None
        self._handles: dict[tuple[bool, bool], Handle] = {}
        self._matrices: dict[int, Values] = {}

    def options(self) -> dict[str, Any]:
        """What `rebuild` needs to make these values, besides `data` and `format`."""
        adjusting = self.adjustments._asdict() if self.adjustments else {}
        options = {k: v for k, v in adjusting.items() if hasattr(v, "dtype") or v}
        if self.parts:
            return self.parts.options(self.shape) | options
        scaling = vars(self.scales) if self.scales else {}
        stored = {"shape": self.shape, **scaling, "codebook": self.codebook}
        return {k: v for k, v in stored.items() if v is not None and v is not False} | options

    def apart(self) -> tuple[dict[str, Array], dict[str, Any]]:
        """`options`, as those that are arrays and those that JSON can hold."""
        options = self.options()
        if self.codebook:
            options["codebook"] = self.codebook.levels
        arrays = {name: option for name, option in options.items() if hasattr(option, "dtype")}
        return arrays, {name: option for name, option in options.items() if name not in arrays}

    def operand(self, name: str) -> Array | None:
        """The scale, global scale, zero point or bias."""
        return self.parts.given.get(name) if self.parts else getattr(self.scales, name, None)

    def arrays(self) -> list[Array]:
        arrays: list[Array | None] = [self.data, *(self.parts.arrays() if self.parts else ())]
        if s := self.scales:
            arrays += (s.scale, s.global_scale, s.zero_point, s.bias)
        if a := self.adjustments:
            arrays += (a.row_scale, a.column_scale)
        return [array for array in arrays if array is not None]

    # ---- Where the arrays lie ----

    def moved_to(self, device: str) -> "Values":
        other = self._with_each_array(lambda array: moved(array, device, self.model is not None))
        return (
            other if self.model is None else other.in_kind(self.model.new_empty(0, device=device))
        )

    def followed(self) -> "Values":
        """The same values, where PyTorch has moved them to."""
        assert self.loans
        renewed = self.loans.renewed()
        other = self._with_each_array(self.loans.followed)
        other.model, other.loans = self.model, renewed
        return other

    def in_kind(self, model: Any) -> "Values":
        """Makes values whose arrays are floatx's own give results like `model`."""
        self.model = empty_model(model)
        if self.model is not None and on_host(self.data):
            self.loans = Loans(own=self.arrays())
        return self

    def exposed(self, array: Array) -> Any:
        """One of the arrays, as the user is to see it."""
        loans, model = self.loans, self.model
        tensor = loans.tensor_of(array, model) if loans and model is not None else None
        return exposed(model, array) if tensor is None else tensor

    def _with_each_array(self, change: Callable[[Array], Array]) -> "Values":
        options = {k: change(v) if hasattr(v, "dtype") else v for k, v in self.options().items()}
        data = change(self.data)
        with running_beside(data):
            other = rebuild(data, self.format, **options)
        other.owns_scales = self.scales is not None and self.owns_scales
        return other

    # ---- Views ----

    def viewing(
        self,
        data: Array,
        shape: Shape,
        scales: Scales | None = None,
        parts: Parts | None = None,
        adjustments: Adjustments | None = None,
    ) -> "Values":
        other = Values(data, self.format, shape, self.codebook, self.model)
        other.scales, other.owns_scales = scales, self.owns_scales
        other.parts, other.adjustments, other.loans = parts, adjustments, self.loans
        return other

    def __getitem__(self, key: Any) -> "Values":
        result = self.viewing(self.data, self.shape, self.scales, self.parts, self.adjustments)
        for axis, index in reversed(list(enumerate(leading_indices(key, self.shape)))):
            if isinstance(index, slice):
                result = result.sliced(axis, index)
            else:
                result = result.sliced(axis, slice(index, index + 1)).squeezed(axis)
        return result

    def sliced(self, axis: int, index: slice) -> "Values":
        positions = range(self.shape[axis])[index]
        shape = (*self.shape[:axis], len(positions), *self.shape[axis + 1 :])
        key, scales = (slice(None),) * axis + (index,), self.scales
        adjustments = of_rows(self.adjustments, key)
        if self.parts:
            parts = self.parts.select(axis, positions)
            return self.viewing(self.data, shape, None, parts, adjustments)
        if scales and self.owns_scales:  # never a copy, as set_rows writes through it
            scales = scales.indexed(key, scales.block)
        elif scales:
            scales = scales.select(axis, positions)
        return self.viewing(self.data[key], shape, scales, None, adjustments)

    def squeezed(self, axis: int) -> "Values":
        shape = self.shape[:axis] + self.shape[axis + 1 :]
        adjustments = of_rows(self.adjustments, (slice(None),) * axis + (0,))
        if self.parts:
            return self.viewing(self.data, shape, None, self.parts.squeeze(axis), adjustments)
        scales = self.scales and self.scales.squeeze(axis)
        return self.viewing(self.data.squeeze(axis), shape, scales, None, adjustments)

    def matrix(self, number: int) -> "Values":
        """`self[number]`, which is kept with its handle. Unlike a slice, it copies no scale."""
        if number not in self._matrices:
            self._matrices[number] = self[number]
        return self._matrices[number]

    def gathered(self, rows: Array) -> "Values":
        """A matrix with copies of the rows of those flat numbers. Not for `parts`."""
        index, scales = np.unravel_index(rows.reshape(-1), self.shape[:-1]), self.scales
        if scales:
            entries = tuple(i // block for i, block in zip(index, scales.block, strict=False))
            scales = scales.indexed(entries, (1, scales.block[-1]))
        shape, adjustments = (rows.size, self.shape[-1]), of_rows(self.adjustments, index)
        return self.viewing(self.data[index], shape, scales, None, adjustments)

    @property
    def can_cut_rows(self) -> bool:
        """Whether a row is nothing but a run of blocks, which can be cut or joined."""
        return not (self.parts or self.adjustments or self.format.row_extra_bytes)

    def columns(self, columns: range) -> "Values":
        """Whole blocks of a single row, if `can_cut_rows`."""
        begin, end = (
            self.format.row_bytes(col) // self.data.itemsize
            for col in (columns.start, columns.stop)
        )
        scales = self.scales and self.scales.select(0, columns)
        return self.viewing(self.data[begin:end], (len(columns),), scales)

    # ---- For the back ends ----

    def layout(self, as_stored: bool = False) -> Layout:
        """`as_stored` leaves out the last steps, which a product can take on x and on its result
        instead: undoing a rotation, putting columns back in order, and the adjustments."""
        layout = self.parts.layout(self.shape, as_stored) if self.parts else self._rows(as_stored)
        if as_stored or not (adjustments := self.adjustments):
            return layout
        if adjustments.row_scale is not None:
            adjustments = adjustments._replace(row_scale=contiguous(adjustments.row_scale))
        return layout._replace(adjustments=adjustments, in_bands=False)

    def _rows(self, as_stored: bool) -> Layout:
        data, shape, scales = readable(self.data), self.shape or (1,), self.scales
        steps = scales.steps() if scales else (0,) * len(shape)
        if scales and steps is None:
            scales = scales.packed()
            steps = scales.steps()
        assert steps is not None
        block = scales.block if scales else shape
        axes = [
            Axis(shape[a], data.strides[a], block[a] if steps[a] else max(shape[a], 1), steps[a])
            for a in range(len(shape) - 1)
        ]
        row_bytes = self.format.row_bytes(shape[-1])
        layout = Layout(self.format.kernel, data, merged(axes), shape[-1], row_bytes)
        if self.codebook:
            return layout._replace(
                side=decoding_tables(self.codebook, data), parameters=(as_stored,)
            )
        if scales is None:
            return layout
        operands: dict[str, Any] = scales.operands()
        return layout._replace(
            run=block[-1], divide=scales.divide, global_divide=scales.global_divide, **operands
        )

    def handle(self, keep_rows: bool = True, as_stored: bool = False) -> Handle:
        """The back end's `Tensor`. Without `keep_rows`, only the order of the values is kept."""
        if handle := self._handles.get((keep_rows, as_stored)):
            return handle
        layout = self.layout(as_stored)
        if not keep_rows and self.can_cut_rows:
            layout = layout.with_longest_rows()
        handle = backend_of(self.data).Tensor(layout)
        # A copy that was made for the kernels would go stale if the original changed.
        used = (*layout, *(layout.adjustments or self.adjustments or ()))
        if self.parts or all(any(mine is array for array in used) for mine in self.arrays()):
            self._handles[keep_rows, as_stored] = handle
        return handle

    def should_gather(self, n_rows: int) -> bool:
        """Whether so many rows are better `gathered` than read through a handle, which copies all
        of an array that kernels cannot read in place."""
        if self._handles or self.data.nbytes <= _SMALL_TABLE_BYTES or not on_host(self.data):
            return False
        return not self.is_read_in_place() and _GATHER_COST * n_rows < math.prod(self.shape[:-1])

    def is_read_in_place(self) -> bool:
        row_scale = self.adjustments.row_scale if self.adjustments else None
        return (
            self.parts is not None
            or not self.data.size
            or (
                has_contiguous_rows(self.data)
                and (self.scales is None or self.scales.steps() is not None)
                and (row_scale is None or is_contiguous(row_scale))
            )
        )

    def decode(
        self,
        rows: Array | None,
        output: Output,
        threads: int | None,
        round_operands: bool = False,
        as_stored: bool = False,
    ) -> Output:
        """Fills `output` with the rows of those flat numbers, or with all for None."""
        out, threads = output.array, thread_count(threads)
        if rows is not None and self.should_gather(rows.size):
            return self.gathered(rows).decode(None, output, threads, round_operands, as_stored)
        if out.size:
            handle = self.handle(rows is not None, as_stored)
            backend_of(out).decode(
                handle, rows, out, output.dtype, round_operands, output.fresh, threads
            )
        return output

    def decoded(self, threads: int | None = None, dtype: str = "float32") -> Array:
        """As a new array."""
        return self.decode(None, Output(None, self.shape, dtype, [self.data]), threads).array


def floats(array: Array) -> Values:
    return Values(array, REGISTRY[dtype_name(array.dtype)], array.shape)


def handle_of(array: Array) -> Handle:
    """A quicker `floats(array).handle()`, for an argument that is new at each call."""
    if array.ndim and is_contiguous(array):
        return backend_of(array).matrix(array, dtype_name(array.dtype))
    return floats(array).handle()


def decode_floats(array: Array, output: Output, threads: int) -> Output:
    """Likewise for `floats(array).decode`."""
    if (out := output.array).size:
        backend_of(out).decode(
            handle_of(array), None, out, output.dtype, False, output.fresh, threads
        )
    return output


def describe(
    data: Any,
    format: Any = None,
    *,
    shape: Any = None,
    scale: Any = None,
    block: Any = None,
    axis: int = -2,
    divide: bool = False,
    global_scale: Any = None,
    global_divide: bool = False,
    zero_point: Any = None,
    bias: Any = None,
    codebook: Any = None,
) -> Values:
    """Checks QArray's arguments."""
    values = Values(*check_storage(data, format, shape), model=data if is_torch(data) else None)
    traits = values.format
    scaling = {
        "scale": scale,
        "block": block,
        "divide": divide,
        "global_scale": global_scale,
        "global_divide": global_divide,
        "zero_point": zero_point,
        "bias": bias,
    }
    if traits.scales == "beside":
        values.scales = check_scales(values.data, traits, values.shape, axis=axis, **scaling)
    else:
        for name, value in {**scaling, "axis": None if axis == -2 else axis}.items():
            if value is not None and value is not False:
                raise ValueError(f"{name} is for element formats, not {traits.name}")
    if scales := values.scales:
        is_grid = scales.scale.size > 1 or np.iterable(scale)  # which unbinds a whole tensor
        values.owns_scales = is_grid and set(scales.block[:-1]) <= {1}
    if traits.has_codebook:
        values.codebook = codebook_for(traits, codebook)
    elif codebook is not None:
        raise ValueError(f"codebook is for trellis formats, not {traits.name}")
    return values


def rebuild(data: Any, format: Any, **options: Any) -> Values:
    """As `describe`, with the options of `check_adjustments`, and for every format: one that is
    stored in parts takes those as its options."""
    traits, arguments = find_format(format), (data, *options.values())
    adjusting = {name: options.pop(name) for name in Adjustments._fields if name in options}
    if traits.scales == "parts":
        parts, shape = check_parts(data, traits.name, **options)
        values = Values(parts.whole.data, traits, shape)
        values.parts = parts
    else:
        values = describe(data, traits, **options)
    if any(hasattr(option, "dtype") or option for option in adjusting.values()):
        values.adjustments = check_adjustments(values.data, traits, values.shape, **adjusting)
    values.loans = borrow(*arguments)
    return values
