"""From a config to the metadata that follows the architecture's name, and back."""

from collections.abc import Mapping
from typing import Any

from floatx._base.arrays import Array, Shape
from floatx._base.errors import FormatError
from floatx.checkpoint.files.config import Settings
from floatx.checkpoint.files.gguf import Metadata, Value
from floatx.checkpoint.files.stored import brief

from . import attention, rope
from .blueprint import Blueprint
from .families import FAMILIES, KEYS, Family
from .values import shortest

# What llama.cpp takes an absent key for, where the family's config would have something else.
_ABSENT = {"rope.freq_base": 1e4, "rope.freq_base_swa": 1e4}
_NEUTRAL = {"attention.causal": True, "attention.scale": 0, "expert_weights_scale": 0}
"""Keys that llama.cpp reads and no config has, with the value at which they do nothing."""


def to_gguf(model: Blueprint) -> tuple[dict[str, Value], dict[str, Array]]:
    """The metadata, and the tensors that stand for settings. Refuses what llama.cpp cannot do."""
    family = model.family
    for key, right in family.assumed.items():
        # To transformers, a switch that is null is off.
        value = False if key in model.nulls and right[0] is True else right[0]
        if model.config.values.get(key, value) not in right:
            raise model.refusal(key, f"would compute as if it were {right[0]!r}")
    rope_keys, tensors = rope.to_gguf(model)
    keys = _keys(model) | rope_keys | attention.to_gguf(model)
    return {f"{family.architecture}.{key}": value for key, value in keys.items()}, tensors


def to_config(
    fields: Metadata, shapes: Mapping[str, Shape], divisors: Mapping[str, Array], place: object
) -> tuple[dict[str, Any], list[str]]:
    """The config of a GGUF file with tensors of those `shapes`, and the keys that it passes over.
    It is in the older spelling, which transformers 4 and 5 both read."""
    name = fields["general.architecture"].value() if "general.architecture" in fields else None
    own = {key: field for key, field in fields.items() if key.startswith(f"{name}.")}
    keys = Settings({key.partition(".")[2]: field.value() for key, field in own.items()}, place)
    model_type, family = _family(name, keys)
    for key, neutral in _NEUTRAL.items():
        if keys.values.get(key, neutral) != neutral:
            raise keys.error(key, f"which a config of {model_type} cannot say")
    if len(shapes.get("token_embd.weight", ())) != 2:
        raise FormatError(f"{place} has no matrix 'token_embd.weight', so it is not a whole model")

    config: dict[str, Any] = {"architectures": [family.model_class], "model_type": model_type}
    config |= _settings(family, keys) | {key: right[0] for key, right in family.assumed.items()}
    config |= {"vocab_size": shapes["token_embd.weight"][0]}
    config |= {"tie_word_embeddings": "output.weight" not in shapes}
    for name, module in family.layer.items():
        if isinstance(module.bias, str):
            config[module.bias] = config.get(module.bias) or f"blk.0.{name}.bias" in shapes
    model = Blueprint(config, place)
    config |= rope.to_config(model, keys, divisors) | attention.to_config(model, keys)
    whole = Blueprint(config, place)  # the way there checks each value's type and range
    _keys(whole)
    rope.to_gguf(whole)

    known = {*KEYS, *rope.KEYS, *attention.KEYS, *_NEUTRAL}
    return config, [f"{family.architecture}.{key}" for key in keys.values if key not in known]


def _keys(model: Blueprint) -> dict[str, Value]:
    values = {key: model.value(key) for key in model.family.keys}
    return {key: Value(KEYS[key][1], value) for key, value in values.items() if value is not None}


def _family(architecture: Any, keys: Settings) -> tuple[str, Family]:
    has_experts = bool(keys.values.get("expert_count"))
    for model_type, family in FAMILIES.items():
        if family.architecture == architecture and has_experts == ("expert_count" in family.keys):
            return model_type, family
    known = ", ".join(sorted({family.architecture for family in FAMILIES.values()}))
    raise FormatError(
        f"{keys.place}: general.architecture is {brief(architecture)}"
        f"{' with experts' if has_experts else ''}, which floatx does not convert to a folder; it "
        f"knows {known}. A .safetensors destination takes any GGUF file's tensors as they are"
    )


def _settings(family: Family, keys: Settings) -> dict[str, Any]:
    given = _ABSENT | keys.values
    given.setdefault("attention.head_count_kv", given.get("attention.head_count"))
    width, heads = keys.integer("embedding_length"), keys.integer("attention.head_count")
    for key in ("attention.key_length", "attention.value_length"):
        given.setdefault(key, width // heads if width and heads else None)
    if given["attention.key_length"] != given["attention.value_length"]:
        raise keys.error("attention.value_length", "and transformers has one size for all heads")

    config = {}
    for key in family.keys:
        setting = KEYS[key][0]
        is_optional = family.defaults.get(setting, ...) is None or setting == "vocab_size"
        if key not in given and not is_optional:
            raise FormatError(f"{keys.place} lacks the key {family.architecture}.{key}")
        config[family.spelling.get(setting, setting)] = shortest(given.get(key))
    return config
