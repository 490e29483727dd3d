"""The table of the formats to which a folder's matrices can be encoded."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from floatx.checkpoint.convert.encoded import (
    COMPRESSED_TENSORS,
    FP8,
    FP8_BLOCK,
    BlockFp8,
    Encoded,
    FusedSet,
    Nvfp4,
)
from floatx.checkpoint.convert.encoded_rows import (
    AffineIntegers,
    Mxfp4,
    RowFp8,
    SymmetricIntegers,
)
from floatx.checkpoint.views import Lazy

from .layers import fused_name

MLX = "MLX"


class Common:
    """What the encoded matrices of one model have in common."""

    def __init__(self, matrices: Mapping[str, list[Lazy]], dtype: str) -> None:
        self.matrices = matrices
        """By format."""
        self.dtype = dtype
        """The model's, which loaders expect of the scales of integers."""
        # transformers' own FP8 loader takes the block for the quotient of the shapes, and so
        # refuses or misreads a short one.
        self.is_plain_fp8 = matrices.keys() == {FP8} and not any(
            size % FP8_BLOCK[0] for matrix in matrices[FP8] for size in matrix.shape
        )
        self.group_sizes = {
            format: math.gcd(TARGETS[format].group_size, *(matrix.shape[-1] for matrix in some))
            for format, some in matrices.items()
            if TARGETS[format].group_size
        }
        self.fused: dict[str, FusedSet] = defaultdict(FusedSet)


class Target(NamedTuple):
    library: str
    """Whose conventions the folder follows."""
    output: Callable[[Lazy, str, Common], Encoded]
    row_multiple: int
    scheme: dict[str, Any]
    """What the config says of it, but for `group_size`."""
    group_size: int = 0
    """Where it may vary, the usual one. It is halved until it divides every row."""


def _block_fp8(matrix: Lazy, format: str, common: Common) -> Encoded:
    return BlockFp8(matrix, format, "transformers" if common.is_plain_fp8 else COMPRESSED_TENSORS)


def _nvfp4(matrix: Lazy, format: str, common: Common) -> Encoded:
    siblings = common.fused[fused_name(matrix)]
    siblings.members.append(matrix)
    return Nvfp4(matrix, format, siblings)


def _alone(kind: type[RowFp8 | Mxfp4], matrix: Lazy, format: str, common: Common) -> Encoded:
    return kind(matrix, format)


def _integers(
    kind: type[SymmetricIntegers | AffineIntegers],
    bits: int,
    matrix: Lazy,
    format: str,
    common: Common,
) -> Encoded:
    return kind(matrix, format, bits, common.group_sizes[format], common.dtype)


def _numbers(bits: int, strategy: str, type: str = "float", **more: Any) -> dict[str, Any]:
    """In compressed-tensors' words."""
    return {"type": type, "symmetric": True, "num_bits": bits, "strategy": strategy, **more}


TARGETS = {
    FP8: Target(
        COMPRESSED_TENSORS,
        _block_fp8,
        row_multiple=16,
        scheme={
            "format": "float-quantized",
            "weights": _numbers(8, "block", block_structure=FP8_BLOCK),
        },
    ),
    "fp8_dynamic": Target(
        COMPRESSED_TENSORS,
        partial(_alone, RowFp8),
        row_multiple=16,
        scheme={
            "format": "float-quantized",
            "weights": _numbers(8, "channel"),
            "input_activations": _numbers(8, "token", dynamic=True),
        },
    ),
    "nvfp4": Target(
        COMPRESSED_TENSORS,
        _nvfp4,
        row_multiple=16,
        scheme={
            "format": "nvfp4-pack-quantized",
            "weights": _numbers(
                4, "tensor_group", group_size=16, scale_dtype="torch.float8_e4m3fn"
            ),
        },
    ),
    "mxfp4": Target(
        COMPRESSED_TENSORS,
        partial(_alone, Mxfp4),
        row_multiple=32,
        scheme={
            "format": "mxfp4-pack-quantized",
            "weights": _numbers(4, "group", group_size=32, scale_dtype="torch.uint8"),
        },
    ),
    "w4a16": Target(
        COMPRESSED_TENSORS,
        partial(_integers, SymmetricIntegers, 4),
        row_multiple=32,
        scheme={"format": "pack-quantized", "weights": _numbers(4, "group", "int")},
        group_size=128,
    ),
    **{
        f"mlx{bits}": Target(
            MLX,
            partial(_integers, AffineIntegers, bits),
            row_multiple=32,
            scheme={"bits": bits, "mode": "affine"},
            group_size=64,
        )
        for bits in (2, 3, 4, 5, 6, 8)
    },
}


def library_of(formats: set[str]) -> str | None:
    """That of the encoded formats among them."""
    examples = {TARGETS[format].library: format for format in sorted(formats & TARGETS.keys())}
    if len(examples) > 1:
        both = " and ".join(f"{format} is for {library}" for library, format in examples.items())
        raise ValueError(f"{both}, so they cannot share a folder")
    return next(iter(examples), None)
