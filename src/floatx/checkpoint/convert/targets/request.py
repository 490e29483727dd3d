"""What the user asks of a conversion, and what becomes of it."""

import fnmatch
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from floatx._base.dtypes import FLOATS, OUTPUTS, output_name
from floatx._registry.formats import Format, find_format
from floatx.checkpoint.contents import Contents
from floatx.checkpoint.convert.tensors import OutputTensor
from floatx.checkpoint.files.stored import Entry, File

KEEP = "keep"
_ALIASES = {"fp8": "float8_e4m3fn", "bf16": "bfloat16", "f16": "float16", "f32": "float32"}


class Request:
    def __init__(self, checkpoint: Contents, to: Any, overrides: Mapping[str, Any]) -> None:
        if not isinstance(overrides, Mapping) or not all(isinstance(p, str) for p in overrides):
            raise TypeError(f"overrides must map patterns to formats, not be {overrides!r}")
        self.entries = list(checkpoint.entries.values())
        self.to = _format_name(to)
        self.overrides = {
            pattern: KEEP if str(format).lower() == KEEP else _format_name(format)
            for pattern, format in overrides.items()
        }
        self.formats = {self.to, *self.overrides.values()} - {KEEP}

        self.overridden: dict[str, str] = {}
        """By tensor. The first pattern that matches decides."""
        matrices = [entry.name for entry in self.entries if is_matrix(entry)]
        for pattern, format in reversed(self.overrides.items()):
            if not (names := [name for name in matrices if fnmatch.fnmatchcase(name, pattern)]):
                example = f", such as {matrices[-1]!r}" if matrices else ""
                raise ValueError(f"the pattern {pattern!r} matches no matrix's whole name{example}")
            self.overridden |= dict.fromkeys(names, format)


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
    config: dict[str, Any] = field(default_factory=dict)
    """What a folder's config.json gains."""

    @property
    def dtype(self) -> str | None:
        """That of the model, if it changes."""
        return self.request.to if self.request.to in OUTPUTS else None


def is_matrix(entry: Entry) -> bool:
    """Or a stack of them: of real numbers, and more than one row."""
    is_real = entry.is_quantised or entry.format in FLOATS
    return is_real and len(entry.shape) > 1 and math.prod(entry.shape) > entry.shape[-1]


def _format_name(format: Any) -> str:
    if isinstance(format, str):
        return _ALIASES.get(format.lower()) or find_format(format).name
    return find_format(format).name if isinstance(format, (Enum, Format)) else output_name(format)
