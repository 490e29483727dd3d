"""A model's tensors under GGUF's names, and under transformers'. Nothing is read until asked."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from floatx._base.arrays import Shape
from floatx._base.dtypes import FLOATS
from floatx._base.errors import FormatError
from floatx.checkpoint.files.stored import Entry, brief
from floatx.checkpoint.views import Change, Half, Lazy, Transposed, View, bands

from .blueprint import Blueprint
from .families import Module

_BUFFER = re.compile(r"(^|\.)((attn|attention)\.bias|masked_bias|rotary_emb\.inv_freq)$")
_VISION = re.compile(r"(model\.)?(vision_tower|vision_model|multi_modal_projector)\.")
_EMBEDDINGS, _OUTPUT = "token_embd.weight", "output.weight"


class Place(NamedTuple):
    """A tensor that the model has, or may have."""

    name: str
    """In GGUF."""
    original: str
    """In transformers, with `{}` for the number of an expert."""
    shape: Shape
    """In GGUF."""
    change: Change
    is_needed: bool

    @property
    def original_shape(self) -> Shape:
        """Of one expert, where there are several."""
        return self.change.shape(self.shape[-2:])


def to_gguf(model: Blueprint, entries: Mapping[str, Entry]) -> tuple[dict[str, Lazy], list[str]]:
    """With the names of the entries that have no part in the result."""
    pool: dict[str, Entry] = {}
    dropped = []
    for name, entry in entries.items():
        if _BUFFER.search(name) or (model.is_multimodal and _VISION.match(name)):
            dropped.append(name)
        elif (other := pool.setdefault(_short(model, name), entry)) is not entry:
            raise entry.data.error(f"is a second {brief(other.name)}")

    tensors: dict[str, Lazy] = {}
    by_name = {}
    for place in places(model):
        by_name[place.name] = place
        if "{}" in place.original:
            tensors[place.name] = _stacked(model, place, pool)
        elif found := pool.pop(_short(model, place.original), None):
            place = _oriented(place, found, tensors)
            tensors[place.name] = _changed(found, place.name, place.original_shape, place.change)
        elif place.is_needed and not (place.name in (_EMBEDDINGS, _OUTPUT) and model.is_tied):
            raise _missing(model, place.original)

    for name in [name for name in pool if name.endswith("experts.gate_up_proj")]:
        del pool[name]  # which two tensors have shared
    for entry in pool.values():
        # GPTQ's tools gave every layer a bias of zeros.
        if not entry.name.endswith(".bias") or np.asarray(entry.build()).any():
            raise _unknown(model, entry)
        dropped.append(entry.name)
    if model.is_tied:
        if not tensors.keys() & {_EMBEDDINGS, _OUTPUT}:
            raise _missing(model, by_name[_EMBEDDINGS].original)
        dropped += _tie(tensors, model.family.can_tie)
    return {name: tensors[name] for name in by_name if name in tensors}, dropped


def to_transformers(model: Blueprint, entries: Mapping[str, Entry]) -> dict[str, Lazy]:
    pool, tensors = dict(entries), dict[str, Lazy]()
    for place in places(model):
        entry = pool.pop(place.name, None)
        if entry is None:
            if place.is_needed and not (place.name == _OUTPUT and model.is_tied):
                raise _missing(model, place.name)
        elif "{}" in place.original:
            _require_shape(entry, place.shape)
            for expert in range(model.n_experts):
                name = place.original.format(expert)
                tensors[name] = View(name, place.original_shape, (entry,), expert=expert)
        else:
            undone = place.change.inverse()
            tensors[place.original] = _changed(entry, place.original, place.shape, undone)
    for entry in pool.values():
        raise _unknown(model, entry)
    return tensors


def places(model: Blueprint) -> Iterator[Place]:
    """In the order in which the model uses them."""
    family = model.family

    def of(name: str, module: Module, ours: str = "", theirs: str = "") -> Iterator[Place]:
        shape, change = model.shape(name), module.change(model.heads, model.head_size)
        ours, theirs = ours + name, theirs + module.name
        yield Place(f"{ours}.weight", f"{theirs}.weight", shape, change, True)
        if model.config.flag(module.bias) if isinstance(module.bias, str) else module.bias:
            # Both sides take zeros for a bias that a setting allows and the model lacks.
            yield Place(f"{ours}.bias", f"{theirs}.bias", shape[:1], change, module.bias is True)

    outer = {name: module for name, module in family.modules.items() if name.endswith("_embd")}
    for name, module in outer.items():
        yield from of(name, module, theirs=f"{family.root}.")
    for i in range(model.n_layers):
        for name, module in family.layer.items():
            yield from of(name, module, f"blk.{i}.", f"{family.root}.{family.layers}.{i}.")
    yield from of("output_norm", family.modules["output_norm"], theirs=f"{family.root}.")
    yield from of("output", family.modules["output"])


def gguf_names(model: Blueprint, originals: Iterable[str]) -> dict[str, tuple[str, int]]:
    """For those of a folder's names that have one: GGUF's, and the first expert that it holds."""
    known = {}
    for place in places(model):
        pattern = _short(model, place.original)
        for expert in range(model.n_experts if "{}" in pattern else 1):
            known[pattern.format(expert)] = place.name, expert
        if "{}" in pattern:
            parent, role = pattern.partition(".experts.")[0], place.name.split("_")[-2]
            known[f"{parent}.switch_mlp.{role}_proj.weight"] = place.name, 0
    return {name: known[short] for name in originals if (short := _short(model, name)) in known}


def _short(model: Blueprint, name: str) -> str:
    """Without the modules around the model, which differ with the class that saved it, and with
    the name that transformers 5 gives Mixtral's experts."""
    name = re.sub(rf"^((model|language_model|{model.family.root})\.)+", "", name)
    return name.replace(".block_sparse_moe.", ".mlp.")


def _changed(entry: Entry, name: str, shape: Shape, change: Change) -> Lazy:
    """`shape` is what the entry must have."""
    _require_shape(entry, shape)
    if change == Change() or (change == Transposed() and len(shape) == 1):
        return entry._replace(name=name)
    return View(name, change.shape(shape), (entry,), change)


def _oriented(place: Place, entry: Entry, earlier: Mapping[str, Lazy]) -> Place:
    """GPT-2 keeps its matrices transposed, but libraries that quantise it turn them back. A square
    one does not show it, and follows the layer's first."""
    if place.change != Transposed() or len(place.shape) == 1:
        return place
    is_upright = entry.shape == place.shape
    if place.shape == place.original_shape:
        first = earlier[place.name.rsplit(".", 2)[0] + ".attn_qkv.weight"]
        if entry.is_quantised and not first.is_quantised:
            raise entry.data.error("is square and quantised alone, so it may be transposed or not")
        is_upright = not isinstance(first, View) and entry.is_quantised == first.is_quantised
    return place._replace(change=Change()) if is_upright else place


def _stacked(model: Blueprint, place: Place, pool: dict[str, Entry]) -> Lazy:
    """Experts lie apart; or stacked, as by MLX; or with gate and up joined, as by transformers."""
    pattern = _short(model, place.original)
    parent, role = pattern.partition(".experts.")[0], place.name.split("_")[-2]
    for name in (f"{parent}.switch_mlp.{role}_proj.weight", f"{parent}.experts.{role}_proj"):
        if name in pool:
            return _changed(pool.pop(name), place.name, place.shape, Change())
    if role != "down" and (joined := pool.get(f"{parent}.experts.gate_up_proj")):
        n_experts, rows, cols = place.shape
        _require_shape(joined, (n_experts, 2 * rows, cols))
        return View(place.name, place.shape, (joined,), Half(is_second=role == "up"))
    experts = []
    for expert in range(model.n_experts):
        if (entry := pool.pop(pattern.format(expert), None)) is None:
            raise _missing(model, place.original.format(expert))
        _require_shape(entry, place.original_shape)
        experts.append(entry)
    return View(place.name, place.shape, tuple(experts))


def _tie(tensors: dict[str, Lazy], can_tie: bool) -> list[str]:
    """Leaves one copy of the embeddings if llama.cpp makes do with it, and else two. An output
    layer of other values stays, as transformers then keeps it too."""
    embeddings, output = tensors.get(_EMBEDDINGS), tensors.get(_OUTPUT)
    if embeddings and output and not (can_tie and are_equal(embeddings, output)):
        return []
    shared = embeddings or output
    assert isinstance(shared, Entry)
    tensors.pop(_OUTPUT, None)
    for name in [_EMBEDDINGS] if can_tie else [_EMBEDDINGS, _OUTPUT]:
        tensors[name] = shared._replace(name=name)
    return [output.data.name] if embeddings and output else []


def are_equal(a: Lazy, b: Lazy) -> bool:
    for x, y in zip(bands(a), bands(b), strict=True):
        if not np.array_equal(np.asarray(x.values), np.asarray(y.values)):
            return False
        for file in {a.data.file, b.data.file}:
            file.release()
    return True


def _require_shape(entry: Entry, shape: Shape) -> None:
    entry.require_readable()
    if entry.shape != shape:
        raise entry.data.error(f"has shape {entry.shape}, where the model's sizes give {shape}")
    if not entry.is_quantised and entry.format not in FLOATS:
        raise entry.data.error(f"is {entry.format}, where real numbers are expected")


def _missing(model: Blueprint, name: str) -> FormatError:
    return FormatError(f"{model.config.place} describes a model with {name!r}, which is missing")


def _unknown(model: Blueprint, entry: Entry) -> FormatError:
    return entry.data.error(f"has no place in a {model.family.architecture} model of this config")
