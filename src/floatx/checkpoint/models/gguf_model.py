"""A Hugging Face model as the tensors and metadata of a GGUF file."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from floatx._base.arrays import Array
from floatx._base.errors import FormatError
from floatx.checkpoint import conventions
from floatx.checkpoint.contents import Contents
from floatx.checkpoint.conventions.gguf import with_scales
from floatx.checkpoint.files.config import (
    CONFIG,
    QUANTISATION_FILES,
    Settings,
    quantisation,
    read_config,
)
from floatx.checkpoint.files.gguf import QUANTIZATION_VERSION, Metadata, Value
from floatx.checkpoint.files.side_files import ADAPTER_CONFIG
from floatx.checkpoint.files.stored import Derived, Entry, File, Stored
from floatx.checkpoint.views import Lazy

from . import settings, tensors
from .blueprint import Blueprint
from .tokenizers import reading, vocabulary

GENERATION = "generation_config.json"
FILES = (CONFIG, *QUANTISATION_FILES, ADAPTER_CONFIG, GENERATION, *reading.FILES)
"""Patterns for all that `describe` reads."""
SAMPLING = {
    "general.sampling.top_k": ("top_k", "i32"),
    "general.sampling.top_p": ("top_p", "f32"),
    "general.sampling.temp": ("temperature", "f32"),
}

_IN_THE_CACHE = re.compile(r"models--.+?--(.+)")


class Amendments(NamedTuple):
    """What the user says of a model, in place of what its files do."""

    config: Mapping[str, Any] = {}
    pre_tokenizer: str | None = None

    @classmethod
    def checked(cls, config: Any, pre_tokenizer: Any) -> "Amendments":
        config = {} if config is None else config
        if not (isinstance(config, Mapping) and all(isinstance(key, str) for key in config)):
            raise TypeError(f"config must map the names of settings to values, not be {config!r}")
        if not isinstance(pre_tokenizer, str | None):
            raise TypeError(f"pre_tokenizer must be a name, not {pre_tokenizer!r}")
        return cls(json.loads(json.dumps({**config})), pre_tokenizer)


class Description(NamedTuple):
    """All that is known without the weights."""

    model: Blueprint
    fields: dict[str, Value]
    computed: dict[str, Array]
    notes: list[str]


class GgufModel(NamedTuple):
    """Whether it comes from a folder or from a GGUF file."""

    entries: Mapping[str, Lazy]
    """In the shapes that the file has, and with NVFP4's second scale a part of its weight."""
    fields: Metadata
    stored: Mapping[str, Entry] = {}
    """The table of a source that is GGUF. One that is not has none."""
    dropped: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


def describe(folder: Path, amendments: Amendments) -> Description:
    """Refuses all that can be refused before the weights are there."""
    model = blueprint(folder, amendments)
    conventions.check(quantisation(folder, read_config(folder)))
    keys, computed = settings.to_gguf(model)
    generation = reading.read_if_there(folder / GENERATION)
    tokens, notes = reading.read(folder, model, generation, amendments.pre_tokenizer)
    fields = {
        "general.architecture": Value("string", model.family.architecture),
        "general.type": Value("string", "model"),
        "general.name": Value("string", vocabulary.safe_name(_name(folder), tokens)),
        "general.quantization_version": Value("u32", QUANTIZATION_VERSION),
    }
    fields |= _sampling(generation) | keys | vocabulary.to_fields(tokens)
    if (folder / ADAPTER_CONFIG).exists():
        notes.append("the folder's adapter is left out; merge it into the weights to have it")
    return Description(model, fields, computed, notes)


def as_gguf(checkpoint: Contents, amendments: Amendments) -> GgufModel:
    if checkpoint.is_gguf:
        return GgufModel(with_scales(checkpoint.table), checkpoint.metadata, checkpoint.table)
    folder = checkpoint.source.folder
    model, fields, computed, notes = describe(folder, amendments)
    entries, dropped = tensors.to_gguf(model, checkpoint.entries)
    if model.is_multimodal:
        notes.append("the file has the language model alone, without the vision tower")
    entries = _entries(computed, folder) | entries
    return GgufModel(entries, fields, dropped=tuple(dropped), notes=tuple(notes))


def gguf_tensors(checkpoint: Contents) -> dict[str, Lazy]:
    """The weights of a Hugging Face model under GGUF's names and in its order of rows. It needs no
    tokenizer, minds no setting that llama.cpp lacks, and leaves out `rope_freqs` and its like."""
    model = blueprint(checkpoint.source.folder, Amendments())
    return tensors.to_gguf(model, checkpoint.entries)[0]


def amended_config(folder: Path, amendments: Amendments) -> dict[str, Any]:
    config = read_config(folder)
    if config is None:
        what = "is an adapter, with" if (folder / ADAPTER_CONFIG).exists() else "has"
        raise FormatError(f"{folder} {what} no {CONFIG}, which a GGUF file's metadata comes from")
    given, text = {**amendments.config}, config.get("text_config")
    return config | given | ({"text_config": text | given} if isinstance(text, dict) else {})


def blueprint(folder: Path, amendments: Amendments) -> Blueprint:
    given, config = amendments.config, amended_config(folder, Amendments())
    model = Blueprint(amended_config(folder, amendments), folder / CONFIG, given)
    text = config.get("text_config")
    known = {*config, *(text if isinstance(text, dict) else ()), *model.settings()}
    if unknown := given.keys() - known:
        raise ValueError(f"{min(unknown)!r} would change nothing, as the model has no such setting")
    return model


def _name(folder: Path) -> str:
    folder = folder.resolve()
    cached = folder.parent.name == "snapshots" and _IN_THE_CACHE.fullmatch(folder.parts[-3])
    return (cached[1] if cached else folder.name).encode(errors="replace").decode()


def _sampling(generation: Settings) -> dict[str, Value]:
    fields = {}
    for key, (setting, kind) in SAMPLING.items():
        value = generation.integer(setting) if kind == "i32" else generation.values.get(setting)
        if value is not None:
            if type(value) not in (int, float) or not abs(value) < 2**31:
                raise generation.error(setting, "where a number is expected")
            fields[key] = Value(kind, value)
    return fields


def _entries(computed: Mapping[str, Array], folder: Path) -> dict[str, Lazy]:
    """Their place, for messages, is the config that they come from."""
    entries: dict[str, Lazy] = {}
    for name, values in computed.items():
        place = Stored(name, "float32", values.shape, File(folder / CONFIG), 0, 0)
        options = {"data": Derived(np.array, (values,))}
        entries[name] = Entry(name, "float32", values.shape, place, options)
    return entries
