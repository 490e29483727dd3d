"""A GGUF model as the tensors and small files of a Hugging Face folder."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from floatx._base.errors import FormatError
from floatx.checkpoint.contents import Contents
from floatx.checkpoint.files.config import Settings, json_file
from floatx.checkpoint.files.gguf import Metadata
from floatx.checkpoint.views import Lazy

from . import rope, settings, tensors
from .blueprint import Blueprint
from .gguf_model import GENERATION, SAMPLING, Amendments
from .tokenizers import vocabulary, writing
from .values import shortest


class FolderModel(NamedTuple):
    entries: Mapping[str, Lazy]
    config: dict[str, Any]
    files: dict[str, bytes]
    """The others: the tokenizer's, and the settings of generation."""
    notes: list[str]


def as_folder(checkpoint: Contents, amendments: Amendments) -> FolderModel:
    fields, place = checkpoint.metadata, checkpoint.files[0].path
    entries = dict(checkpoint.entries)
    divisors = {
        name: np.asarray(entries.pop(name).qarray()).reshape(-1)
        for name in rope.TENSORS
        if name in entries
    }
    shapes = {name: entry.shape for name, entry in entries.items()}
    config, unread = settings.to_config(fields, shapes, divisors, place)
    model = Blueprint(config, place)
    renamed = tensors.to_transformers(model, entries)
    notes = [f"the config has nothing for {', '.join(unread)}"] if unread else []

    tokens = vocabulary.from_fields(fields, place, amendments.pre_tokenizer)
    if tokens is None:
        files, ids = {}, dict[str, Any]()
        notes.append("the file has no tokenizer, so neither has the folder")
    elif len(tokens.tokens) > model.n_tokens:
        raise FormatError(
            f"{place} has {len(tokens.tokens)} tokens, and embeddings for only {model.n_tokens}"
        )
    else:
        files = writing.files(tokens, model.context, place)
        ids = {f"{role}_token_id": tokens.ids.get(role) for role in ("bos", "eos", "pad")}
        given = {key: i for key, i in amendments.config.items() if key in ids}
        files[GENERATION] = json_file(_generation(ids, tokens.endings(), fields, place) | given)
    return FolderModel(renamed, config | ids | dict(amendments.config), files, notes)


def _generation(
    ids: dict[str, Any], endings: list[int], fields: Metadata, place: object
) -> dict[str, Any]:
    given = {name: fields[key].value() for key, (name, _) in SAMPLING.items() if key in fields}
    sampling = {name: shortest(value) for name, value in given.items()}
    # transformers will not save settings of sampling without `do_sample`, nor sample at 0.
    sampling = sampling | {"do_sample": True} if sampling and sampling.get("temperature", 1) else {}
    ids = ids | ({"eos_token_id": endings} if len(endings) > 1 else {})
    return Settings(ids | sampling, place).values
