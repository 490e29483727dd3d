"""What the user asks of a conversion, and what becomes of it."""

import fnmatch
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from floatx._base.dtypes import FLOATS, OUTPUTS, output_name
from floatx._registry.formats import REGISTRY, Format, find_format
from floatx.checkpoint.convert import mixes
from floatx.checkpoint.convert.tensors import OutputTensor
from floatx.checkpoint.files.gguf import Metadata
from floatx.checkpoint.files.stored import File
from floatx.checkpoint.views import Lazy

from .folder_formats import TARGETS

KEEP = "keep"
_DEFAULT = "bfloat16"
_ALIASES = {"fp8": "float8_e4m3fn", "bf16": "bfloat16", "f16": "float16", "f32": "float32"}


class Request:
    def __init__(self, entries: Mapping[str, Lazy], to: Any, overrides: Mapping[str, Any]) -> None:
        self.formats = formats_named(to, overrides)
        self.entries = list(entries.values())
        self.to = _format_name(_DEFAULT if to is None else to)
        self.mix = to if isinstance(to, mixes.Mix) else None
        """`to` is then its base type."""
        self.overrides = {pattern: _override(format) for pattern, format in overrides.items()}

        self.overridden: dict[str, str] = {}
        """By tensor. The first pattern that matches decides."""
        matrices = [entry.name for entry in self.entries if is_matrix(entry)]
        for pattern, format in reversed(self.overrides.items()):
            if not (names := [name for name in matrices if fnmatch.fnmatchcase(name, pattern)]):
                example = f", such as {matrices[-1]!r}" if matrices else ""
                raise ValueError(f"the pattern {pattern!r} matches no matrix's whole name{example}")
            self.overridden |= dict.fromkeys(names, format)

    @property
    def name(self) -> str:
        return self.mix.name if self.mix else self.to


@dataclass
class Choices:
    request: Request
    outputs: list[OutputTensor] = field(default_factory=list)
    fallbacks: dict[str, str] = field(default_factory=dict)
    """Why each of these tensors is not encoded as asked."""
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    """Those of the notes that cannot wait until the work is done."""
    imatrix: File | None = None
    dropped: list[str] = field(default_factory=list)
    """Tensors of the source that have no place in this kind of file."""
    metadata: Metadata = field(default_factory=dict)
    """Of a GGUF file."""
    config: dict[str, Any] | None = None
    """Of a folder."""
    files: dict[str, bytes] = field(default_factory=dict)
    """The small files of a folder that has none to copy."""

    @property
    def dtype(self) -> str | None:
        """That of the model, if it changes."""
        return self.request.to if self.request.to in OUTPUTS else None

    def warn(self, note: str) -> None:
        self.notes.append(note)
        self.warnings.append(note)


def is_matrix(entry: Lazy) -> bool:
    """Or a stack of them: of real numbers, and more than one row."""
    is_real = entry.is_quantised or entry.format in FLOATS
    return is_real and len(entry.shape) > 1 and math.prod(entry.shape) > entry.shape[-1]


def target(to: Any, mix: Any) -> Any:
    """The two as one: a mix, or else `to`."""
    if mix is None:
        is_mix = isinstance(to, str) and to.upper() in mixes.MIXES and to.lower() not in REGISTRY
        return mixes.find(to) if is_mix else to
    if to is not None:
        raise ValueError(f"give a format or a mix, not both {to} and {mix}")
    return mixes.find(mix)


def formats_named(to: Any, overrides: Mapping[str, Any]) -> set[str]:
    if not isinstance(overrides, Mapping) or not all(isinstance(p, str) for p in overrides):
        raise TypeError(f"overrides must map patterns to formats, not be {overrides!r}")
    return {_format_name(_DEFAULT if to is None else to), *map(_override, overrides.values())} - {
        KEEP
    }


def _override(format: Any) -> str:
    return KEEP if str(format).lower() == KEEP else _format_name(format)


def _format_name(format: Any) -> str:
    if isinstance(format, mixes.Mix):
        return format.base
    if isinstance(format, str):
        name = format.lower()
        if name.startswith("mlx") and name not in TARGETS:
            known = ", ".join(target for target in TARGETS if target.startswith("mlx"))
            raise ValueError(f"MLX has no {format}, only {known}")
        return name if name in TARGETS else _ALIASES.get(name) or find_format(format).name
    return find_format(format).name if isinstance(format, (Enum, Format)) else output_name(format)
