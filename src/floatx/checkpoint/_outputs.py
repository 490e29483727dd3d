"""The kinds of tensor that a conversion writes."""

import math
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from .._arrays import Array
from .._decode import dequantize
from .._dtypes import OUTPUTS
from .._qarray import QArray
from ._pieces import pieces
from ._safetensors import Described
from ._stored import Entry, Shape
from ._stream import Stream

_INFINITY_BITS = {"float32": 0x7F80_0000, "float16": 0x7C00, "bfloat16": 0x7F80}


class OutputTensor(Described, Protocol):
    """Its size is known beforehand, it pickles, and it writes the same bytes every time."""

    @property
    def source(self) -> Entry: ...
    def write(self, stream: Stream, threads: int | None) -> None: ...


class Copied(NamedTuple):
    name: str
    dtype: str
    shape: Shape
    nbytes: int
    source: Entry

    def write(self, stream: Stream, threads: int | None) -> None:
        stream.write(self.source.data.viewed("uint8", (self.nbytes,)).array())


class Decoded(NamedTuple):
    name: str
    dtype: str
    shape: Shape
    nbytes: int
    source: Entry

    def write(self, stream: Stream, threads: int | None) -> None:
        tensor, dtype = self.source.build(), OUTPUTS[self.dtype]
        q = tensor if isinstance(tensor, QArray) else QArray(tensor, self.source.format)
        first = 0
        for piece in pieces(q):
            out = stream.reserve(math.prod(piece.shape) * dtype.itemsize).view(dtype)
            dequantize(piece, out=out.reshape(piece.shape), threads=threads)
            if not _all_finite(out, self.dtype):
                self._refuse_overflow(piece, out, first)
            first += out.size

    def _refuse_overflow(self, piece: QArray, out: Array, first: int) -> None:
        """NaN passes, and so does an infinity that was stored as such, as in a mask."""
        exact = np.asarray(piece).reshape(-1)
        overflowed = np.isinf(out)
        if piece._format.family in ("dense", "element") and piece.scale is None:
            overflowed &= np.isfinite(exact)
        if overflowed.any():
            i = int(overflowed.argmax())
            position = [int(n) for n in np.unravel_index(first + i, self.shape)]
            advice = "; convert to a wider type" if np.isfinite(exact[i]) else ""
            raise ValueError(
                f"{self.source.data.place} overflows {self.dtype}: "
                f"the value at {position} is {exact[i]:g}{advice}"
            )


def dense(entry: Entry, dtype: str) -> Iterator[OutputTensor]:
    """What stands for `entry` in a dense model of `dtype`. Wider floats and integers are kept."""
    entry.require_readable()
    is_narrow_float = entry.format.startswith(("float8", "float16", "bfloat16"))
    if entry.make or (is_narrow_float and entry.format != dtype):
        dtype = entry.format if entry.format == "float32" else dtype
        nbytes = math.prod(entry.shape) * OUTPUTS[dtype].itemsize
        yield Decoded(entry.name, dtype, entry.shape, nbytes, entry)
    else:
        yield Copied(entry.name, entry.format, entry.shape, entry.data.nbytes, entry)


def _all_finite(values: Array, dtype: str) -> bool:
    """With no temporary: taken as signed, the greatest bits are those of the largest positive
    value, and taken as unsigned, those of the largest negative one."""
    size, infinity = values.itemsize, _INFINITY_BITS[dtype]
    sign = 1 << 8 * size - 1
    positive, negative = (int(values.view(f"{kind}{size}").max()) for kind in "iu")
    return positive < infinity and negative < sign + infinity
