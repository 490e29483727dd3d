"""The public face of `Values`, and the ways between the two."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast

import numpy as np

from floatx._base.arrays import Array
from floatx._base.dtypes import dtype_name
from floatx._interop.arrays import as_array, cuda, empty_model, gpu_of, is_torch, on_host
from floatx._interop.devices import check_device, device_of, running_beside
from floatx._interop.loans import borrow
from floatx._registry.formats import REGISTRY

from .codebook import Codebook
from .storage import readable
from .values import Values, describe, rebuild

Verb = TypeVar("Verb", bound=Callable[..., Any])

_ARGUMENT_DTYPES = frozenset(("float32", "float16", "bfloat16", "float64"))


def running_with(leader: Any, *arguments: Any) -> AbstractContextManager[None]:
    """On the GPU that holds `leader`, and with any CUDA tensor, on PyTorch's stream."""
    exchange, models = cuda().exchange, map(model_of, arguments)
    for_torch = any(model is not None and model.is_cuda for model in models)
    arrays = (q.data if (q := _values_if_built(a)) else a for a in (leader, *arguments))
    has_cupys = for_torch and any(map(exchange.is_cupys, arrays))
    return exchange.running_on(gpu_of(leader), for_torch, has_cupys)


def on_device_of(name: str) -> Callable[[Verb], Verb]:
    """Makes a function run on the GPU of its argument `name`, if that is on one."""

    def decorate(verb: Verb) -> Verb:
        position = list(inspect.signature(verb).parameters).index(name)

        @functools.wraps(verb)
        def run(*args: Any, **kwargs: Any) -> Any:
            leader = args[position] if position < len(args) else kwargs.get(name)
            leader = leader._values.data if isinstance(leader, QArray) else leader
            if type(leader) is np.ndarray or gpu_of(leader) is None:
                return verb(*args, **kwargs)
            with running_with(leader, *args, *kwargs.values()):
                return verb(*args, **kwargs)

        return cast(Verb, run)

    return decorate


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
    __slots__ = ("_values",)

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
        self._values = describe(
            data,
            format,
            shape=shape,
            scale=scale,
            block=block,
            axis=axis,
            divide=divide,
            global_scale=global_scale,
            global_divide=global_divide,
            zero_point=zero_point,
            bias=bias,
            codebook=codebook,
        )
        self._values.loans = borrow(data, scale, global_scale, zero_point, bias)

    @property
    def data(self) -> Any:
        """The stored bytes, a row to the last axis."""
        values = values_of(self)
        return values.exposed(values.data)

    @property
    def format(self) -> str:
        return self._values.format.name

    @property
    def shape(self) -> tuple[int, ...]:
        """The decoded shape."""
        return self._values.shape

    @property
    def ndim(self) -> int:
        return len(self._values.shape)

    @property
    def scale(self) -> Any:
        """The scale as a grid of the data's rank, or None. A checkpoint layout's is as stored."""
        return self._operand("scale")

    @property
    def block(self) -> tuple[int, ...] | None:
        """How much of each axis one entry of `scale` covers, or None."""
        return self._values.scales.block if self._values.scales else None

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
        return bool(self._values.scales and self._values.scales.divide)

    @property
    def global_divide(self) -> bool:
        return bool(self._values.scales and self._values.scales.global_divide)

    @property
    def codebook(self) -> Codebook | None:
        """The codebook of a trellis format, or None."""
        return self._values.codebook

    @property
    def nbytes(self) -> int:
        """The size of the data and of all that lies beside it. A codebook is not counted."""
        return sum(array.nbytes for array in self._values.arrays())

    @property
    def device(self) -> str:
        """Where the data is: "cpu", or such as "cuda:0"."""
        return device_of(self._values.data)

    def to(self, device: Any) -> "QArray":
        """This QArray, or a copy if it is not on `device`: "cpu", "cuda" or such as "cuda:1"."""
        device = check_device(device)
        return self if device == self.device else wrap(values_of(self).moved_to(device), type(self))

    @on_device_of("self")
    def to_parts(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """All its arrays by name, "data" first, and a description that JSON can hold.

        The arrays are views, as `data` is. Their other names, and the description, are for
        `from_parts` alone, which takes them in every later version.
        """
        values = values_of(self)
        beside, options = values.apart()
        arrays = {name: values.exposed(a) for name, a in {"data": values.data, **beside}.items()}
        return arrays, {"format": self.format, "options": options, "arrays": list(beside)}

    @classmethod
    def from_parts(cls, arrays: Mapping[str, Any], description: Mapping[str, Any]) -> "QArray":
        """Undoes `to_parts`. It shares the arrays' memory, and checks that they fit."""
        match description:
            case {"format": format, "options": dict(options), "arrays": [*names]}:
                if not isinstance(arrays, Mapping):
                    raise TypeError(f"arrays must be a mapping, not {type(arrays).__name__}")
                if arrays.keys() != {"data", *names}:
                    raise ValueError(f"arrays has {list(arrays)}, not {['data', *names]}")
            case _:
                raise ValueError(f"description is {description!r}, which is not from to_parts")
        if absent := [name for name, array in arrays.items() if array is None]:
            raise TypeError(f"arrays[{absent[0]!r}] must be an array, not None")
        with running_beside(as_array(arrays["data"], "data")):
            values = rebuild(format=format, **arrays, **options)
        values.model = empty_model(arrays["data"])
        return wrap(values, cls)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a QArray of rank 0 has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator["QArray"]:
        # Python's own iteration would take __getitem__'s IndexError for the end of an empty row.
        if self.ndim < 2:
            raise TypeError(f"a QArray of shape {self.shape} has no rows; dequantize first")
        return (self[i] for i in range(len(self)))

    @on_device_of("self")
    def __getitem__(self, key: Any) -> "QArray":
        """A view of some rows: integers and slices, on any axis but the last."""
        return wrap(values_of(self)[key], type(self))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a QArray must be decoded, which is a copy")
        if not on_host(self._values.data):
            raise TypeError("this QArray is on a GPU; use floatx.dequantize, then move the result")
        decoded = values_of(self).decoded()
        return decoded if dtype is None else decoded.astype(dtype, copy=False)

    def __repr__(self) -> str:
        beside = {"block": self.block, "codebook": self.codebook}
        extra = "".join(f", {name}={value}" for name, value in beside.items() if value)
        return f"QArray({self.format!r}, shape={self.shape}{extra}, nbytes={self.nbytes})"

    def __copy__(self) -> "QArray":
        # Through __reduce__, it would view the same tensors and not know of them.
        return wrap(values_of(self), type(self))

    def __reduce__(self) -> tuple[Any, ...]:
        # Through the checks, so that a pickle outlives changes to the private state.
        # As NumPy's arrays, since PyTorch cannot unpickle a tensor of FP8.
        v = values_of(self)
        return _unpickle, (v.data, self.format, v.options(), empty_model(v.model), v.owns_scales)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # CuPy cannot unpickle an array of FP8.
        on_cpu = self.device == "cpu"
        return self.__reduce__() if on_cpu else (QArray.to, (self.to("cpu"), self.device))

    def _operand(self, name: str) -> Any:
        values = values_of(self)
        array = values.operand(name)
        return None if array is None else values.exposed(array)


def wrap(values: Values, kind: type[QArray] = QArray) -> QArray:
    q = object.__new__(kind)
    q._values = values
    return q


def values_of(q: object) -> Values:
    """Checks a verb's argument `q`. Whatever touches a QArray's memory gets at it this way."""
    if not isinstance(q, QArray):
        hint = '; QArray(array, "float32") and the like describe one' if hasattr(q, "dtype") else ""
        raise TypeError(f"q must be a QArray, not {type(q).__name__}{hint}")
    values = q._values
    if values.loans and values.loans.have_moved():
        values = q._values = values.followed()
    return values


def as_values(x: Any, name: str) -> Values:
    """Checks an argument that is a float array or a QArray."""
    if isinstance(x, QArray):
        v = values_of(x)
        if v.format.name == "float64" and v.data.itemsize == 1:  # encoders read these as an array
            return v.viewing(readable(v.data).view("float64"), v.shape)
        return v
    array = as_floats(x, name)
    return Values(array, REGISTRY[dtype_name(array.dtype)], array.shape, model=model_of(x))


def as_floats(x: Any, name: str) -> Array:
    """The same as an array, for which a QArray is decoded."""
    if isinstance(x, QArray):
        return values_of(x).decoded()
    array = as_array(x, name)
    if dtype_name(array.dtype) not in _ARGUMENT_DTYPES:
        raise TypeError(f"{name} must be float32, float16, bfloat16 or float64, not {array.dtype}")
    return array


def model_of(argument: Any) -> Any:
    """The tensor, if any, that results are to be like."""
    if is_torch(argument):
        return argument
    values = _values_if_built(argument)
    return values and values.model


def _values_if_built(argument: Any) -> Values | None:
    return getattr(argument, "_values", None) if isinstance(argument, QArray) else None


def _unpickle(
    data: Array, format: str, options: dict[str, Any], model: Any, owns_scales: bool
) -> QArray:
    values = rebuild(data, format, **options)
    values.owns_scales = values.owns_scales and owns_scales
    return wrap(values.in_kind(model))
