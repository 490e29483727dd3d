"""Decides the format in which a conversion writes each tensor."""

import os
from collections.abc import Mapping
from typing import Any

from floatx._base.dtypes import OUTPUTS
from floatx.checkpoint.contents import Contents
from floatx.checkpoint.conventions.mlx import EXPERTS
from floatx.checkpoint.files.imatrix import read as read_imatrix

from . import gguf, hugging_face
from .request import Choices, Request
from .unstacking import stays_stacked, unstacked

_ENCODED = (*hugging_face.FORMATS, *gguf.FORMATS)


def choose(
    checkpoint: Contents,
    container: str,
    to: Any,
    overrides: Mapping[str, Any] | None,
    imatrix: str | os.PathLike[str] | None,
) -> Choices:
    """`container` is what the destination will be: ".gguf", ".safetensors" or "folder"."""
    if container == "folder":
        checkpoint = unstacked(checkpoint)
    request = Request(checkpoint, to, overrides or {})
    for entry in request.entries:
        entry.require_readable()
        entry.require_sound("global_scale")  # one number; the others are read with their weights
    for format in request.formats:
        if format in gguf.FORMATS and container != ".gguf":
            raise ValueError(f"{format} is written from a GGUF file to a new .gguf file")
        if format in hugging_face.FORMATS and not (container == "folder" and checkpoint.config):
            raise ValueError(
                f"{format} is written from a folder with a config.json to a new folder"
            )
        if format not in (*OUTPUTS, *_ENCODED):
            known = ", ".join([*OUTPUTS, "fp8", "nvfp4", *gguf.FORMATS])
            raise ValueError(f"convert does not write {format}, only {known}")
    if imatrix is not None and request.formats.isdisjoint(gguf.FORMATS):
        raise ValueError("an importance matrix is for encoding to GGUF types")

    if container == ".gguf":
        importance = None if imatrix is None else read_imatrix(imatrix)
        choices = gguf.choose(request, checkpoint.table, importance)
    else:
        choices = hugging_face.choose(request, checkpoint.config or {})
    if request.to not in OUTPUTS and not any(o.format in _ENCODED for o in choices.outputs):
        example = next((f": {n!r} {why}" for n, why in choices.fallbacks.items()), "")
        raise ValueError(f"no tensor would be written as {request.to}{example}")
    choices.notes += checkpoint.notes
    if stays_stacked(checkpoint):
        choices.notes.append(
            "the experts keep MLX's name switch_mlp, under which transformers does not find them. "
            f"They are renamed only in a folder, for {' and '.join(EXPERTS)}"
        )
    return choices
