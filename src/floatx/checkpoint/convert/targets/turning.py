"""Turns back the weights that a packed model saves upright and transformers holds transposed."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

from floatx.checkpoint.contents import Contents
from floatx.checkpoint.files.config import is_from_packed_model
from floatx.checkpoint.files.stored import Entry
from floatx.checkpoint.views import Change, Lazy, Transposed, View

from .layers import CONV1D_MODELS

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


def upright(tensor: Lazy) -> Lazy:
    """A tensor of one of `CONV1D_MODELS`, as a linear layer would hold it."""
    is_from_mlx = tensor.name.startswith("model.")
    if len(tensor.shape) != 2 or not _CONV1D.search(tensor.name) or is_from_mlx:
        return tensor
    if isinstance(tensor, View):  # which has turned an upright one
        return replace(tensor, shape=tensor.shape[::-1], change=Change())
    return View(tensor.name, tensor.shape[::-1], (tensor,), Transposed())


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
