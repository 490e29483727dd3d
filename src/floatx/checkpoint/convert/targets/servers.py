"""Tells transformers and serving engines what a folder holds, and the user what they refuse."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from floatx.checkpoint.convert.encoded import COMPRESSED_TENSORS, FP8, FP8_BLOCK
from floatx.checkpoint.convert.tensors import OutputTensor

from .folder_formats import TARGETS, Common
from .layers import fused_name, is_expert, module
from .request import KEEP, Choices

_DEEPEST = 16
_HEIGHT = FP8_BLOCK[0]
# Output layers, which have no tensor when they are tied to the embeddings.
_HEADS = ("lm_head", "decoder", "embed_out", "proj_out", "output_projection", "vocab_projector")
_EXPERTS_WARNING = (
    "transformers 5.27 loads experts in NVFP4 with wrong weights and no error, and fails on those "
    "in compressed-tensors' FP8 blocks or in several formats. To keep them dense, pass "
    "--override '*.experts.*=keep', or overrides={'*.experts.*': 'keep'}"
)
# transformers reads experts by the first group whose pattern mentions them, whatever `ignore` says,
# and only its reader of FP8 lets dense ones through. Such a group matches no module.
_DENSE_EXPERTS = {
    "targets": ["re:dense experts$"],
    "format": "float-quantized",
    "weights": {"type": "float", "symmetric": True, "num_bits": 8, "strategy": "tensor"},
}


def describe(choices: Choices, common: Common) -> None:
    """Adds to the config and to the notes."""
    outputs = choices.outputs
    section = _fp8_section(outputs) if common.is_plain_fp8 else _section(outputs, common)
    choices.config = {**(choices.config or {}), "quantization_config": section}
    experts = _expert_formats(outputs)
    if not common.is_plain_fp8 and (len(experts) > 1 or experts & {FP8, "nvfp4"}):
        choices.warn(_EXPERTS_WARNING)
    choices.notes += _fused_notes(outputs)


def _expert_formats(outputs: list[OutputTensor]) -> set[str]:
    experts = (o for o in outputs if is_expert(o.source) and len(o.source.shape) == 2)
    return {o.format if o.format in TARGETS else KEEP for o in experts}


def _fused_notes(outputs: list[OutputTensor]) -> Iterator[str]:
    sets = defaultdict(list)
    for output in outputs:
        if len(output.source.shape) == 2:
            sets[fused_name(output.source)].append(output)
    attention = (o for name, some in sets.items() if name.endswith("q_proj") for o in some)
    if short := [o.source for o in attention if o.format == FP8 and o.source.shape[0] % _HEIGHT]:
        yield (
            f"vLLM joins q, k and v, and refuses block FP8 unless each is whole blocks of "
            f"{_HEIGHT} rows; {short[0].name} has {short[0].shape[0]}. "
            "fp8_dynamic has no such limit"
        )
    for some in sets.values():
        if len({o.format if o.format in TARGETS else KEEP for o in some}) > 1:
            names = " and ".join(module(o.source) for o in some)
            yield f"vLLM joins {names}, and needs them in one format"
            return


def _dense_modules(outputs: list[OutputTensor]) -> list[str]:
    """A tied lm_head is a layer, though it has no tensor."""
    layers = {module(o.source): o.format for o in outputs if len(o.source.shape) == 2}
    return sorted(name for name in {*layers, "lm_head"} if layers.get(name) not in TARGETS)


def _fp8_section(outputs: list[OutputTensor]) -> dict[str, Any]:
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": FP8_BLOCK,
        "modules_to_not_convert": _dense_modules(outputs),
    }


def _section(outputs: list[OutputTensor], common: Common) -> dict[str, Any]:
    """It has no static scales of activations, which would need calibration."""
    is_mixed, patterns = len(common.matrices) > 1, _patterns(outputs)
    groups = {
        format: {
            "targets": [*sorted(map(module, some)), patterns[format]] if is_mixed else ["Linear"],
            **_scheme(format, common),
        }
        for format, some in sorted(common.matrices.items())
    }
    packings, experts = [group["format"] for group in groups.values()], _expert_formats(outputs)
    first = []
    if experts == {KEEP} and set(packings) != {"float-quantized"}:
        first = [_DENSE_EXPERTS]
    elif is_mixed and len(experts) == 1 and experts != {KEEP}:
        first = [_scheme(experts.pop(), common) | {"targets": ["re:encoded experts$"]}]
    return {
        "quant_method": COMPRESSED_TENSORS,
        "quantization_status": "compressed",
        "format": "mixed-precision" if is_mixed else packings[0],
        "config_groups": {
            f"group_{i}": group for i, group in enumerate([*first, *groups.values()])
        },
        "ignore": [*_dense_modules(outputs), patterns[KEEP]],
    }


def _scheme(format: str, common: Common) -> dict[str, Any]:
    scheme, size = TARGETS[format].scheme, common.group_sizes.get(format)
    return scheme | {"weights": scheme["weights"] | {"group_size": size}} if size else scheme


def _patterns(outputs: list[OutputTensor]) -> dict[str, str]:
    """For each format, a pattern of the shortest endings that tell its layers from the others.

    Whole names are not enough: loaders move modules, as `vision_tower` to `model.vision_tower`.
    """
    layers = {
        module(o.source): o.format if o.format in TARGETS else KEEP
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
