"""Whether mainline llama.cpp loads a checkpoint, as far as its headers tell.

"no" is for what llama.cpp is known to refuse, and "yes" for a model whose every tensor has been
held against its family's table. All between is "maybe".
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np

from floatx._registry.formats import BY_GGUF_TYPE
from floatx.checkpoint.contents import Contents
from floatx.checkpoint.files import gguf, llama_cpp
from floatx.checkpoint.files.stored import Entry, brief
from floatx.checkpoint.models import Amendments, describe, rope, settings, tensors
from floatx.checkpoint.models.blueprint import Blueprint
from floatx.checkpoint.models.families import FAMILIES, KEYS
from floatx.checkpoint.models.tokenizers.vocabulary import PHI3, PHI3_KEEPS_SPACES

Answer = Literal["yes", "maybe", "no"]
Fields = Mapping[str, gguf.Field]

_TOKENIZER = "tokenizer.ggml."
_NEEDED = ("context_length", "embedding_length", "block_count")
_COMPANIONS = {
    "adapter": "an adapter, for --lora",
    "imatrix": "an importance matrix, for --imatrix",
    "clip": "a projector, for --mmproj",
    "controlvector": "a control vector, for --control-vector",
}
_NOT_FOR_WEIGHTS = ("q8_1", "q8_k", "float64", "int8", "int16", "int32", "int64")


class Verdict(NamedTuple):
    loads: Answer
    reasons: list[str]
    """With "yes", what to beware of."""


class _Finding(NamedTuple):
    loads: Answer
    reason: str


def verdict(checkpoint: Contents) -> Verdict:
    if not checkpoint.is_gguf:
        return Verdict("no", [_way_to_gguf(checkpoint)])
    findings = [*_of_container(checkpoint), *_of_model(checkpoint)]
    for answer in ("no", "maybe", "yes"):
        if reasons := [reason for loads, reason in findings if loads == answer]:
            return Verdict(answer, reasons)
    return Verdict("yes", [])


def _way_to_gguf(checkpoint: Contents) -> str:
    if not checkpoint.config:
        return "it is not GGUF"
    try:
        describe(checkpoint.source.folder, Amendments())
    except (ValueError, OSError) as error:
        return f"it is not GGUF, and floatx convert would refuse it: {error}"
    return "it is not GGUF, but floatx convert can make a .gguf file of this family"


def _no(reason: str) -> _Finding:
    return _Finding("no", reason)


def _unknown(what: str) -> _Finding:
    return _no(f"{what} is unknown to it, as of {llama_cpp.VERSION}")


def _text(fields: Fields, key: str) -> str:
    return fields[key].value() if key in fields and fields[key].kind == "string" else ""


def _some(names: list[str]) -> str:
    return brief(names[0]) + (f" (and {len(names) - 1} more)" if names[1:] else "")


def _of_container(checkpoint: Contents) -> Iterator[_Finding]:
    """What keeps ggml from opening the file."""
    fields, table = checkpoint.metadata, checkpoint.table.values()
    numbers = {entry.format: gguf.type_number(entry.format) for entry in table}
    foreign = sorted(format for format, number in numbers.items() if number not in llama_cpp.TYPES)
    if theirs := [format for format in foreign if numbers[format] in BY_GGUF_TYPE]:
        yield _no(f"only ik_llama.cpp has {', '.join(theirs)}")
    yield from (_unknown(f"the tensor type {numbers[f]}") for f in foreign if f not in theirs)
    if names := [e.name for e in table if len(e.name.encode()) > llama_cpp.NAME_BYTES]:
        yield _no(f"the name {_some(names)} is longer than {llama_cpp.NAME_BYTES} bytes")
    if names := [e.name for e in table if len(e.shape) > llama_cpp.RANK]:
        yield _no(f"{_some(names)} has more than {llama_cpp.RANK} axes")
    if keys := [key for key, field in fields.items() if field.kind == "array of array"]:
        yield _no(f"the key {_some(keys)} is an array of arrays")
    yield from _mistyped(fields, {"general.alignment": "u32"})

    if names := [e.name for e in table if e.data.offset % gguf.alignment({})]:
        yield _no(f"{_some(names)} is not aligned to {gguf.alignment({})} bytes")
    step, spans = gguf.alignment(fields), [entry.data for entry in table]
    gaps = {b.name: b.offset - a.offset - a.nbytes for a, b in pairwise(spans) if a.file is b.file}
    if names := [name for name, gap in gaps.items() if not 0 <= gap < step]:
        yield _no(f"the data of {_some(names)} does not follow that of the tensor listed before it")
    first = checkpoint.files[0].path.name
    if first not in checkpoint.source.shards:
        yield _Finding("yes", f"it must be given the first part, {first}")


def _mistyped(fields: Fields, kinds: dict[str, str]) -> Iterator[_Finding]:
    for key, kind in kinds.items():
        if key in fields and fields[key].kind != kind:
            yield _no(f"the key {key} is {fields[key].kind}, not {kind}")


def _missing(fields: Fields, keys: list[str]) -> Iterator[_Finding]:
    if absent := [key for key in keys if key not in fields]:
        yield _no(f"the metadata lacks {', '.join(absent)}")


def _of_model(checkpoint: Contents) -> Iterator[_Finding]:
    fields = checkpoint.metadata
    name = _text(fields, "general.architecture")
    if what := _COMPANIONS.get(_text(fields, "general.type")) or _COMPANIONS.get(name):
        yield _no(f"it is not a model but {what}")
    elif not name:
        yield _no("it names no architecture")
    elif name not in llama_cpp.ARCHITECTURES:
        yield _unknown(f"the architecture {brief(name)}")
    elif not checkpoint.table:
        yield _no("it has no tensors")
    else:
        yield from _of_settings(fields, name)
        yield from _of_tokenizer(fields)
        yield from _of_tensors(checkpoint, name)


def _of_settings(fields: Fields, architecture: str) -> Iterator[_Finding]:
    own = (family.keys for family in FAMILIES.values() if family.architecture == architecture)
    keys = next(own, _NEEDED)
    needed = [key for key in keys if key in _NEEDED or key.endswith("epsilon")]
    yield from _missing(fields, [f"{architecture}.{key}" for key in needed])
    kinds = {f"{architecture}.{key}": KEYS[key][1] for key in keys}
    # Some may have a value for each layer.
    single = {key: field for key, field in fields.items() if not field.kind.startswith("array")}
    yield from _mistyped(single, kinds)


def _of_tokenizer(fields: Fields) -> Iterator[_Finding]:
    model, pre = (_text(fields, _TOKENIZER + key) for key in ("model", "pre"))
    if not model:
        yield _no("it has no tokenizer")
    elif model not in llama_cpp.TOKENIZERS:
        yield _unknown(f"the tokenizer {brief(model)}")
    elif model in ("none", "no_vocab"):
        yield _Finding("maybe", "it has no vocabulary, so it cannot be given text")
    else:
        needs_merges = model == "gpt2" and pre != "kimi-k2"
        needed = ("tokens", "merges") if needs_merges else ("tokens",)
        yield from _missing(fields, [_TOKENIZER + key for key in needed])
        kinds = {"pre": "string", "token_type": "array of i32"}
        kinds |= {f"{role}_token_id": "u32" for role in ("bos", "eos", "unknown", "padding")}
        kinds |= {f"add_{role}_token": "bool" for role in ("bos", "eos")}
        kinds |= dict.fromkeys(needed, "array of string")
        yield from _mistyped(fields, {_TOKENIZER + key: kind for key, kind in kinds.items()})
        yield from _of_tokens(fields)
        if model == "gpt2" and not pre:
            yield _Finding("yes", "it names no pre-tokenizer, so text may be split wrongly")
        elif model == "gpt2" and pre not in llama_cpp.PRE_TOKENIZERS:
            yield _unknown(f"the pre-tokenizer {brief(pre)}")


def _tokens(fields: Fields) -> list[str]:
    field = fields.get(f"{_TOKENIZER}tokens")
    return field.value() if field and field.kind == "array of string" else []


def _of_tokens(fields: Fields) -> Iterator[_Finding]:
    counts = Counter(_tokens(fields))
    if twice := [token for token, count in counts.items() if token and count > 1]:
        yield _no(f"the token {_some(twice)} occurs twice")
    for key in (f"{_TOKENIZER}scores", f"{_TOKENIZER}token_type"):
        if key in fields and (length := fields[key].length) < counts.total():
            yield _no(f"{key} has {length} items for {counts.total()} tokens")
    is_phi3 = PHI3.search(_text(fields, "general.name"))
    if is_phi3 and not counts.keys() >= {*PHI3_KEEPS_SPACES, "</s>"}:
        yield _no("general.name says Phi-3, and the vocabulary lacks that model's special tokens")


def _of_tensors(checkpoint: Contents, architecture: str) -> Iterator[_Finding]:
    if all(family.architecture != architecture for family in FAMILIES.values()):
        yield _Finding("maybe", f"it knows {architecture}, whose tensors floatx cannot check")
        return
    table = checkpoint.table
    if "token_embd.weight" not in table:
        yield _no("the tensor 'token_embd.weight' is missing")
        return
    layers = checkpoint.metadata.get(f"{architecture}.block_count")
    if layers and layers.kind == "u32" and not 0 < layers.value() <= len(table):
        yield _no(f"it has {len(table)} tensors for {layers.value()} layers")
        return
    try:
        model = _blueprint(checkpoint.metadata, table, checkpoint.files[0].path.name)
    except ValueError as error:
        yield _Finding("maybe", f"floatx cannot check its tensors: {error}")
        return
    tokens = checkpoint.metadata.get(f"{_TOKENIZER}tokens")
    if tokens and tokens.length != model.n_tokens:
        yield _no(f"it has {tokens.length} tokens for {model.n_tokens} rows of embeddings")

    places = {place.name: place for place in tensors.places(model)}
    for name, entry in table.items():
        if name in places and _padded(entry.shape) != _padded(shape := places[name].shape):
            yield _no(f"{brief(name)} has shape {entry.shape}, where the sizes give {shape}")
            break
    vectors = (e for e in table.values() if e.name in places and e.name.endswith("norm.weight"))
    if names := [entry.name for entry in vectors if entry.format != "float32"]:
        yield _no(f"{_some(names)} is not float32, which stops it when it computes")
    if names := [e.name for e in table.values() if _has_odd_type(e)]:
        yield _Finding("maybe", f"{_some(names)} has a type that it may not compute with")

    absent = [name for name, place in places.items() if place.is_needed and name not in table]
    if model.family.can_tie:
        absent = [name for name in absent if name != "output.weight"]
    # llama.cpp has variants that the tables lack, in which one tensor takes the place of others.
    if others := [name for name in table if name not in places and name not in rope.TENSORS]:
        yield _Finding("maybe", f"floatx knows no place for {_some(others)} in {architecture}")
    elif weights := [name for name in absent if name.endswith(".weight")]:
        yield _no(f"the tensor {_some(weights)} is missing")
    elif absent:
        yield _Finding("maybe", f"the bias {_some(absent)} is missing")


def _has_odd_type(entry: Entry) -> bool:
    return entry.format in _NOT_FOR_WEIGHTS or (len(entry.shape) < 2 and entry.format != "float32")


def _padded(shape: tuple[int, ...]) -> tuple[int, ...]:
    """ggml gives every tensor four axes, of which the outer ones may be 1."""
    return (1,) * (llama_cpp.RANK - len(shape)) + shape


def _blueprint(fields: Fields, table: dict[str, Entry], place: str) -> Blueprint:
    divisors = {n: np.asarray(table[n].qarray()).reshape(-1) for n in rope.TENSORS if n in table}
    shapes = {name: entry.shape for name, entry in table.items()}
    return Blueprint(settings.to_config(fields, shapes, divisors, place)[0], place)
