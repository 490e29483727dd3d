"""Decides the format in which a conversion writes each tensor."""

import os
from collections.abc import Mapping
from typing import Any

from floatx._base.dtypes import OUTPUTS
from floatx.checkpoint import models
from floatx.checkpoint.contents import Contents
from floatx.checkpoint.conventions.mlx import EXPERTS
from floatx.checkpoint.convert.encoded import FP8
from floatx.checkpoint.files.imatrix import read as read_imatrix
from floatx.checkpoint.views import Lazy

from . import gguf, hugging_face
from .request import Choices, Request, is_matrix
from .turning import has_halves, turned_back
from .unstacking import stays_stacked, unstacked

_ENCODED = (*hugging_face.FORMATS, *gguf.FORMATS)
_HALVES_WARNING = (
    "the experts' gate and up stay two stacks, which floatx.torch.load_model takes and "
    "transformers does not find; for transformers, convert the model's original checkpoint"
)


def choose(
    checkpoint: Contents,
    container: str,
    to: Any,
    overrides: Mapping[str, Any] | None,
    imatrix: str | os.PathLike[str] | None,
    amendments: models.Amendments,
    calibrates: bool = False,
) -> Choices:
    """`container` is what the destination will be: ".gguf", ".safetensors" or "folder"."""
    changes_side = container == ("folder" if checkpoint.is_gguf else ".gguf")
    if any(amendments) and not changes_side:
        raise ValueError(
            "a config's settings and a pre-tokenizer are for converting between a Hugging Face "
            "model and GGUF"
        )

    def asked(entries: Mapping[str, Lazy], has_config: bool = False) -> Request:
        default = _faithful_dtype(entries, container) if changes_side else None
        request = Request(entries, default if to is None else to, overrides or {})
        _check(request, container, has_config, imatrix is not None)
        return request

    if container == ".gguf":
        model = models.as_gguf(checkpoint, amendments)
        request = asked(model.entries)
        measured = None if imatrix is None else read_imatrix(imatrix)
        choices = gguf.choose(request, model, measured, calibrates)
    elif changes_side:
        folder = models.as_folder(checkpoint, amendments)
        request = asked(folder.entries, has_config=True)
        dtype = request.to if request.to in OUTPUTS else "bfloat16"
        choices = hugging_face.choose(request, folder.config | {"torch_dtype": dtype})
        choices.files, choices.notes = folder.files, choices.notes + folder.notes
    else:
        checkpoint = unstacked(checkpoint) if container == "folder" else checkpoint
        request = asked(turned_back(checkpoint), bool(checkpoint.config))
        choices = hugging_face.choose(request, checkpoint.config)
        choices.notes += checkpoint.notes
        if stays_stacked(checkpoint):
            choices.notes.append(
                "the experts keep MLX's name switch_mlp, under which transformers does not find "
                f"them. They are renamed only in a folder, for {' and '.join(EXPERTS)}"
            )
        if has_halves(checkpoint.entries):
            choices.warn(_HALVES_WARNING)
    if request.to not in OUTPUTS and not any(o.format in _ENCODED for o in choices.outputs):
        example = next((f": {n!r} {why}" for n, why in choices.fallbacks.items()), "")
        raise ValueError(f"no tensor would be written as {request.name}{example}")
    return choices


def _faithful_dtype(entries: Mapping[str, Lazy], container: str) -> str:
    """The default to and from GGUF: the 16 bits that lose least. A folder keeps float32."""
    formats = {e.format for e in entries.values() if is_matrix(e)}
    if formats == {"float32"} and container == "folder":
        return "float32"
    return "float16" if formats <= {"float16", "float32", "gptq", "awq"} else "bfloat16"


def _check(request: Request, container: str, has_config: bool, has_imatrix: bool) -> None:
    for entry in request.entries:
        entry.require_readable()
        entry.require_sound("global_scale")  # one number; the others are read with their weights
    if request.mix and container != ".gguf":
        raise ValueError(f"{request.name} can be written only to a new .gguf file")
    check_formats(request.formats, container, has_config, has_imatrix)


def check_formats(formats: set[str], container: str, has_config: bool, has_imatrix: bool) -> None:
    for format in formats:
        if format in gguf.FORMATS and container != ".gguf":
            raise ValueError(f"{format} can be written only to a new .gguf file")
        if format in hugging_face.FORMATS and not (container == "folder" and has_config):
            raise ValueError(
                f"{format} is written from a folder with a config.json to a new folder"
            )
        if format not in (*OUTPUTS, *_ENCODED):
            known = ", ".join([*OUTPUTS, *_ENCODED]).replace(FP8, "fp8")
            raise ValueError(f"convert does not write {format}, only {known}")
    if has_imatrix and formats.isdisjoint(gguf.FORMATS):
        raise ValueError("an importance matrix is for encoding to GGUF types")
