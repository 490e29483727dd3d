"""The encoded outputs of folders whose rows each have their own scales."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from floatx._base.arrays import Shape
from floatx._ops.quantize.verb import quantize
from floatx._qarray.arrangements import n_words
from floatx._qarray.qarray import QArray
from floatx.checkpoint.files.stored import Header
from floatx.checkpoint.files.stream import Stream
from floatx.checkpoint.meter import Squares

from .encoded import COMPRESSED_TENSORS, FP8, Encoded


class RowFp8(Encoded):
    @property
    def headers(self) -> tuple[Header, ...]:
        name, shape = self.source.name, self.source.shape
        return Header.of(name, FP8, shape), Header.of(f"{name}_scale", "bfloat16", (shape[0], 1))

    def encode(self, band: QArray, expert: int, **options: Any) -> QArray:
        return quantize(band, FP8, block=-1, recipe=COMPRESSED_TENSORS, **options)


class Mxfp4(Encoded):
    @property
    def headers(self) -> tuple[Header, ...]:
        name, (rows, cols) = self.source.name, self.source.shape
        return (
            Header.of(f"{name}_packed", "uint8", (rows, cols // 2)),
            Header.of(f"{name}_scale", "uint8", (rows, cols // 32)),
        )

    def encode(self, band: QArray, expert: int, **options: Any) -> QArray:
        return quantize(band, "mxfp4", recipe=COMPRESSED_TENSORS, **options)


@dataclass(frozen=True)
class PackedIntegers(Encoded):
    bits: int
    group_size: int
    scale_dtype: str
    symmetric: ClassVar[bool]
    recipe: ClassVar[str]

    @property
    def words_shape(self) -> Shape:
        return (*self.source.shape[:-1], n_words(self.source.shape[-1], self.bits))

    @property
    def scale_shape(self) -> Shape:
        return (*self.source.shape[:-1], self.source.shape[-1] // self.group_size)

    def encode(self, band: QArray, expert: int, **options: Any) -> QArray:
        return quantize(
            band,
            "packed_int",
            bits=self.bits,
            block=self.group_size,
            symmetric=self.symmetric,
            scale_dtype=self.scale_dtype,
            recipe="search" if "hessian" in options else self.recipe,
            **options,
        )


class SymmetricIntegers(PackedIntegers):
    """Under compressed-tensors' names."""

    symmetric, recipe = True, "search"

    @property
    def headers(self) -> tuple[Header, ...]:
        name = self.source.name
        return (
            Header.of(f"{name}_shape", "int64", (2,)),
            Header.of(f"{name}_packed", "int32", self.words_shape),
            Header.of(f"{name}_scale", self.scale_dtype, self.scale_shape),
        )

    def write(self, stream: Stream, threads: int | None) -> Squares:
        stream.write(np.array(self.source.shape, np.int64).tobytes())
        return super().write(stream, threads)


class AffineIntegers(PackedIntegers):
    """Under MLX's names. The source may be a stack of experts."""

    # The search errs less on weights, but at 3 bits gave SmolLM2-135M 1.9 times the KL divergence.
    symmetric, recipe = False, "mlx"

    @property
    def headers(self) -> tuple[Header, ...]:
        module = self.source.name.removesuffix(".weight")
        return (
            Header.of(self.source.name, "uint32", self.words_shape),
            Header.of(f"{module}.scales", self.scale_dtype, self.scale_shape),
            Header.of(f"{module}.biases", self.scale_dtype, self.scale_shape),
        )
