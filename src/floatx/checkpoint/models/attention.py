"""Sliding windows, which llama.cpp has for Gemma alone, and Gemma's scale of the queries."""

from typing import Any

from floatx.checkpoint.files.config import Settings
from floatx.checkpoint.files.gguf import Value

from .blueprint import Blueprint
from .values import real, size

_WINDOW, _PERIOD = KEYS = ("attention.sliding_window", "attention.sliding_window_pattern")
_USUAL_PERIOD = 6
_LAYERS_OF_27B = 62
_SCALAR = "query_pre_attn_scalar"


def to_gguf(model: Blueprint) -> dict[str, Value]:
    if model.family.architecture == "gemma3":
        return _gemma_keys(model)
    window = model.config.integer("sliding_window") or 0
    if 0 < window < model.context and _slides(model):
        raise model.refusal(
            "sliding_window",
            f"ignores it, which matters beyond {window} tokens. To end the context there, pass "
            f"--config max_position_embeddings={window}; to do without the window, "
            "--config sliding_window=null",
        )
    if model.family.architecture == "phi3":
        return {_WINDOW: Value("u32", window and model.size("sliding_window"))}
    return {}


def to_config(model: Blueprint, keys: Settings) -> dict[str, Any]:
    window = size(keys, _WINDOW) if keys.integer(_WINDOW) else None
    if model.family.architecture != "gemma3":
        # Phi-3's is the one that it was trained with, though llama.cpp ignores it.
        is_stated = model.family.architecture == "phi3"
        has_setting = "sliding_window" in model.family.defaults
        return {"sliding_window": window if is_stated else None} if has_setting else {}
    period = size(keys, _PERIOD) if _PERIOD in keys.values else _USUAL_PERIOD
    period = period if window else 1
    return {
        _SCALAR: _assumed_scalar(model),
        "sliding_window": window or model.context,
        "sliding_window_pattern": period,
        "layer_types": _layer_types(model.n_layers, period),
    }


def _slides(model: Blueprint) -> bool:
    config, defaults = model.config, model.family.defaults
    if "use_sliding_window" not in defaults:
        return "sliding_window" in defaults
    if not config.flag("use_sliding_window"):
        return False
    if kinds := config.words("layer_types"):
        return "sliding_attention" in kinds
    first = config.integer("max_window_layers") if "max_window_layers" in defaults else 0
    return (first or 0) < model.n_layers


def _gemma_keys(model: Blueprint) -> dict[str, Value]:
    if real(model.config, _SCALAR) != (assumed := _assumed_scalar(model)):
        raise model.refusal(_SCALAR, f"takes it for {assumed}")
    if (period := _period(model)) == 1:
        return {}
    keys = {_WINDOW: Value("u32", model.size("sliding_window"))}
    return keys if period == _USUAL_PERIOD else keys | {_PERIOD: Value("u32", period)}


def _assumed_scalar(model: Blueprint) -> int:
    return model.width // model.heads if model.n_layers == _LAYERS_OF_27B else model.head_size


def _period(model: Blueprint) -> int:
    """Every so many layers, one sees the whole context."""
    kinds = model.config.words("layer_types")
    if not kinds:
        return model.size("sliding_window_pattern", _USUAL_PERIOD)
    first = kinds.index("full_attention") if "full_attention" in kinds else len(kinds)
    for period in (_USUAL_PERIOD, first + 1):
        if kinds == _layer_types(model.n_layers, period):
            return period
    raise model.refusal("layer_types", "has full attention in the last of every so many layers")


def _layer_types(n_layers: int, period: int) -> list[str]:
    return ["sliding_attention" if (i + 1) % period else "full_attention" for i in range(n_layers)]
