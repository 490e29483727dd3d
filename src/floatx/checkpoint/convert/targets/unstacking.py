"""Gives MLX's stacks of experts the names that transformers looks for."""

from collections.abc import Iterator
from dataclasses import replace

from floatx.checkpoint.contents import Contents, by_name
from floatx.checkpoint.conventions.mlx import EXPERTS
from floatx.checkpoint.files.stored import Entry

_STACKS = ".switch_mlp."


def unstacked(checkpoint: Contents) -> Contents:
    """Its tensors stay as they are unless `EXPERTS` knows the model's type."""
    layers = EXPERTS.get(str((checkpoint.config or {}).get("model_type")), {})
    entries = (one for entry in checkpoint.entries.values() for one in _experts(entry, layers))
    return replace(checkpoint, entries=by_name(entries))


def stays_stacked(checkpoint: Contents) -> bool:
    return any(_STACKS in name for name in checkpoint.entries)


def _experts(entry: Entry, layers: dict[str, str]) -> Iterator[Entry]:
    parent, _, rest = entry.name.rpartition(_STACKS)
    layer = layers.get(rest.removesuffix(".weight")) if parent else None
    can_part = entry.is_stack or not entry.is_quantised
    if layer and can_part and len(entry.shape) == 3 and all(entry.shape):
        for i, matrix in enumerate(entry.matrices()):
            yield matrix._replace(name=f"{parent}.experts.{i}.{layer}.weight")
    else:
        yield entry
