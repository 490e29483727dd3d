"""Finds the tensors of two checkpoints that are the same part of a model."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from floatx._base.dtypes import FLOATS
from floatx._base.errors import FormatError
from floatx.checkpoint.contents import Contents
from floatx.checkpoint.files.stored import brief
from floatx.checkpoint.models import gguf_tensors, rope
from floatx.checkpoint.models.families import FAMILIES, MULTIMODAL
from floatx.checkpoint.views import Lazy, View

_EMBEDDINGS, _OUTPUT = "token_embd.weight", "output.weight"


class Matching(NamedTuple):
    pairs: dict[str, tuple[Lazy, Lazy]]
    unmatched: dict[str, str]
    notes: list[str]


def match(a: Contents, b: Contents, weighed: Collection[str] = ()) -> Matching:
    """By name. A Hugging Face model is seen as GGUF would have it, if the other checkpoint has
    GGUF's names, or if only the importance matrix does, whose names are `weighed`."""
    both = {"A": a, "B": b}
    sides: dict[str, Mapping[str, Lazy]] = {"A": a.entries, "B": b.entries}
    originals = [side for side, one in both.items() if not _has_gguf_names(one.entries)]
    for_importance = _has_gguf_names(weighed) and a.entries.keys().isdisjoint(weighed)
    if len(originals) == 2 and not for_importance:
        originals = []
    try:
        views = {side: _as_gguf(both[side]) for side in originals}
    except FormatError as error:
        if len(originals) == 2 or a.entries.keys().isdisjoint(b.entries):
            raise FormatError(f"GGUF's names cannot be matched with the model's: {error}") from None
        views = {}  # and the names that they share must do

    unmatched, notes = dict[str, str](), []
    sides |= views
    for side, view in views.items():
        other = "B" if side == "A" else "A"
        if _OUTPUT in sides[other] and _OUTPUT not in view:  # a copy of tied embeddings
            view[_OUTPUT] = view[_EMBEDDINGS]
        used = {part for tensor in view.values() for part in tensor.parts}
        left = (name for name, entry in both[side].entries.items() if entry.data not in used)
        unmatched |= dict.fromkeys(left, f"is in {side}, and GGUF does without it")
        notes.append(f"{side}'s tensors have been given GGUF's names and order of rows")
        notes += _doubts(both[side], both[other])

    pairs = {}
    for name in {**sides["A"], **sides["B"]}:
        first, second = sides["A"].get(name), sides["B"].get(name)
        if first is None or second is None:
            what = ", where it stands for settings" if views and name in rope.TENSORS else ""
            unmatched[name] = f"is only in {'B' if first is None else 'A'}{what}"
        elif fault := _fault(first, second):
            unmatched[name] = fault
        else:
            pairs[name] = first, second
    return Matching(pairs, unmatched, notes)


def is_real(tensor: Lazy) -> bool:
    return tensor.is_quantised or tensor.format in FLOATS


def _has_gguf_names(names: Collection[str]) -> bool:
    return any(name == _EMBEDDINGS or name.startswith("blk.") for name in names)


def _as_gguf(checkpoint: Contents) -> dict[str, Lazy]:
    if not checkpoint.config:
        raise FormatError(f"{checkpoint.files[0].path} has no config.json that describes it")
    return gguf_tensors(checkpoint)


def _doubts(original: Contents, other: Contents) -> list[str]:
    """Families with the same names may order their rows differently."""
    field = other.metadata.get("general.architecture") if other.is_gguf else None
    model_type = (original.config or {})["model_type"].strip().lower()
    expected = FAMILIES[MULTIMODAL.get(model_type, model_type)].architecture
    if field is None or field.value() == expected:
        return []
    return [
        f"the GGUF file's architecture is {brief(field.value())}, where floatx would write "
        f"{expected!r}, so some rows may be matched wrongly"
    ]


def _fault(a: Lazy, b: Lazy) -> str | None:
    if a.shape != b.shape:
        return f"has shape {a.shape} in A and {b.shape} in B"
    if fault := a.fault or b.fault:
        return fault
    if View in (type(a), type(b)) and not (is_real(a) and is_real(b)):
        return f"is {a.format} in A and {b.format} in B"
    return None
