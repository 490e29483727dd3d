"""Where a verb's result goes: a new array, or the caller's `out`."""

from collections.abc import Iterable
from typing import Any

from floatx._base.arrays import Array
from floatx._base.dtypes import OUTPUTS, dtype_name, named, output_name

from .arrays import as_array, is_contiguous, is_torch, like, require_writable
from .devices import beside, namespace_of
from .loans import note_write


class Output:
    """Kernels fill `array`, which is contiguous; `result` then gives what the caller gets.

    An `out` that is strided, byte-swapped or may overlap an input is filled through a temporary.
    """

    __slots__ = ("_out", "_view", "array", "dtype")

    array: Array
    dtype: str

    def __init__(self, out: Any, shape: tuple[int, ...], dtype: Any, inputs: list[Array]) -> None:
        xp = namespace_of(inputs[0])
        self._out = out
        if out is None:
            self.dtype = "float32" if dtype is None else output_name(dtype)
            self.array = xp.empty(shape, named(self.dtype))
            return
        self._view = view = beside(inputs[0], _writable(out), "out")
        self.dtype = dtype_name(view.dtype)
        if self.dtype not in OUTPUTS:
            raise TypeError(f"out must be float32, float16 or bfloat16, not {view.dtype}")
        if dtype is not None and output_name(dtype) != self.dtype:
            raise ValueError(f"dtype is {output_name(dtype)}, but out is {self.dtype}")
        if view.shape != shape:
            raise ValueError(f"out has shape {view.shape}, not {shape}")
        direct = is_contiguous(view) and not _overlaps(view, inputs)
        self.array = view if direct else xp.empty(shape, named(self.dtype))
        if is_torch(out):
            note_write(out)

    @classmethod
    def of_bits(cls, array: Array, dtype: str) -> "Output":
        """For a contiguous array of integers that is to receive the bits of `dtype`."""
        self = cls.__new__(cls)
        self._out = self._view = self.array = array
        self.dtype = dtype
        return self

    @property
    def fresh(self) -> bool:
        """Whether `array` has just been allocated."""
        return self._out is None or self.array is not self._view

    def result(self, model: object) -> Any:
        """`out`, or a new array of the same kind as `model`."""
        if self._out is None:
            return self.array if model is None else like(model, self.array)
        if self.array is not self._view:
            namespace_of(self.array).copyto(self._view, self.array)
        return self._out


def float32_output(out: Any, shape: tuple[int, ...], inputs: list[Array]) -> Output:
    """For the verbs that have no `dtype`."""
    if out is not None and (dtype := dtype_name(as_array(out, "out").dtype)) != "float32":
        raise TypeError(f"out must be float32, not {dtype}")
    return Output(out, shape, None, inputs)


def _writable(out: Any) -> Array:
    if not hasattr(out, "shape") or not hasattr(out, "__setitem__"):
        raise TypeError(f"out must be an array, not {type(out).__name__}")
    if is_torch(out) and (out.requires_grad or out.is_neg()):
        raise ValueError("out must be a plain tensor: no gradient, no lazy negation")
    view = as_array(out, "out")
    require_writable(view, "out")
    return view


def _overlaps(array: Array, others: Iterable[Array]) -> bool:
    may_share_memory = namespace_of(array).may_share_memory
    return any(may_share_memory(array, other) for other in others)
