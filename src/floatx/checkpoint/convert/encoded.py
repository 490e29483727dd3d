"""The kinds of output that are encoded. Each works a band of rows at a time."""

import math
from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from floatx._base.arrays import Array
from floatx._ops.quantize.elements import nvfp4_global_scale
from floatx._ops.quantize.verb import quantize
from floatx._qarray.qarray import QArray
from floatx._qarray.scales import grid_shape
from floatx.checkpoint.files.imatrix import Importance
from floatx.checkpoint.files.stored import Header, Stored
from floatx.checkpoint.files.stream import Stream
from floatx.checkpoint.meter import Squares
from floatx.checkpoint.views import Lazy, bands, in_pieces

from .estimates import Estimate
from .tally import Tally
from .tensors import OutputTensor, UnconvertibleError, in_blocks

FP8, FP8_BLOCK = "float8_e4m3fn", (128, 128)
COMPRESSED_TENSORS = "compressed-tensors"


class Encoded(OutputTensor):
    """The codes, then the scales if they lie apart."""

    @abstractmethod
    def encode(self, band: QArray, expert: int, threads: int | None) -> QArray: ...

    def write(self, stream: Stream, threads: int | None) -> Squares:
        scales, biases, tally = [], [], Tally(math.prod(self.source.shape), threads)
        for expert, first_row, band in bands(self.source):
            try:
                q = self.encode(band, expert, threads)
            except ValueError as error:
                _largest_magnitude(self.source)  # which names the place in the whole tensor
                raise UnconvertibleError(
                    f"{self.source.data.place} cannot be {self.format}; "
                    f"counting from row {first_row}, {error}"
                ) from None
            stream.write(q.data)
            scales += [] if q.scale is None else [q.scale]
            biases += [] if q.bias is None else [q.bias]
            tally.add(band, q)
        for scale in scales + biases:
            stream.write(scale.view(np.uint8))
        return tally.total()


@dataclass(frozen=True)
class GgufBlocks(Encoded):
    importance: Importance | Estimate | None

    @property
    def headers(self) -> tuple[Header, ...]:
        return (in_blocks(self.source, self.format),)

    @property
    def reads(self) -> list[Stored]:
        return self.source.parts + (self.importance.reads if self.importance else [])

    def write(self, stream: Stream, threads: int | None) -> Squares:
        return Encoded.write(replace(self), stream, threads)  # a copy, so `_weights` go with it

    @cached_property
    def _weights(self) -> Array | None:
        """A row for each expert."""
        n_experts, cols = math.prod(self.source.shape[:-2]), self.source.shape[-1]
        if isinstance(self.importance, Estimate):
            with np.errstate(all="ignore"):
                return np.broadcast_to(self.importance.compute(), (n_experts, cols))
        measured = self.importance
        return np.array([measured.of(i, cols) for i in range(n_experts)]) if measured else None

    def encode(self, band: QArray, expert: int, threads: int | None) -> QArray:
        importance = None if self._weights is None else self._weights[expert]
        return quantize(band, self.format, importance=importance, threads=threads)


@dataclass(frozen=True)
class BlockFp8(Encoded):
    recipe: str
    """Also whose names and dtypes are written: "transformers" or "compressed-tensors"."""

    @property
    def headers(self) -> tuple[Header, ...]:
        name, shape = self.source.name, self.source.shape
        theirs = self.recipe == COMPRESSED_TENSORS
        suffix, dtype = ("_scale", "bfloat16") if theirs else ("_scale_inv", "float32")
        grid = grid_shape(shape, FP8_BLOCK)
        return Header.of(name, FP8, shape), Header.of(name + suffix, dtype, grid)

    def encode(self, band: QArray, expert: int, threads: int | None) -> QArray:
        return quantize(band, FP8, block=FP8_BLOCK, recipe=self.recipe, threads=threads)


class FusedSet:
    """Matrices that serving engines join, such as q, k and v, and so want one global scale for."""

    def __init__(self) -> None:
        self.members: list[Lazy] = []

    @cached_property
    def global_scale(self) -> Array:
        return nvfp4_global_scale(max(map(_largest_magnitude, self.members)), COMPRESSED_TENSORS)


@dataclass(frozen=True)
class Nvfp4(Encoded):
    fused: FusedSet

    @property
    def headers(self) -> tuple[Header, ...]:
        name, (rows, cols) = self.source.name, self.source.shape
        return (
            Header.of(f"{name}_global_scale", "float32", (1,)),
            Header.of(f"{name}_packed", "uint8", (rows, cols // 2)),
            Header.of(f"{name}_scale", FP8, (rows, cols // 16)),
        )

    @property
    def reads(self) -> list[Stored]:
        return [part for member in self.fused.members for part in member.parts]

    def write(self, stream: Stream, threads: int | None) -> Squares:
        stream.write(self.fused.global_scale.tobytes())
        return super().write(stream, threads)

    def encode(self, band: QArray, expert: int, threads: int | None) -> QArray:
        scale = self.fused.global_scale
        return quantize(
            band, "nvfp4", global_scale=scale, recipe=COMPRESSED_TENSORS, threads=threads
        )


def _largest_magnitude(entry: Lazy) -> float:
    """Refuses what is not finite."""
    largest, first = 0.0, 0
    for piece in in_pieces(entry):
        values = np.asarray(piece).reshape(-1)
        greatest, least = float(values.max()), float(values.min())
        if not math.isfinite(greatest - least):
            i = int(np.isfinite(values).argmin())
            raise UnconvertibleError(
                f"{entry.data.place} cannot be encoded: "
                f"the value at {entry.position(first + i)} is {values[i]}"
            ) from None
        largest, first = max(largest, greatest, -least), first + values.size
    return largest
