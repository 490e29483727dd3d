"""What a checkpoint is, from its headers and small files. Odd metadata is passed over."""

import math
import os
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from floatx._base.errors import FormatError
from floatx.checkpoint.contents import Contents, read_contents
from floatx.checkpoint.files import llama_cpp
from floatx.checkpoint.files.config import read_config
from floatx.checkpoint.files.stored import Entry
from floatx.checkpoint.models.tokenizers import reading

from . import mainline

_TEMPLATE, _IMATRIX = "tokenizer.chat_template", "quantize.imatrix."


class Amount(NamedTuple):
    tensors: int
    values: int
    bytes: int
    bits_per_value: float | None

    @classmethod
    def of(cls, entries: Collection[Entry]) -> "Amount":
        n_values = sum(math.prod(entry.shape) for entry in entries)
        n_bytes = sum(entry.nbytes for entry in entries)
        return cls(len(entries), n_values, n_bytes, 8 * n_bytes / n_values if n_values else None)


class Importance(NamedTuple):
    """What a GGUF file records of the matrix that it was quantised with."""

    file: str | None
    dataset: str | None
    entries: int | None
    chunks: int | None


class Model(NamedTuple):
    """None is for what the files do not say."""

    name: str | None = None
    architecture: str | None = None
    layers: int | None = None
    experts: int | None = None
    context: int | None = None
    label: str | None = None
    """Such as Q4_K_M. Nothing holds the tensors to it."""
    chat_templates: dict[str, str] | None = None
    """By name. The usual one is "default"."""
    importance: Importance | None = None


class Overview(NamedTuple):
    model: Model
    is_gguf: bool
    files: dict[str, int]
    """The size of each that holds tensors."""
    llama_cpp: mainline.Verdict
    tensors: list[Entry]
    formats: dict[str, Amount]
    """The largest first."""
    total: Amount


def overview(path: str | os.PathLike[str], *, raw: bool, allow_unscaled: bool) -> Overview:
    try:
        checkpoint = read_contents(path, raw=raw, allow_unscaled=allow_unscaled)
    except FormatError as error:
        read_contents(path, raw=True)  # a damaged file fails here too, and gets no advice
        raise FormatError(f"{error}. With --raw, its tensors are listed as stored") from None
    if raw and not checkpoint.is_gguf:
        with suppress(FormatError, OSError):
            checkpoint = replace(checkpoint, config=read_config(checkpoint.source.folder))

    entries, by_format = list(checkpoint.entries.values()), defaultdict(list)
    for entry in entries:
        by_format[entry.format].append(entry)
    formats = [(format, Amount.of(members)) for format, members in by_format.items()]
    return Overview(
        _of_gguf(checkpoint.metadata) if checkpoint.is_gguf else _of_folder(checkpoint),
        checkpoint.is_gguf,
        {file.path.name: file.size for file in checkpoint.files},
        mainline.verdict(checkpoint),
        entries,
        dict(sorted(formats, key=lambda item: -item[1].bytes)),
        Amount.of(entries),
    )


def _first(kind: type, values: dict[str, Any], *keys: str) -> Any:
    return next((values[key] for key in keys if type(values.get(key)) is kind), None)


def _of_gguf(fields: mainline.Fields) -> Model:
    values = {key: f.value() for key, f in fields.items() if not f.kind.startswith("array")}
    architecture = _first(str, values, "general.architecture")
    importance = Importance(
        *(_first(str, values, _IMATRIX + key) for key in ("file", "dataset")),
        *(_first(int, values, _IMATRIX + key) for key in ("entries_count", "chunks_count")),
    )
    return Model(
        name=_first(str, values, "general.name"),
        architecture=architecture,
        layers=_first(int, values, f"{architecture}.block_count"),
        experts=_first(int, values, f"{architecture}.expert_count"),
        context=_first(int, values, f"{architecture}.context_length"),
        label=llama_cpp.LABELS.get(_first(int, values, "general.file_type")),
        chat_templates={
            key[len(_TEMPLATE) + 1 :] or "default": value
            for key, value in values.items()
            if f"{key}.".startswith(f"{_TEMPLATE}.") and isinstance(value, str) and value
        },
        importance=importance if any(importance) else None,
    )


def _of_folder(checkpoint: Contents) -> Model:
    if not (config := checkpoint.config):
        return Model()
    folder, templates = checkpoint.source.folder, None
    with suppress(FormatError, OSError):
        templates = reading.templates(folder, reading.read_if_there(folder / reading.OPTIONS))
    text = config | (_first(dict, config, "text_config") or {})
    return Model(
        architecture=_first(str, config, "model_type", "_class_name"),
        layers=_first(int, text, "num_hidden_layers", "n_layer", "num_layers"),
        experts=_first(int, text, "num_local_experts", "num_experts", "n_routed_experts"),
        context=_first(int, text, "max_position_embeddings", "n_positions"),
        chat_templates=templates,
    )
