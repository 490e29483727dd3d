"""`save_pretrained` for a transformers model with packed layers, in the convention of `save`.

transformers' hook for quantisers cannot serve: it gives every shard the same metadata, whereas a
file describes its own tensors.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from floatx.checkpoint.files.config import SAVED_SECTION
from floatx.checkpoint.save import save

from ._experts import Projection
from ._packed import Packed
from ._parts import assembled

_WEIGHTS = "model.safetensors"


def make_savable(model: nn.Module) -> None:
    """Each transformers model in the tree."""
    if base := getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None):
        for module in model.modules():
            if isinstance(module, base):
                module.save_pretrained = partial(_save_pretrained, module)


def _save_pretrained(
    model: Any,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    state_dict: dict[str, Any] | None = None,
    **options: Any,
) -> None:
    original = partial(type(model).save_pretrained, model, save_directory, is_main_process)
    if getattr(model, "_hf_peft_config_loaded", False):  # then only the adapter is saved
        original(state_dict=state_dict, **options)
        return
    if refused := [name for name in ("push_to_hub", "variant") if options.get(name)]:
        raise ValueError(f"a model with packed weights cannot be saved with {refused[0]}=")
    folder, tensors = Path(save_directory), _tensors(model, state_dict)
    folder.mkdir(parents=True, exist_ok=True)
    if is_main_process:
        save(folder / _WEIGHTS, tensors)
        (folder / f"{_WEIGHTS}.index.json").unlink(missing_ok=True)
    with _marked(model.config):
        original(state_dict={}, **options)  # writes the configs, and removes older shards


@contextmanager
def _marked(config: Any) -> Iterator[None]:
    """transformers would take 8-bit codes for the weights. It passes over a `quant_method` that it
    does not know, but refuses a section that has none."""
    before = getattr(config, "quantization_config", None)
    config.quantization_config = dict(SAVED_SECTION)
    try:
        yield
    finally:
        config.quantization_config = before
        if before is None:
            del config.quantization_config


def _tensors(model: nn.Module, state_dict: dict[str, Any] | None) -> dict[str, Any]:
    """Under the dense model's names, and with one name for tied weights."""
    state = dict(model.state_dict(keep_vars=True) if state_dict is None else state_dict)
    tensors, seen = {}, set()
    for path, module in model.named_modules(remove_duplicate=False):
        if not isinstance(module, Packed):
            continue
        if f"{path}.data" not in state:
            raise ValueError(f"state_dict lacks {path}.data; packed weights are saved whole")
        parts = [state.pop(f"{path}.{name}") for name in module.names]
        del state[f"{path}.description"]
        if module not in seen:
            seen.add(module)
            tensors[_name(model, path)] = assembled([part.cpu() for part in parts], module.text)
    places = set()
    for name, tensor in state.items():
        place = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)
        if not (tensor.numel() and name in model.all_tied_weights_keys and place in places):
            tensors[name] = tensor.detach().cpu()
        places.add(place)
    return tensors


def _name(model: nn.Module, path: str) -> str:
    """A name in ".weight" is that of `[..., outputs, inputs]`. Any other is a parameter's own."""
    owner, _, expert = path.rpartition(".packed")
    parent, _, role = owner.rpartition(".")
    if expert:
        return f"{parent}{expert}.{role}.weight"
    layer = model.get_submodule(owner)
    if isinstance(layer, Projection):
        is_as_before = layer.transposed == model.get_submodule(parent).is_transposed
        return owner if is_as_before else f"{owner}.weight"
    return f"{owner}.weight"
