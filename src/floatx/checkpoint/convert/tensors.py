"""What a conversion writes for one tensor, and the kinds that need no encoder."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from floatx._base.arrays import Array
from floatx._base.dtypes import OUTPUTS, item_bytes
from floatx._interop.output import Output
from floatx._qarray.qarray import QArray, values_of
from floatx._registry.formats import find_format
from floatx.checkpoint.files.finite import all_finite
from floatx.checkpoint.files.stored import Header, Stored
from floatx.checkpoint.files.stream import Stream
from floatx.checkpoint.meter import Squares
from floatx.checkpoint.views import Lazy, View, in_pieces, is_bare


class UnconvertibleError(ValueError):
    """A value of the source that the new format cannot hold."""


@dataclass(frozen=True)
class OutputTensor(ABC):
    """Its size is known beforehand, it pickles, and it writes the same bytes every time."""

    source: Lazy
    format: str

    @property
    @abstractmethod
    def headers(self) -> tuple[Header, ...]:
        """The tensors that it writes, end to end."""

    @abstractmethod
    def write(self, stream: Stream, threads: int | None) -> Squares | None:
        """An encoder returns its error."""

    @property
    def nbytes(self) -> int:
        return sum(header.nbytes for header in self.headers)

    @property
    def source_format(self) -> str:
        """As it is stored."""
        return (self.source.sources[0] if isinstance(self.source, View) else self.source).format

    @property
    def reads(self) -> list[Stored]:
        return self.source.parts


class Copied(OutputTensor):
    @property
    def headers(self) -> tuple[Header, ...]:
        source = self.source
        if isinstance(source, View):
            return (in_blocks(source, self.format),)
        return (Header(source.name, self.format, source.shape, source.data.nbytes),)

    def write(self, stream: Stream, threads: int | None) -> None:
        if isinstance(self.source, View):
            for piece in in_pieces(self.source):
                stream.write(piece.data.view(np.uint8))
        else:
            stream.write(self.source.data.viewed("uint8", (self.nbytes,)).array())


class Decoded(OutputTensor):
    @property
    def headers(self) -> tuple[Header, ...]:
        return (Header.of(self.source.name, self.format, self.source.shape),)

    def write(self, stream: Stream, threads: int | None) -> None:
        first, size = 0, item_bytes(self.format)
        for piece in in_pieces(self.source):
            out = stream.reserve(math.prod(piece.shape) * size).view(f"u{size}")
            decode(piece, out, self.format, threads)
            if not all_finite(out, self.format):
                self._refuse_overflow(piece, out.view(OUTPUTS[self.format]), first)
            first += out.size

    def _refuse_overflow(self, piece: QArray, out: Array, first: int) -> None:
        """NaN passes, and so does an infinity that was stored as such, as in a mask. A block
        of integer codes has either only from a bad scale."""
        exact = np.asarray(piece).reshape(-1)
        has_blocks = find_format(self.source.format).scales == "inside"
        if has_blocks and not self.source.is_verbatim and not (sound := np.isfinite(exact)).all():
            i = int(sound.argmin())
            raise self.source.data.error(
                f"has a block with no usable scale: "
                f"the value at {self.source.position(first + i)} is {exact[i]:g}"
            )
        overflowed = np.isinf(out)
        if values_of(piece).format.scales in ("none", "beside") and piece.scale is None:
            overflowed &= np.isfinite(exact)
        if overflowed.any():
            i = int(overflowed.argmax())
            advice = "; convert to a wider type" if np.isfinite(exact[i]) else ""
            raise UnconvertibleError(
                f"{self.source.data.place} overflows {self.format}: "
                f"the value at {self.source.position(first + i)} is {exact[i]:g}{advice}"
            )


def in_blocks(tensor: Lazy, format: str) -> Header:
    """For a format whose rows hold their own scales, or have none."""
    nbytes = math.prod(tensor.shape[:-1]) * find_format(format).row_bytes(tensor.shape[-1])
    return Header(tensor.name, format, tensor.shape, nbytes)


def in_dtype(entry: Lazy, dtype: str) -> OutputTensor:
    is_plain = is_bare(entry) if isinstance(entry, View) else not entry.is_quantised
    return (Copied if entry.format == dtype and is_plain else Decoded)(entry, dtype)


def dense(entry: Lazy, dtype: str) -> OutputTensor:
    """What stands for `entry` in a dense model of `dtype`. Wider floats and integers are kept."""
    is_narrow_float = entry.format.startswith(("float8", "float16", "bfloat16"))
    if entry.is_quantised or is_narrow_float:
        return in_dtype(entry, "float32" if entry.format in ("float32", "float64") else dtype)
    return Copied(entry, entry.format)


def decode(piece: QArray, bits: Array, dtype: str, threads: int | None) -> None:
    """Into integers, so that a short conversion need not wait for ml_dtypes to load."""
    values_of(piece).decode(None, Output.of_bits(bits.reshape(piece.shape), dtype), threads)
