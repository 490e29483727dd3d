"""The kinds of output that are encoded. Each works a band of rows at a time."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from floatx._base.arrays import Array
from floatx._ops.quantize.elements import nvfp4_global_scale
from floatx._ops.quantize.verb import quantize
from floatx._qarray.qarray import QArray
from floatx._qarray.scales import grid_shape
from floatx.checkpoint.contents import read_contents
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


@dataclass(frozen=True)
class Encoded(OutputTensor):
    """The codes, then the scales if they lie apart."""

    staged: Mapping[int, Path] = field(default_factory=dict, kw_only=True, compare=False)
    """Files of `save`, for those of its matrices that have been encoded beforehand."""

    @abstractmethod
    def encode(self, band: QArray, expert: int, **options: Any) -> QArray:
        """`options` are `quantize`'s `threads`, and perhaps its `hessian`."""

    def write(self, stream: Stream, threads: int | None) -> Squares:
        scales, biases = list[Array](), list[Array]()
        tally = Tally(math.prod(self.source.shape), threads)

        def put(q: QArray) -> None:
            stream.write(q.data)
            scales.extend([] if q.scale is None else [q.scale.copy()])
            biases.extend([] if q.bias is None else [q.bias.copy()])

        for expert, first_row, band in bands(self.source):
            first = first_row % self.source.shape[-2]
            if expert not in self.staged:
                with self.explaining(first_row):
                    q = self.encode(band, expert, threads=threads)
                put(q)
            elif not first:
                put(q := read_staged(self.staged[expert]))
            tally.add(band, q[first : first + len(band)] if expert in self.staged else q)
        for scale in scales + biases:
            stream.write(scale.view(np.uint8))
        return tally.total()

    @contextmanager
    def explaining(self, first_row: int) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            largest_magnitude(self.source)  # which names the place in the whole tensor
            raise UnconvertibleError(
                f"{self.source.data.place} cannot be {self.format}; "
                f"counting from row {first_row}, {error}"
            ) from None


def read_staged(path: Path) -> QArray:
    (entry,) = read_contents(path).entries.values()
    matrix = entry.build()
    assert isinstance(matrix, QArray)
    return matrix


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

    def encode(self, band: QArray, expert: int, **options: Any) -> QArray:
        if "hessian" not in options and self._weights is not None:
            options["importance"] = self._weights[expert]
        return quantize(band, self.format, **options)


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

    def encode(self, band: QArray, expert: int, **options: Any) -> QArray:
        return quantize(band, FP8, block=FP8_BLOCK, recipe=self.recipe, **options)


class FusedSet:
    """Matrices that serving engines join, such as q, k and v, and so want one global scale for."""

    def __init__(self) -> None:
        self.members: list[Lazy] = []

    @cached_property
    def global_scale(self) -> Array:
        return nvfp4_global_scale(max(map(largest_magnitude, self.members)), COMPRESSED_TENSORS)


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

    def encode(self, band: QArray, expert: int, **options: Any) -> QArray:
        scale = self.fused.global_scale
        return quantize(band, "nvfp4", global_scale=scale, recipe=COMPRESSED_TENSORS, **options)


def largest_magnitude(entry: Lazy) -> float:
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
