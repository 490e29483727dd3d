"""Turns back the weights that a packed model saves upright and transformers holds transposed."""

import re
from collections.abc import Iterable, Mapping

from floatx.checkpoint.contents import Contents
from floatx.checkpoint.files.config import is_from_packed_model
from floatx.checkpoint.files.stored import Entry
from floatx.checkpoint.views import Lazy, Transposed, View

from .hugging_face import CONV1D_MODELS

_CONV1D = re.compile(r"\.(c_attn|q_attn|c_proj|c_fc)\.weight$")
_UPRIGHT_STACK = re.compile(r"\.experts\.(gate_up|up|down)_proj\.weight$")
_HALF_STACK = re.compile(r"\.experts\.gate_proj(\.weight)?$")


def turned_back(checkpoint: Contents) -> Mapping[str, Lazy]:
    config = checkpoint.config or {}
    if not is_from_packed_model(config):
        return checkpoint.entries
    has_conv1d = config.get("model_type") in CONV1D_MODELS
    tensors = (_as_held(entry, has_conv1d) for entry in checkpoint.entries.values())
    return {tensor.name: tensor for tensor in tensors}


def has_halves(names: Iterable[str]) -> bool:
    """Whether experts' gate and up are two stacks, where transformers has one."""
    return any(map(_HALF_STACK.search, names))


def _as_held(entry: Entry, has_conv1d: bool) -> Lazy:
    if not entry.is_verbatim:
        return entry
    if len(entry.shape) == 3 and _UPRIGHT_STACK.search(entry.name):
        name = entry.name.removesuffix(".weight")
    elif len(entry.shape) == 2 and has_conv1d and _CONV1D.search(entry.name):
        name = entry.name
    else:
        return entry
    *stack, rows, cols = entry.shape
    return View(name, (*stack, cols, rows), (entry,), Transposed())
