"""Arranges a model's tensors as mlx-lm looks for them, and tells it their formats."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from floatx._base.dtypes import OUTPUTS
from floatx.checkpoint.conventions.mlx import AS_IN_TRANSFORMERS, EXPERTS
from floatx.checkpoint.files.config import CONFIG
from floatx.checkpoint.files.stored import Entry
from floatx.checkpoint.models.blueprint import in_older_spelling
from floatx.checkpoint.models.families import FAMILIES
from floatx.checkpoint.models.tensors import are_equal
from floatx.checkpoint.views import Lazy, View

from .folder_formats import TARGETS, Common
from .layers import is_expert, module
from .request import KEEP, Choices

Chosen = list[tuple[Lazy, str | None]]
"""Tensors with their formats."""

GPT2 = "gpt2"
_KNOWN = (*AS_IN_TRANSFORMERS, GPT2)
_EXPERT = re.compile(r"(.+)\.experts\.(\d+)\.(\w+)\.weight")
_EMBEDDINGS, _HEAD = ("model.embed_tokens.weight", "model.wte.weight"), "lm_head.weight"
_MASKS = (".attn.bias", ".attn.masked_bias")
_SHARDS = "model*.safetensors"


def arranged(chosen: Chosen, config: dict[str, Any], dtype: str, choices: Choices) -> Chosen:
    model_type = str(config.get("model_type"))
    if model_type not in _KNOWN:
        choices.warn(
            f"floatx knows the names, layouts and settings that mlx-lm expects of "
            f"{', '.join(_KNOWN)}, but not of {model_type}, which it may refuse or misread"
        )
        chosen = list(_with_dense_experts(chosen, choices))
        return _without_head(chosen, choices) if config.get("tie_word_embeddings") else chosen
    for entry, _ in chosen:
        if is_expert(entry) and len(entry.shape) == 3:
            raise ValueError(
                f"mlx-lm does not take fused experts such as {entry.name}; "
                "save the model with transformers, which parts them"
            )
    choices.config = _spelled_out(choices.config or {}, model_type)
    # One tensor of another dtype would turn all of MLX's later activations into float32.
    chosen = [
        (entry, dtype if _follows_model(entry, format, choices) else format)
        for entry, format in chosen
    ]
    if model_type == GPT2:
        chosen = [(entry, _for_gpt2(entry, format, choices)) for entry, format in chosen]
        chosen = list(_under_model(chosen, choices))
    if choices.config["tie_word_embeddings"]:
        chosen = _without_head(chosen, choices)
    return list(_stacked(chosen, EXPERTS.get(model_type, {})))


def describe(choices: Choices, common: Common) -> None:
    """Adds to the config. A module's own settings inherit nothing, so they are given in full."""
    schemes = {
        format: {"group_size": size, **TARGETS[format].scheme}
        for format, size in common.group_sizes.items()
    }
    usual = max(schemes, key=lambda format: len(common.matrices[format]))
    section = schemes.pop(usual) | {
        module(matrix): scheme
        for format, scheme in schemes.items()
        for matrix in common.matrices[format]
    }
    # As mlx-lm does, which also makes transformers refuse the folder.
    sections = dict.fromkeys(("quantization", "quantization_config"), section)
    choices.config = (choices.config or {}) | sections

    files = {o.source.data.file.path.name for o in choices.outputs if _keeps_its_file(o.source)}
    if others := sorted(files - {*fnmatch.filter(files, _SHARDS)}):
        choices.notes.append(f"mlx-lm reads only files named {_SHARDS}, so rename {others[0]}")


def _spelled_out(config: dict[str, Any], model_type: str) -> dict[str, Any]:
    """mlx-lm has other defaults than transformers, and for most models passes over the settings
    that transformers 5 has renamed. It would run with the wrong rotary base, and say nothing."""
    family = FAMILIES[model_type]
    defaults = {key: values[0] for key, values in family.assumed.items()}
    defaults |= {"tie_word_embeddings": False, **family.defaults}
    defaults = {family.spelling.get(key, key): value for key, value in defaults.items()}
    if model_type == GPT2:
        defaults["n_ctx"] = config.get("n_positions", defaults["n_positions"])
    spelled = in_older_spelling(config, family, CONFIG)
    scaling = spelled.pop("rope_scaling")
    if (kind := scaling.get("rope_type") or scaling.get("type")) not in (None, "default"):
        spelled["rope_scaling"] = scaling | {"rope_type": kind, "type": kind}
    return spelled | {key: value for key, value in defaults.items() if key not in spelled}


def _for_gpt2(entry: Lazy, format: str | None, choices: Choices) -> str | None:
    """With embeddings of 4 bits, its perplexity is over five times as high."""
    is_default = entry.name not in choices.request.overridden
    if is_default and entry.name.endswith("wte.weight") and format in TARGETS and format != "mlx8":
        choices.fallbacks[entry.name] = "is mlx8: GPT-2's embeddings need the bits"
        return "mlx8"
    return format


def _under_model(chosen: Chosen, choices: Choices) -> Iterator[tuple[Lazy, str | None]]:
    """Under GPT-2's own names, mlx-lm would transpose the codes."""
    for entry, format in chosen:
        name = f"model.{entry.name.removeprefix('transformer.').removeprefix('model.')}"
        if entry.name.endswith(_MASKS):
            choices.dropped.append(entry.name)
        elif entry.name == _HEAD:
            yield entry, format
        elif isinstance(entry, View):
            yield replace(entry, name=name), format
        else:
            yield entry._replace(name=name), format


def _keeps_its_file(entry: Lazy) -> bool:
    """Whether the file that it is written to has the name of the one that it comes from."""
    return entry.data.file.path.suffix == ".safetensors" and entry.format not in ("gptq", "awq")


def _follows_model(entry: Lazy, format: str | None, choices: Choices) -> bool:
    is_float = entry.is_quantised or entry.format in OUTPUTS
    return (
        is_float and format in (None, KEEP) and choices.request.overridden.get(entry.name) != KEEP
    )


def _without_head(chosen: Chosen, choices: Choices) -> Chosen:
    """mlx-lm discards the weight of an output layer that is tied, but would refuse its scales.
    transformers keeps one that differs from the embeddings, whatever the config says."""
    entries = {entry.name: entry for entry, _ in chosen}
    head, embeddings = entries.get(_HEAD), next(filter(None, map(entries.get, _EMBEDDINGS)), None)
    if isinstance(head, Entry) and not embeddings:
        name = _EMBEDDINGS[(choices.config or {}).get("model_type") == GPT2]
        return [(head._replace(name=name) if e is head else e, format) for e, format in chosen]
    if not (head and embeddings):
        return chosen
    if head.shape == embeddings.shape and are_equal(head, embeddings):
        choices.dropped.append(_HEAD)
        return [(entry, format) for entry, format in chosen if entry is not head]
    choices.config = (choices.config or {}) | {"tie_word_embeddings": False}
    return chosen


def _with_dense_experts(chosen: Chosen, choices: Choices) -> Iterator[tuple[Lazy, str | None]]:
    """mlx-lm stacks dense experts by itself."""
    for entry, format in chosen:
        if format in TARGETS and is_expert(entry):
            known = " and ".join(EXPERTS)
            choices.fallbacks[entry.name] = f"is dense: floatx stacks the experts of {known} only"
            format = KEEP
        yield entry, format


def _stacked(chosen: Chosen, layers: dict[str, str]) -> Iterator[tuple[Lazy, str | None]]:
    """`layers` has transformers' name for each of MLX's."""
    roles = {theirs: role for role, theirs in layers.items()}
    stacks: dict[str, dict[int, tuple[Lazy, str | None]]] = defaultdict(dict)
    for entry, format in chosen:
        if (match := _EXPERT.fullmatch(entry.name)) and match[3] in roles:
            stacks[f"{match[1]}.switch_mlp.{roles[match[3]]}.weight"][int(match[2])] = entry, format
        else:
            yield entry, format
    for name, experts in stacks.items():
        if missing := set(range(len(experts))) - experts.keys():
            raise ValueError(f"MLX stacks the experts as {name}, but {min(missing)} is missing")
        entries, formats = zip(*(experts[i] for i in range(len(experts))), strict=True)
        for entry, format in zip(entries, formats, strict=True):
            if (entry.shape, format) != (entries[0].shape, formats[0]):
                raise ValueError(
                    f"MLX stacks {entries[0].name} and {entry.name}, "
                    "so they need the same format and shape"
                )
        yield View(name, (len(entries), *entries[0].shape), _sources(entries)), formats[0]


def _sources(experts: tuple[Lazy, ...]) -> tuple[Entry, ...]:
    """Experts that are views come from GGUF, and are all the matrices of one stack."""
    if isinstance(experts[0], View):
        return experts[0].sources
    return tuple(expert for expert in experts if isinstance(expert, Entry))
