"""Opens a quantised checkpoint as a model of transformers.

transformers does the loading, with all that it knows of each model's names, ties and buffers. For
each quantised weight it is handed a token, of that shape but almost no memory. Wherever the token
ends up, a packed layer then takes over.
"""

import copy
import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from floatx._base.arrays import Shape
from floatx._base.dtypes import output_name
from floatx._base.errors import FormatError
from floatx._ops.linear.product import allows_int8
from floatx.checkpoint.contents import read_contents
from floatx.checkpoint.files.config import Settings
from floatx.checkpoint.files.source import fetch
from floatx.checkpoint.files.stored import brief
from floatx.checkpoint.models import Amendments, as_folder

from ._claims import sort_out
from ._products import DTYPES
from ._saving import make_savable
from ._sites import report_dense, sites
from ._source import Source, read_source

_OLD_BUFFERS = re.compile(r"(^|\.)((attn|attention)\.bias|masked_bias|rotary_emb\.inv_freq)$")


def load_model(
    path: str | os.PathLike[str], *, dtype: Any = None, activations: str = "float32"
) -> Any:
    """A transformers model, in evaluation mode, whose quantised weights stay packed.

    They are mapped from the files, which must not be changed while the model is in use. One warning
    names any that had to be decoded, and says why.

    Args:
        path: A GGUF file of a known family, or a folder or id on the Hub that `floatx.load` reads.
        dtype: That of the activations and the dense parameters: float32, float16 or bfloat16. By
            default the config's, or else float32.
        activations: As in `floatx.linear`.
    """
    allows_int8(activations)
    source = read_source(path)
    kind, config = _class_and_config(source)
    if dtype is None:
        dtype = config.dtype if config.dtype in DTYPES else torch.float32
    dtype = getattr(torch, output_name(dtype))
    with torch.device("meta"):
        skeleton = kind(copy.deepcopy(config))
    claims, dense = sort_out(source, skeleton)

    tokens = {name: _token(claim.shape, dtype) for name, claim in claims.items()}
    model = _loaded(kind, config, dtype, dense | tokens, source)
    reasons = []
    if lost := _changed(model, tokens):
        decoded = {name: claims[name].decoded(dtype) for name in lost}
        model = _loaded(kind, config, dtype, dense | tokens | decoded, source)
        reasons = [(name, "transformers changes it while loading") for name in sorted(lost)]

    found = {id(site.parameter): site for site in sites(model)}
    for name, tensor in _whereabouts(model, tokens).items():
        site, claim = found.get(id(tensor)), claims[name]
        reason = claim.pack(model, site, activations) if site else "it is no layer's matrix"
        if reason:
            tensor.data = claim.decoded(dtype)
            reasons.append((name, reason))
    report_dense(reasons)
    if len(reasons) < len(claims):
        make_savable(model)
    return model


def load_tokenizer(path: str | os.PathLike[str]) -> Any:
    """The transformers tokenizer that goes with `load_model(path)`."""
    from transformers import AutoTokenizer

    found = fetch(path)
    contents = read_contents(found, as_model=True) if found.is_file() else None
    if not (contents and contents.is_gguf):
        home = found.parent if contents else found
        return AutoTokenizer.from_pretrained(home, trust_remote_code=False)
    if not (files := as_folder(contents, Amendments()).files):
        raise FormatError(f"{path} has no tokenizer")
    with tempfile.TemporaryDirectory() as folder:
        for name, data in files.items():
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_bytes(data)
        return AutoTokenizer.from_pretrained(folder)


def hollow_model(
    config: dict[str, Any], place: str, dense: dict[str, Tensor], shapes: Mapping[str, Shape]
) -> tuple[Any, dict[str, torch.nn.Module]]:
    """A float32 model with tokens for the weights that `shapes` names, and the module of each."""
    source = Source(place, config, None, {}, is_gguf=True, is_upright=True)
    tokens = {name: _token(shape, torch.float32) for name, shape in shapes.items()}
    model = _loaded(*_class_and_config(source), torch.float32, dense | tokens, source)
    modules = {id(site.parameter): site.uses[0].module for site in sites(model)}
    found = _whereabouts(model, tokens)
    if lost := tokens.keys() - found:
        raise ValueError(f"this version of transformers changes {min(lost)!r} while loading it")
    return model, {name: modules[id(parameter)] for name, parameter in found.items()}


def _class_and_config(source: Source) -> tuple[Any, Any]:
    """Only transformers' own: no code of the checkpoint's is run."""
    import transformers

    settings = Settings(source.config, source.place)
    if (model_type := settings.word("model_type")) not in transformers.CONFIG_MAPPING:
        raise settings.error("model_type", "which transformers does not know")
    config = transformers.CONFIG_MAPPING[model_type].from_dict(copy.deepcopy(source.config))
    config.name_or_path = source.place
    for name in settings.words("architectures"):
        kind = getattr(transformers, name, None)
        if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel):
            return kind, config
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise settings.error("architectures", "which names no class of transformers")
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], config


def _loaded(
    kind: Any, config: Any, dtype: torch.dtype, tensors: dict[str, Tensor], source: Source
) -> Any:
    """Refuses what transformers would only warn of."""
    from transformers import GenerationConfig

    if source.generation is None:
        generation = GenerationConfig.from_model_config(config)
    else:
        generation = GenerationConfig.from_dict(source.generation)
    model, report = kind.from_pretrained(
        None,
        config=config,
        state_dict=tensors,
        dtype=dtype,
        generation_config=generation,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    model.config.name_or_path = model.name_or_path = source.place
    for name, found, wanted in sorted(report["mismatched_keys"]):
        raise FormatError(
            f"{source.place}: {name!r} has shape {tuple(found)}, not the model's {tuple(wanted)}"
        )
    for name in sorted(report["missing_keys"]):
        if not (source.is_gguf and name.endswith(".bias")):  # which llama.cpp takes for zeros
            raise FormatError(f"{source.place} describes a model with {name!r}, which is missing")
    for name in sorted(report["unexpected_keys"]):
        # GPTQ's tools gave every layer a bias of zeros.
        is_idle = name.endswith(".bias") and name in tensors and not tensors[name].any()
        if not (is_idle or _OLD_BUFFERS.search(name)):
            raise FormatError(f"{source.place}: {brief(name)} has no place in a {kind.__name__}")
    return model


def _token(shape: Shape, dtype: torch.dtype) -> Tensor:
    """No rearrangement leaves its address, shape and strides as they are, and whatever is computed
    from it is NaN."""
    strides = range(len(shape), 0, -1)
    return torch.full((len(shape) * sum(shape) + 1,), torch.nan, dtype=dtype).as_strided(
        shape, tuple(strides)
    )


def _changed(model: Any, tokens: Mapping[str, Tensor]) -> set[str]:
    """Those that are not intact; unless transformers has merely passed over them all, as it does
    the layers for predicting several tokens."""
    lost, intact = tokens.keys() - _whereabouts(model, tokens), set(map(_identity, tokens.values()))
    others = (tensor for tensor in _tensors(model) if _identity(tensor) not in intact)
    return lost if lost and any(tensor.isnan().any() for tensor in others) else set()


def _tensors(model: Any) -> list[Tensor]:
    return [*model.parameters(), *model.buffers()]


def _whereabouts(model: Any, tokens: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The parameter or buffer that each has become, if it is intact."""
    held = {_identity(tensor): tensor for tensor in _tensors(model)}
    return {name: held[key] for name, t in tokens.items() if (key := _identity(t)) in held}


def _identity(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride()
