"""The registry of formats, built from the list in include/floatx/formats.h."""

import difflib
import enum
from dataclasses import dataclass
from typing import Literal, NamedTuple

from floatx._base.layout import Layout

from . import table

FORMAT_IDS = {row["name"]: i for i, row in enumerate(table.FORMATS)}
"""fx_format"""
SCALE_RULES = table.SCALE_RULES
"""The dtype of each rule's scales, in the order of fx_scale_rule."""

_GROUP = 16  # integer levels share a scale in runs of this many
_READING_VERBS = (
    "dequantize",
    "get_rows",
    "embedding_bag",
    "linear",
    "topk",
    "repack",
    "attention",
)


@dataclass(frozen=True)
class Format:
    """One entry of `formats()`."""

    __module__ = "floatx"

    name: str
    family: str
    bits: float
    """Per value. Scales that lie beside the data, or once in each row, are not counted.

    A checkpoint layout may have other widths too.
    """
    block: int
    """Values per stored block. For MXFP8, MXFP4 and NVFP4, values per scale."""
    verbs: tuple[str, ...]
    """The functions of floatx that take this format."""


class Traits(NamedTuple):
    """A row of formats.h: all that the verbs may ask about a format."""

    name: str
    kernel: str
    """The format that kernels see, which for a variant is another."""
    family: str
    block_values: int
    block_bytes: int
    row_extra_bytes: int
    gguf_type: int | None
    scales: Literal["none", "beside", "inside", "parts"]
    encodes_on: tuple[str, ...]
    has_integer_levels: bool
    is_rotated: bool
    has_codebook: bool
    has_scales_of_16: bool
    scale_block: int = 0
    """How many values share a scale, if the format fixes that and `scale_dtype`."""
    scale_dtype: str | None = None

    @property
    def bits(self) -> float:
        return 8 * self.block_bytes / self.block_values

    @property
    def block(self) -> int:
        return self.scale_block or self.block_values

    @property
    def encodes_rows(self) -> bool:
        """Whether single rows can be encoded into an array that exists, as a cache needs."""
        return bool(self.encodes_on) and self.scales != "parts"

    def public(self) -> Format:
        verbs = _READING_VERBS + (("quantize",) if self.encodes_on else ())
        verbs += ("set_rows",) if self.encodes_rows else ()
        return Format(self.name, self.family, self.bits, self.block, verbs)

    def row_bytes(self, cols: int) -> int:
        if cols % self.block_values:
            raise ValueError(
                f"{self.name} needs rows of a multiple of {self.block_values} values, not {cols}"
            )
        return cols // self.block_values * self.block_bytes + self.row_extra_bytes

    def cols(self, row_bytes: int) -> int:
        units, rest = divmod(row_bytes - self.row_extra_bytes, self.block_bytes)
        if rest or units < 0:
            extra = f"{self.row_extra_bytes} bytes plus " if self.row_extra_bytes else ""
            raise ValueError(
                f"a row of {self.name} is {extra}a multiple of {self.block_bytes} bytes, "
                f"not {row_bytes}"
            )
        return units * self.block_values


def _build_registry() -> dict[str, Traits]:
    registry = {row["name"]: Traits(**row) for row in table.FORMATS}
    for name, kernel, block, dtype in table.VARIANTS:
        registry[name] = registry[kernel]._replace(
            name=name, scale_block=int(block), scale_dtype=dtype if int(block) else None
        )
        if registry[name].scales == "parts":  # another arrangement than the encoder's
            registry[name] = registry[name]._replace(encodes_on=())
    return registry


REGISTRY = _build_registry()
BY_GGUF_TYPE = {f.gguf_type: f for f in REGISTRY.values() if f.gguf_type is not None}


def formats() -> dict[str, Format]:
    """Every format, by name."""
    return {name: traits.public() for name, traits in REGISTRY.items()}


def find_format(format: object) -> Traits:
    """The format that a name, a `Format` or a member of gguf's type enumeration stands for."""
    if isinstance(format, (Format, Traits)):
        format = format.name
    if isinstance(format, str):
        if found := REGISTRY.get(format.lower()):
            return found
        close = difflib.get_close_matches(format[:64].lower(), REGISTRY, n=3)
        hint = f"did you mean {' or '.join(close)}?" if close else "floatx.formats() lists them all"
        raise ValueError(f"unknown format {format!r}; {hint}")
    # By class name, as gguf's other enumerations give the same numbers other meanings.
    if isinstance(format, enum.Enum) and type(format).__name__ == "GGMLQuantizationType":
        if found := BY_GGUF_TYPE.get(format.value):
            return found
        raise ValueError(f"GGUF type {format.name} is not a format that floatx decodes")
    raise TypeError(f"format must be a name or a gguf.GGMLQuantizationType, not {format!r}")


def takes_int8(layout: Layout) -> bool:
    """Whether the levels are integers, and each group of them shares a scale."""
    if not REGISTRY[layout.format].has_integer_levels:
        return False
    if layout.packing and layout.packing.groups is not None:
        return False
    return layout.scale is None or layout.run % _GROUP == 0 or layout.run >= layout.cols
