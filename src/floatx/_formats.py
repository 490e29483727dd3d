"""The registry of formats, built from the list in include/floatx/formats.h."""

import difflib
import enum
from dataclasses import dataclass, field, replace
from typing import Any

from . import _cpu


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

    _kernel: str = field(repr=False)
    _unit_values: int = field(repr=False)
    _unit_bytes: int = field(repr=False)
    _row_extra_bytes: int = field(repr=False)
    _gguf_type: int | None = field(repr=False)
    _scale_dtype: str | None = field(default=None, repr=False)

    def _row_bytes(self, cols: int) -> int:
        if cols % self._unit_values:
            raise ValueError(
                f"{self.name} needs rows of a multiple of {self._unit_values} values, not {cols}"
            )
        return cols // self._unit_values * self._unit_bytes + self._row_extra_bytes

    def _cols(self, row_bytes: int) -> int:
        units, rest = divmod(row_bytes - self._row_extra_bytes, self._unit_bytes)
        if rest or units < 0:
            extra = f"{self._row_extra_bytes} bytes plus " if self._row_extra_bytes else ""
            raise ValueError(
                f"a row of {self.name} is {extra}a multiple of {self._unit_bytes} bytes, "
                f"not {row_bytes}"
            )
        return units * self._unit_values


# Elements with a fixed scale scheme: element, values per scale, scale dtype.
_SCHEMES = {
    "mxfp8": ("float8_e4m3fn", 32, "float8_e8m0fnu"),
    "mxfp4": ("float4_e2m1fn_x2", 32, "float8_e8m0fnu"),
    "nvfp4": ("float4_e2m1fn_x2", 16, "float8_e4m3fn"),
}

# The same layouts under their original names, whose data has no default codebook.
_FOREIGN_TRELLISES = {"turbo3_tcq": "tcq3", "turbo2_tcq": "tcq2"}


def _verbs(name: str, family: str) -> tuple[str, ...]:
    encodes = family in ("element", "trellis", "rowwise") or name in _cpu.GGUF_ENCODERS
    reading = ("dequantize", "get_rows", "embedding_bag", "linear")
    return (*reading, "quantize", "set_rows") if encodes else reading


def _from_kernel(info: dict[str, Any]) -> Format:
    name = info["name"].decode()
    return Format(
        name=name,
        family=info["family"].decode(),
        bits=8 * info["block_bytes"] / info["block_values"],
        block=info["block_values"],
        verbs=_verbs(name, info["family"].decode()),
        _kernel=name,
        _unit_values=info["block_values"],
        _unit_bytes=info["block_bytes"],
        _row_extra_bytes=info["row_extra_bytes"],
        _gguf_type=info["gguf_type"] if info["gguf_type"] >= 0 else None,
    )


def _build_registry() -> dict[str, Format]:
    registry = {format.name: format for format in map(_from_kernel, _cpu.FORMATS)}
    for name, (element, block, scale_dtype) in _SCHEMES.items():
        registry[name] = replace(
            registry[element], name=name, block=block, _scale_dtype=scale_dtype
        )
    for name, layout in _FOREIGN_TRELLISES.items():
        registry[name] = replace(registry[layout], name=name)
    return registry


_REGISTRY = _build_registry()
BY_GGUF_TYPE = {f._gguf_type: f for f in _REGISTRY.values() if f._gguf_type is not None}


def formats() -> dict[str, Format]:
    """Every format, by name."""
    return dict(_REGISTRY)


def find_format(format: object) -> Format:
    """The format that a name, a `Format` or a member of gguf's type enumeration stands for."""
    if isinstance(format, Format):
        format = format.name
    if isinstance(format, str):
        if found := _REGISTRY.get(format.lower()):
            return found
        close = difflib.get_close_matches(format[:64].lower(), _REGISTRY, n=3)
        hint = f"did you mean {' or '.join(close)}?" if close else "floatx.formats() lists them all"
        raise ValueError(f"unknown format {format!r}; {hint}")
    # By class name, as gguf's other enumerations give the same numbers other meanings.
    if isinstance(format, enum.Enum) and type(format).__name__ == "GGMLQuantizationType":
        if found := BY_GGUF_TYPE.get(format.value):
            return found
        raise ValueError(f"GGUF type {format.name} is not a format that floatx decodes")
    raise TypeError(f"format must be a name or a gguf.GGMLQuantizationType, not {format!r}")
