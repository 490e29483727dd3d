"""The value type."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ._arrays import Array, contiguous, empty_model, exposed, is_torch
from ._backend import backend_of, check_device, device_of, moved, namespace_of, on_device_of
from ._codebook import Codebook, codebook_for
from ._formats import Format
from ._indices import leading_indices
from ._layout import Axis, Layout, merged
from ._output import Output
from ._runtime import thread_count
from ._scales import Scales, check_scales
from ._storage import check_storage, readable


class QArray:
    """Quantised values, with all that is needed to decode them. It shares `data`'s memory.

    Args:
        data: The stored bytes: an array whose last axis is one row, or a buffer.
        format: A name from `formats()`. It may be left out if `data` has an FP8 dtype.
        shape: The decoded shape, where `data` does not tell it.
        scale: For element formats: one number, a 1-D array along `axis`, or a grid of the data's
            rank. A value is `(code - zero_point) * scale + bias`.
        block: How much of each trailing axis one scale covers; -1 is the whole axis. The last
            block of an axis may be short. By default, the quotient of the shapes.
        axis: The axis of a 1-D scale.
        divide: Divide by the scale instead.
        global_scale: One number, by which the scale is first multiplied.
        global_divide: Divide the scale by it instead.
        zero_point: Of the scale's shape, or one number.
        bias: Of the scale's shape, or one number; added in one fused multiply-add.
        codebook: For trellis formats, the `tcq.Codebook` that encoded the data, or its levels.
    """

    __module__ = "floatx"
    __slots__ = (
        "_array",
        "_codebook",
        "_format",
        "_handles",
        "_model",
        "_owns_scales",
        "_scales",
        "_shape",
    )

    _array: Array
    _format: Format
    _shape: tuple[int, ...]
    _scales: Scales | None
    _owns_scales: bool
    """Whether each scale belongs to one row. Views inherit it, as their parent's rows count too."""
    _codebook: Codebook | None
    _model: Any
    """A PyTorch tensor if the values came as one: results come back in kind."""
    _handles: dict[tuple[bool, bool], Any]

    @on_device_of("data")
    def __init__(
        self,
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
    ) -> None:
        self._array, self._format, self._shape = check_storage(data, format, shape)
        self._model = data if is_torch(data) else None
        self._handles = {}
        scaling = {
            "scale": scale,
            "block": block,
            "divide": divide,
            "global_scale": global_scale,
            "global_divide": global_divide,
            "zero_point": zero_point,
            "bias": bias,
        }
        if self._format.family == "element":
            self._scales = check_scales(
                self._array, self._format, self._shape, axis=axis, **scaling
            )
        else:
            self._scales = None
            for name, value in {**scaling, "axis": None if axis == -2 else axis}.items():
                if value is not None and value is not False:
                    raise ValueError(f"{name} is for element formats, not {self.format}")
        self._owns_scales = bool(
            self._scales and np.iterable(scale) and set(self._scales.block[:-1]) <= {1}
        )
        is_trellis = self._format.family == "trellis"
        if codebook is not None and not is_trellis:
            raise ValueError(f"codebook is for trellis formats, not {self.format}")
        self._codebook = codebook_for(self._format, codebook) if is_trellis else None

    @classmethod
    def _of(
        cls, array: Array, format: Format, shape: tuple[int, ...], codebook: Codebook | None = None
    ) -> "QArray":
        """A QArray without scales, from parts that are known to fit."""
        q = object.__new__(cls)
        q._array, q._format, q._shape, q._codebook = array, format, shape, codebook
        q._scales, q._owns_scales, q._model, q._handles = None, False, None, {}
        return q

    @property
    def data(self) -> Any:
        """The stored bytes, a row to the last axis."""
        return exposed(self._model, self._array)

    @property
    def format(self) -> str:
        return self._format.name

    @property
    def shape(self) -> tuple[int, ...]:
        """The decoded shape."""
        return self._shape

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def scale(self) -> Any:
        """The scale as a grid of the data's rank, or None."""
        return self._operand("scale")

    @property
    def block(self) -> tuple[int, ...] | None:
        """How much of each axis one entry of `scale` covers, or None."""
        return self._scales.block if self._scales else None

    @property
    def global_scale(self) -> Any:
        return self._operand("global_scale")

    @property
    def zero_point(self) -> Any:
        return self._operand("zero_point")

    @property
    def bias(self) -> Any:
        return self._operand("bias")

    @property
    def divide(self) -> bool:
        return bool(self._scales and self._scales.divide)

    @property
    def global_divide(self) -> bool:
        return bool(self._scales and self._scales.global_divide)

    @property
    def codebook(self) -> Codebook | None:
        """The codebook of a trellis format, or None."""
        return self._codebook

    @property
    def nbytes(self) -> int:
        """The size of the data and of all that lies beside it. A codebook is not counted."""
        return sum(array.nbytes for array in self._arrays())

    @property
    def device(self) -> str:
        """Where the data is: "cpu", or such as "cuda:0"."""
        return device_of(self._array)

    def to(self, device: Any) -> "QArray":
        """This QArray, or a copy if it is not on `device`: "cpu", "cuda" or such as "cuda:1"."""
        device = check_device(device)
        if device == self.device:
            return self
        options: dict[str, Any] = {
            k: moved(v, device) if hasattr(v, "dtype") else v for k, v in self._options().items()
        }
        other = type(self)(moved(self._array, device), self.format, **options)
        other._owns_scales = self._scales is not None and self._owns_scales
        other._model = None if self._model is None else self._model.new_empty(0, device=device)
        return other

    def __len__(self) -> int:
        if not self._shape:
            raise TypeError("a QArray of rank 0 has no length")
        return self._shape[0]

    def __iter__(self) -> Iterator["QArray"]:
        # Python's own iteration would take __getitem__'s IndexError for the end of an empty row.
        if self.ndim < 2:
            raise TypeError(f"a QArray of shape {self._shape} has no rows; dequantize first")
        return (self[i] for i in range(len(self)))

    @on_device_of("self")
    def __getitem__(self, key: Any) -> "QArray":
        """A view of some rows: integers and slices, on any axis but the last."""
        result = self._with(self._array, self._shape, self._scales)
        for axis, index in reversed(list(enumerate(leading_indices(key, self._shape)))):
            if isinstance(index, slice):
                result = result._sliced(axis, index)
            else:
                result = result._sliced(axis, slice(index, index + 1))._squeezed(axis)
        return result

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a QArray must be decoded, which is a copy")
        if namespace_of(self._array) is not np:
            raise TypeError("this QArray is on a GPU; use floatx.dequantize, then move the result")
        values = self._decode(None, Output(None, self._shape, None, [self._array]), None).array
        return values if dtype is None else values.astype(dtype, copy=False)

    def __repr__(self) -> str:
        beside = {"block": self.block, "codebook": self._codebook}
        extra = "".join(f", {name}={value}" for name, value in beside.items() if value)
        return f"QArray({self.format!r}, shape={self._shape}{extra}, nbytes={self.nbytes})"

    def __reduce__(self) -> tuple[Any, ...]:
        # Through the constructor, so that a pickle outlives changes to the private state.
        # As NumPy's arrays, since PyTorch cannot unpickle a tensor of FP8.
        model = empty_model(self._model)
        return _unpickle, (self._array, self.format, self._options(), model, self._owns_scales)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # CuPy cannot unpickle an array of FP8.
        return (
            self.__reduce__()
            if self.device == "cpu"
            else (QArray.to, (self.to("cpu"), self.device))
        )

    def _options(self) -> dict[str, Any]:
        """The keyword arguments that, with `data` and `format`, rebuild this QArray."""
        scaling = vars(self._scales) if self._scales else {}
        options = {"shape": self._shape, **scaling, "codebook": self._codebook}
        return {k: v for k, v in options.items() if v is not None and v is not False}

    def _operand(self, name: str) -> Any:
        array = getattr(self._scales, name, None)
        return None if array is None else exposed(self._model, array)

    def _arrays(self) -> list[Array]:
        s = self._scales
        if s is None:
            return [self._array]
        arrays = (self._array, s.scale, s.global_scale, s.zero_point, s.bias)
        return [array for array in arrays if array is not None]

    def _with(self, array: Array, shape: tuple[int, ...], scales: Scales | None) -> "QArray":
        other = self._of(array, self._format, shape, self._codebook)
        other._scales, other._owns_scales, other._model = scales, self._owns_scales, self._model
        return other

    def _sliced(self, axis: int, index: slice) -> "QArray":
        positions = range(self._shape[axis])[index]
        key, scales = (slice(None),) * axis + (index,), self._scales
        if scales and self._owns_scales:  # never a copy, as set_rows writes through it
            scales = scales._indexed(key, scales.block)
        elif scales:
            scales = scales.select(axis, positions)
        shape = (*self._shape[:axis], len(positions), *self._shape[axis + 1 :])
        return self._with(self._array[key], shape, scales)

    def _squeezed(self, axis: int) -> "QArray":
        return self._with(
            self._array.squeeze(axis),
            self._shape[:axis] + self._shape[axis + 1 :],
            self._scales and self._scales.squeeze(axis),
        )

    def _layout(self) -> Layout:
        data, shape, scales = readable(self._array), self._shape or (1,), self._scales
        block = scales.block if scales else tuple(max(size, 1) for size in shape)
        axes, n_scales = [], -(-shape[-1] // block[-1])
        for a in reversed(range(len(shape) - 1)):
            count = -(-shape[a] // block[a])
            axes.append(Axis(shape[a], data.strides[a], block[a], n_scales if count > 1 else 0))
            n_scales *= count
        row_bytes = self._format._row_bytes(shape[-1])
        layout = Layout(self._format._kernel, data, merged(axes[::-1]), shape[-1], row_bytes)
        if self._codebook:
            return layout._replace(side=self._codebook._tables(data))
        if scales is None:
            return layout
        operands: dict[str, Any] = {
            name: contiguous(array)
            for name in ("scale", "global_scale", "zero_point", "bias")
            if (array := getattr(scales, name)) is not None
        }
        return layout._replace(
            run=block[-1], divide=scales.divide, global_divide=scales.global_divide, **operands
        )

    def _tensor(self, keep_rows: bool = True, rotated: bool = False) -> Any:
        """The back end's handle. Without `keep_rows`, only the order of the values is kept.

        With `rotated`, a trellis format is read in its rotated domain.
        """
        if handle := self._handles.get((keep_rows, rotated)):
            return handle
        layout = self._layout()
        if rotated:
            layout = layout._replace(parameters=(1,))
        if not keep_rows and not self._format._row_extra_bytes:
            layout = layout.with_longest_rows()
        handle = backend_of(self._array).Tensor(layout)
        # A copy that was made for the kernels would go stale if the original changed.
        if all(any(mine is used for used in layout) for mine in self._arrays()):
            self._handles[keep_rows, rotated] = handle
        return handle

    def _decode(
        self,
        rows: Array | None,
        output: Output,
        threads: int | None,
        round_operands: bool = False,
        rotated: bool = False,
    ) -> Output:
        """Fills `output` with the rows of those flat numbers, or with all for None."""
        out, threads = output.array, thread_count(threads)
        if out.size:
            tensor = self._tensor(rows is not None, rotated)
            backend_of(out).decode(
                tensor, rows, out, output.dtype, round_operands, output.fresh, threads
            )
        return output


def _unpickle(
    data: Array, format: str, options: dict[str, Any], model: Any, owns_scales: bool
) -> QArray:
    q = QArray(data, format, **options)
    q._model, q._owns_scales = model, q._owns_scales and owns_scales
    return q
