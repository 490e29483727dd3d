"""Tensors as they lie in files, and the recipes that turn them into what users get."""

import json
import math
import mmap
import reprlib
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from floatx._base.arrays import Array, Shape
from floatx._base.dtypes import FLOATS, item_bytes, named
from floatx._base.errors import FormatError
from floatx._qarray.qarray import QArray, wrap
from floatx._qarray.values import rebuild

from .finite import all_finite

Tensor: TypeAlias = QArray | Array

MAX_JSON_BYTES = 100_000_000
"""The limit of the safetensors package on headers, which configs and indexes share here."""
MAX_RANK = 16

# From each option that makes a division to the one that holds the divisor.
_DIVISORS = {"divide": "scale", "global_divide": "global_scale", "column_divide": "column_scale"}
_MOST_WIDENED_BYTES = 8 << 20
"""A model with larger scales takes much longer to convert than ml_dtypes does to load."""

_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)
"""Without it, Linux refuses a writable mapping that is larger than memory."""

_BRIEF = reprlib.Repr()
_BRIEF.maxstring = 200
brief = _BRIEF.repr
"""`repr` for what a file holds, which may be of any length."""


class File:
    """A file and its read-only mapping, which is made anew after `unmap` or pickling."""

    _is_private = False

    def __init__(self, path: Path) -> None:
        self.path = path
        self._absolute = path.absolute()
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise FormatError(f"{path} is not a regular file")
        self.size = status.st_size
        self.stamp = (status.st_size, status.st_mtime_ns)
        self._memory: mmap.mmap | bytes | None = None

    @property
    def memory(self) -> mmap.mmap | bytes:
        memory = self._memory
        if memory is None:
            self.require_unchanged()
            with open(self._absolute, "rb") as file:
                memory = self._map(file.fileno()) if self.size else b""
            self._memory = memory
        return memory

    def _map(self, descriptor: int) -> mmap.mmap:
        if self._is_private and sys.platform == "linux":
            return mmap.mmap(descriptor, 0, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
        access = mmap.ACCESS_COPY if self._is_private else mmap.ACCESS_READ
        return mmap.mmap(descriptor, 0, access=access)

    def copy_on_write(self) -> None:
        """Makes later arrays writable, as PyTorch has no others. Writes never reach the file, and
        `release` undoes them."""
        self._is_private, self._memory = True, None

    def unmap(self) -> None:
        """Lets the mapping end with the last array that views it."""
        self._memory = None

    def release(self) -> None:
        """Stops the pages read so far from counting as this process's memory. Arrays stay valid."""
        if isinstance(self._memory, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
            with suppress(OSError):  # as for memory that is locked
                self._memory.madvise(mmap.MADV_DONTNEED)

    def require_unchanged(self) -> None:
        status = self._absolute.stat()
        if (status.st_size, status.st_mtime_ns) != self.stamp:
            raise FormatError(f"{self.path} has changed since it was opened")

    def require_size(self, needed: int, what: str) -> None:
        if needed > self.size:
            raise FormatError(
                f"{self.path} is cut short: {what} needs {needed} bytes, and it has {self.size}"
            )

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_memory": None}


class Header(NamedTuple):
    """What a file that is being written says of a tensor."""

    name: str
    dtype: str
    shape: Shape
    nbytes: int

    @classmethod
    def of(cls, name: str, dtype: str, shape: Shape) -> "Header":
        return cls(name, dtype, shape, math.prod(shape) * item_bytes(dtype))


class Stored(NamedTuple):
    name: str
    dtype: str
    """NumPy's name for it, if NumPy has one."""
    shape: Shape
    file: File
    offset: int
    nbytes: int

    def array(self) -> Array:
        return np.ndarray(self.shape, named(self.dtype), self.file.memory, self.offset)

    def json(self) -> dict[str, Any]:
        """The JSON object that this tensor's bytes spell."""
        size = min(self.nbytes, MAX_JSON_BYTES + 1)
        return parse_json(self.file.memory[self.offset : self.offset + size], self.place)

    def viewed(self, dtype: str | None = None, shape: Shape | None = None) -> "Stored":
        return self._replace(
            dtype=dtype or self.dtype, shape=self.shape if shape is None else shape
        )

    def at(self, i: int) -> "Stored":
        """One position of the first axis."""
        nbytes = self.nbytes // self.shape[0]
        return self._replace(shape=self.shape[1:], offset=self.offset + i * nbytes, nbytes=nbytes)

    def expect(self, *dtypes: str, rank: int | None = None) -> "Stored":
        if self.dtype not in dtypes:
            raise self.error(f"is {self.dtype}, where {' or '.join(dtypes)} is expected")
        if rank is not None and len(self.shape) != rank:
            raise self.error(f"has shape {self.shape}, where rank {rank} is expected")
        return self

    def require_sound(self, divides: bool) -> None:
        """Refuses a scale that would make weights infinite or NaN."""
        bits = self.viewed(f"uint{8 * item_bytes(self.dtype)}").array()
        if all_finite(bits, self.dtype) and (not divides or self.array().all()):
            return
        values = self.array()
        with np.errstate(invalid="ignore"):
            first = (~np.isfinite(values) | (values == 0) & divides).argmax()
        position = [int(index) for index in np.unravel_index(first, self.shape)]
        raise self.error(
            f"is {float(values.flat[first]):g}{f' at {position}' if values.size > 1 else ''}, "
            f"where a finite {'divisor other than 0' if divides else 'number'} is expected"
        )

    @property
    def place(self) -> str:
        return f"{self.file.path}: {brief(self.name)}"

    def error(self, fault: str) -> FormatError:
        return FormatError(f"{self.place} {fault}")


class Derived(NamedTuple):
    """An array that is computed from stored ones when its tensor is built. It must pickle."""

    function: Callable[..., Array]
    arguments: tuple[Any, ...]
    """Each `Stored` among them is passed as an array."""

    def array(self) -> Array:
        return self.function(*(a.array() if isinstance(a, Stored) else a for a in self.arguments))


def _from_bfloat16(bits: Array) -> Array:
    wide = bits.astype(np.uint32)
    wide <<= 16
    return wide.view(np.float32)


class Entry(NamedTuple):
    """One tensor of a checkpoint, not yet built."""

    name: str
    format: str
    shape: Shape
    data: Stored
    options: dict[str, Any] | None = None
    """What describes a quantised tensor, with a `Stored` or `Derived` for each array; None if the
    tensor is `data` itself. Options "data" and "format" take the place of those."""
    fault: str | None = None
    """Why the tensor, though listed, cannot be read."""
    is_stack: bool = False
    """Whether every part has the tensor's first axis, so that each matrix can be built alone."""
    is_verbatim: bool = False
    """Whether it is a QArray as `save` was given it, whose scales may hold anything."""

    @property
    def is_quantised(self) -> bool:
        return self.options is not None

    @property
    def parts(self) -> list[Stored]:
        found = [self.data]
        for option in (self.options or {}).values():
            found += [part for part in _inputs(option) if part not in found]
        return found

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def with_options(self, **options: Any) -> "Entry":
        return self._replace(options=(self.options or {}) | options)

    def require_readable(self) -> None:
        if self.fault:
            raise self.data.error(self.fault)

    def require_sound(self, *keys: str) -> None:
        """Reads the floats beside the codes: those of the options `keys`, or else all."""
        options = {} if self.is_verbatim else self.options or {}
        divisors = [key for flag, key in _DIVISORS.items() if options.get(flag)]
        for key in keys or options:
            for part in _inputs(options.get(key)):
                if part.dtype in FLOATS and part.name != self.data.name:
                    part.require_sound(key in divisors)

    def build(self) -> Tensor:
        self.require_readable()
        self.require_sound()
        return self.assemble()

    def assemble(self) -> Tensor:
        """As `build`, which also reads the scales."""
        if self.options is None:
            return self.data.array()
        given = {"data": self.data, "format": self.format, "shape": self.shape, **self.options}
        try:
            options = {
                k: o.array() if isinstance(o, (Stored, Derived)) else o for k, o in given.items()
            }
            return wrap(rebuild(**options))
        except FormatError:
            raise
        except (TypeError, ValueError, OverflowError) as error:
            raise self.data.error(f"is not valid {self.format}: {error}") from None

    def widened(self, widen: Callable[[Array], Array] = _from_bfloat16) -> "Entry":
        """The same values from float32 scales, for which ml_dtypes need not be loaded. That can
        take a second. The scales are then no longer seen by `require_sound`."""
        wide = {
            key: Derived(widen, (part.viewed("uint16"),))
            for key in ("scale", "bias")
            if isinstance(part := (self.options or {}).get(key), Stored)
            if part.dtype == "bfloat16" and part.nbytes <= _MOST_WIDENED_BYTES
        }
        return self.with_options(**wide) if wide else self

    def matrices(self) -> Iterator["Entry"]:
        """What lies along the first axis, if every part has that axis."""
        for i in range(self.shape[0] if self.data.nbytes else 0):
            options = self.options and {key: _at(o, i) for key, o in self.options.items()}
            yield Entry(self.name, self.format, self.shape[1:], self.data.at(i), options)

    def qarray(self) -> QArray:
        """For its values, not its parts. A plain array of floats too."""
        self.require_readable()
        self.require_sound()
        if self.format == "bfloat16" and self.shape and not self.is_quantised:
            rows = (*self.shape[:-1], 2 * self.shape[-1])  # as bytes, which need no ml_dtypes
            return QArray(self.data.viewed("uint8", rows).array(), self.format)
        tensor = self.widened().assemble()
        return tensor if isinstance(tensor, QArray) else QArray(tensor, self.format)

    def position(self, flat: int) -> list[int]:
        return [int(index) for index in np.unravel_index(flat, self.shape)]


def _inputs(option: Any) -> list[Stored]:
    inputs = option.arguments if isinstance(option, Derived) else (option,)
    return [part for part in inputs if isinstance(part, Stored)]


def _at(option: Any, i: int) -> Any:
    if isinstance(option, Derived):
        return option._replace(arguments=tuple(_at(a, i) for a in option.arguments))
    return option.at(i) if isinstance(option, Stored) else option


def is_shape(value: Any) -> bool:
    """Whether `value` is a list of sizes that NumPy could give an array."""
    return (
        isinstance(value, (list, tuple))
        and len(value) <= MAX_RANK
        and all(type(size) is int and size >= 0 for size in value)
        and math.prod(filter(None, value)) < 2**59
    )


def parse_json(text: bytes | str, place: object, **options: Any) -> dict[str, Any]:
    if len(text) > MAX_JSON_BYTES:
        raise FormatError(f"{place} is past the limit of {MAX_JSON_BYTES} bytes of JSON")
    try:
        value = json.loads(text, **options)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{place} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise FormatError(f"{place} holds {brief(value)}, where a JSON object is expected")
    return value


def read_json(path: Path) -> dict[str, Any]:
    return parse_json(File(path).memory[: MAX_JSON_BYTES + 1], path)
