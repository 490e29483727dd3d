"""The format of each tensor of a safetensors checkpoint, and the config that describes them.

Loaders look for scales in linear layers only, and a checkpoint does not say which its layers are.
So a matrix is encoded if its name is one that linear layers have, and otherwise reported.
"""

import re
from collections import defaultdict
from typing import Any

from floatx._base.dtypes import OUTPUTS
from floatx.checkpoint.convert.encoded import (
    COMPRESSED_TENSORS,
    FP8,
    FP8_BLOCK,
    BlockFp8,
    FusedSet,
    Nvfp4,
)
from floatx.checkpoint.convert.tensors import Copied, OutputTensor, dense, in_dtype
from floatx.checkpoint.files.config import converted
from floatx.checkpoint.views import Lazy

from .request import KEEP, Choices, Request, is_matrix

FORMATS = (FP8, "nvfp4")

_KEPT = re.compile(
    r"embed|norm|router|lm_head|conv|bias|vision|visual|audio|projector|pooler"
    r"|(^|\.)(\w*gate|wte|wpe|shared|head|output|score|classifier)\.weight$"
)
_LINEAR = re.compile(
    r"(^|\.)(\w+_proj\w*|in_proj\w*|w?[qkvo]|w[123]|w(q|kv|o|i)_\w|wi|W?qkv|c_attn|c_fc|fc_?\w+"
    r"|dense\w*|query|key|value|query_key_value)\.weight$"
)
# These hold the weights of their linear layers transposed, in a class that loaders pass over.
CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")
_FUSED = {
    **dict.fromkeys(("k_proj", "v_proj"), "q_proj"),
    **{"up_proj": "gate_proj", "w3": "w1", "kv_a_proj_with_mqa": "q_a_proj"},
}
_ROW_MULTIPLE = 16
_DEEPEST = 16
# Output layers, which have no tensor when they are tied to the embeddings.
_HEADS = ("lm_head", "decoder", "embed_out", "proj_out", "output_projection", "vocab_projector")
_EXPERTS_WARNING = (
    "transformers 5.27 loads experts in NVFP4 with wrong weights and no error, and fails on those "
    "in compressed-tensors' FP8 blocks. To keep them dense, pass --override '*.experts.*=keep', "
    "or overrides={'*.experts.*': 'keep'}"
)

_SCHEMES: dict[str, dict[str, Any]] = {
    FP8: {
        "format": "float-quantized",
        "weights": {"num_bits": 8, "strategy": "block", "block_structure": FP8_BLOCK},
    },
    "nvfp4": {
        "format": "nvfp4-pack-quantized",
        "weights": {
            "num_bits": 4,
            "strategy": "tensor_group",
            "group_size": 16,
            "scale_dtype": "torch.float8_e4m3fn",
        },
    },
}
# transformers reads experts by the first group whose pattern mentions them, whatever `ignore` says,
# and only its reader of FP8 lets dense ones through. This group matches no module.
_DENSE_EXPERTS = {
    "targets": ["re:dense experts$"],
    "format": "float-quantized",
    "weights": {"type": "float", "symmetric": True, "num_bits": 8, "strategy": "tensor"},
}


def choose(request: Request, source_config: dict[str, Any] | None) -> Choices:
    choices, config = Choices(request), source_config or {}
    if source_config is not None:
        choices.config = converted(config, choices.dtype)
    has_linears = config.get("model_type") not in CONV1D_MODELS
    formats = {entry.name: _format(entry, has_linears, choices) for entry in request.entries}
    encoded = [entry for entry in request.entries if formats[entry.name] in FORMATS]
    # transformers' own FP8 loader takes the block for the quotient of the shapes, and so refuses
    # or misreads a short one.
    is_plain_fp8 = all(
        formats[e.name] == FP8 and not any(size % FP8_BLOCK[0] for size in e.shape) for e in encoded
    )
    is_half = "float16" in (config.get("dtype"), config.get("torch_dtype"))
    dtype = choices.dtype or ("float16" if is_half else "bfloat16")
    fused: dict[tuple[str, str], FusedSet] = defaultdict(FusedSet)

    def output(entry: Lazy, format: str | None) -> OutputTensor:
        if format == FP8:
            return BlockFp8(entry, FP8, "transformers" if is_plain_fp8 else COMPRESSED_TENSORS)
        if format == "nvfp4":
            parent, _, layer = _module(entry).rpartition(".")
            siblings = fused[parent, _FUSED.get(layer, layer)]
            siblings.members.append(entry)
            return Nvfp4(entry, format, siblings)
        if format and format in OUTPUTS:
            return in_dtype(entry, format)
        return (
            Copied(entry, entry.format)
            if format and not entry.is_quantised
            else dense(entry, dtype)
        )

    choices.outputs = [output(entry, formats[entry.name]) for entry in request.entries]
    if encoded:
        describe = _fp8_section if is_plain_fp8 else _compressed_tensors_section
        choices.config = {
            **(choices.config or {}),
            "quantization_config": describe(choices.outputs),
        }
        if not is_plain_fp8 and any(map(_is_expert, encoded)):
            choices.warnings.append(_EXPERTS_WARNING)
            choices.notes.append(_EXPERTS_WARNING)
    return choices


def _format(entry: Lazy, has_linears: bool, choices: Choices) -> str | None:
    """None stands for the rule of a dense model."""
    name, request = entry.name, choices.request
    format = request.overridden.get(name)
    if format is None and request.to in OUTPUTS:
        return None
    if format is None and (not is_matrix(entry) or _KEPT.search(name)):
        return KEEP
    if format not in (None, *FORMATS):
        return format
    if len(entry.shape) > 2 or not name.endswith(".weight"):
        fault = "it is not the weight of one linear layer"
    elif format is None and not (has_linears and _LINEAR.search(name)):
        fault = "floatx does not know it for a linear layer"
    elif entry.shape[1] % _ROW_MULTIPLE:
        fault = f"it needs rows of a multiple of {_ROW_MULTIPLE}, not {entry.shape[1]}"
    else:
        return format or request.to
    choices.fallbacks[name] = f"is dense: {fault}"
    return KEEP


def _is_expert(entry: Lazy) -> bool:
    return ".experts." in entry.name


def _module(entry: Lazy) -> str:
    return entry.name.removesuffix(".weight")


def _dense_modules(outputs: list[OutputTensor]) -> list[str]:
    """A tied lm_head is a layer, though it has no tensor."""
    layers = {_module(o.source): o.format for o in outputs if len(o.source.shape) == 2}
    return sorted(name for name in {*layers, "lm_head"} if layers.get(name) not in FORMATS)


def _fp8_section(outputs: list[OutputTensor]) -> dict[str, Any]:
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": FP8_BLOCK,
        "modules_to_not_convert": _dense_modules(outputs),
    }


def _compressed_tensors_section(outputs: list[OutputTensor]) -> dict[str, Any]:
    """For weights alone: the scales of activations would need calibration."""
    modules = defaultdict(list)
    for output in outputs:
        if output.format in FORMATS:
            modules[output.format].append(_module(output.source))
    is_mixed, patterns = len(modules) > 1, _patterns(outputs)
    groups = [
        {
            "targets": [*sorted(names), patterns[format]] if is_mixed else ["Linear"],
            "format": _SCHEMES[format]["format"],
            "weights": {"type": "float", "symmetric": True, **_SCHEMES[format]["weights"]},
        }
        for format, names in sorted(modules.items())
    ]
    format = "mixed-precision" if is_mixed else groups[0]["format"]
    experts = {o.format for o in outputs if _is_expert(o.source) and len(o.source.shape) == 2}
    if "nvfp4" in modules and experts and experts.isdisjoint(FORMATS):
        groups.insert(0, _DENSE_EXPERTS)
    return {
        "quant_method": COMPRESSED_TENSORS,
        "quantization_status": "compressed",
        "format": format,
        "config_groups": {f"group_{i}": group for i, group in enumerate(groups)},
        "ignore": [*_dense_modules(outputs), patterns[KEEP]],
    }


def _patterns(outputs: list[OutputTensor]) -> dict[str, str]:
    """For each format, a pattern of the shortest endings that tell its layers from the others.

    Whole names are not enough: loaders move modules, as `vision_tower` to `model.vision_tower`.
    """
    layers = {
        _module(o.source): o.format if o.format in FORMATS else KEEP
        for o in outputs
        if len(o.source.shape) == 2
    }
    formats = defaultdict(set)
    for name, format in layers.items():
        for ending in _endings(name):
            formats[ending].add(format)
    chosen = defaultdict(set, {KEEP: {head for head in _HEADS if head not in formats}})
    for name, format in layers.items():
        chosen[format].update([e for e in _endings(name) if len(formats[e]) == 1][:1])
    # `model.layers` and `language_model.model.layers` both move to `model.language_model.layers`.
    return {
        format: rf"re:(.*\.)?(language_)?({'|'.join(map(re.escape, sorted(endings)))})$"
        for format, endings in chosen.items()
    }


def _endings(name: str) -> list[str]:
    """Shortest first. None is a bare number, which many a module's name ends in."""
    parts = name.rsplit(".", _DEEPEST)
    endings = (".".join(parts[start:]) for start in reversed(range(len(parts))))
    return [ending for ending in endings if not ending.isdigit()]
