"""Rotary embeddings: how much of a head they turn, and how they are stretched."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from floatx._base.arrays import Array
from floatx.checkpoint.files.config import Settings
from floatx.checkpoint.files.gguf import Value

from .blueprint import Blueprint
from .values import real, reals, shortest, size

DIVISORS, LONG, SHORT = TENSORS = tuple(
    f"rope_{name}.weight" for name in ("freqs", "factors_long", "factors_short")
)
KEYS = (
    *("rope.dimension_count", "rope.scale_linear", "rope.scaling.type", "rope.scaling.factor"),
    *("rope.scaling.original_context_length", "rope.scaling.attn_factor", "rope.scaling.finetuned"),
)

_ORIGINAL, _PARTIAL = "original_max_position_embeddings", "partial_rotary_factor"
_YARN_ASSUMED = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "mscale_all_dim": 0}
_LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, _ORIGINAL: 8192}


def to_gguf(model: Blueprint) -> tuple[dict[str, Value], dict[str, Array]]:
    """The keys, and the tensors that are computed."""
    if not model.family.rope:
        return {}, {}
    keys: dict[str, Value] = {}
    n_turned, scaling = _turned(model), model.config.section("rope_scaling")
    if model.family.architecture == "llama" or _PARTIAL in model.family.defaults:
        keys["rope.dimension_count"] = Value("u32", n_turned)
    kind = _kind(model, scaling)
    if kind == "yarn" or _ORIGINAL in model.family.defaults:
        keys["rope.scaling.original_context_length"] = Value("u32", _original(model, scaling))

    tensors: dict[str, Any] = {}
    if kind in ("linear", "yarn"):
        keys["rope.scaling.type"] = Value("string", kind)
        keys["rope.scaling.factor"] = Value("f32", real(scaling, "factor"))
        if kind == "yarn":
            _require_usual_yarn(scaling)
    elif kind == "llama3":
        scaling = Settings(_LLAMA3 | scaling.values, scaling.place)
        tensors = {DIVISORS: _llama3(scaling, real(model.config, "rope_theta"), n_turned)}
    elif kind == "longrope":
        long, short = (reals(scaling, f"{x}_factor", n_turned // 2) for x in ("long", "short"))
        original = _original(model, scaling)
        usual = _usual_gain(real(scaling, "factor", model.context / original), original)
        gain = real(scaling, "attention_factor", usual)
        if _ORIGINAL in model.family.defaults:
            keys["rope.scaling.attn_factor"] = Value("f32", gain)
            tensors = {LONG: long, SHORT: short}
        elif long == short and gain == 1:
            tensors = {DIVISORS: long}
        else:
            raise model.refusal("rope_scaling", "has long and short factors in phi3 only")
    return keys, {name: np.array(values, np.float32) for name, values in tensors.items()}


def to_config(model: Blueprint, keys: Settings, tensors: Mapping[str, Array]) -> dict[str, Any]:
    """`model` has the settings that are one key each."""
    if not model.family.rope:
        return {}
    config: dict[str, Any] = {}
    n_turned = keys.integer("rope.dimension_count") or model.head_size
    if _PARTIAL in model.family.defaults:
        # transformers rounds the product down, and that of the plain quotient may fall short.
        share = n_turned / model.head_size
        is_short = int(model.head_size * share) < n_turned
        config[model.spelled(_PARTIAL)] = math.nextafter(share, 1) if is_short else share
    elif n_turned != model.head_size:
        raise keys.error("rope.dimension_count", f"but transformers turns all {model.head_size}")
    original = keys.integer("rope.scaling.original_context_length") or model.context
    if _ORIGINAL in model.family.defaults:
        config[_ORIGINAL] = original

    found = [_stated(keys, original), *_of_tensors(model, tensors, original)]
    scaling, *others = [one for one in found if one] or [{}]
    if others:
        raise keys.error("rope.scaling.type", "beside tensors that scale, and a config has one")
    gain = shortest(keys.values.get("rope.scaling.attn_factor") or 1.0)
    if LONG in tensors:
        if gain != shortest(_usual_gain(model.context / original, original)):
            scaling["attention_factor"] = gain
    elif gain != 1:
        raise keys.error("rope.scaling.attn_factor", "which a config has with longrope only")
    return config | {"rope_scaling": scaling or None}


def _turned(model: Blueprint) -> int:
    key = model.spelled(_PARTIAL)
    share = real(model.config, key, 1)
    if share != 1 and _PARTIAL not in model.family.defaults:
        raise model.refusal(key, f"turns whole heads in {model.family.architecture}")
    count = int(model.head_size * share)
    if count % 2 or not 0 < count <= model.head_size:
        raise model.refusal(key, f"cannot turn {count} of a head's {model.head_size} values")
    return count


def _kind(model: Blueprint, scaling: Settings) -> str:
    key = "rope_type" if scaling.word("rope_type") else "type"
    kind = scaling.word(key) or "default"
    if kind == "su" or (kind == "yarn" and "long_factor" in scaling.values):  # Phi-3's first names
        kind = "longrope"
    if kind not in ("default", *model.family.rope):
        known = ", ".join(model.family.rope)
        raise scaling.error(key, f"but for this family's rope_scaling llama.cpp has only {known}")
    return kind


def _original(model: Blueprint, scaling: Settings) -> int:
    """As in transformers, the top level comes first."""
    holder = next((one for one in (model.config, scaling) if _ORIGINAL in one.values), None)
    return size(holder, _ORIGINAL) if holder else model.context


def _require_usual_yarn(scaling: Settings) -> None:
    for key, assumed in _YARN_ASSUMED.items():
        if scaling.values.get(key, assumed) != assumed:
            raise scaling.error(key, f"but llama.cpp takes YaRN's for {assumed}")
    usual = 0.1 * math.log(max(real(scaling, "factor"), 1)) + 1
    if not math.isclose(real(scaling, "attention_factor", usual), usual, rel_tol=1e-4):
        raise scaling.error("attention_factor", f"but llama.cpp takes YaRN's for {usual:g}")


def _usual_gain(stretch: float, original: int) -> float:
    return math.sqrt(1 + math.log(stretch) / math.log(max(original, 2))) if stretch > 1 else 1.0


def _llama3(scaling: Settings, base: float, n_turned: int) -> Array:
    """Slow rotations are slowed by the whole factor, and fast ones not at all."""
    low, high = real(scaling, "low_freq_factor"), real(scaling, "high_freq_factor")
    turns = size(scaling, _ORIGINAL) / (2 * np.pi * base ** (np.arange(0, n_turned, 2) / n_turned))
    speed = np.clip((turns - low) / (high - low), 0, 1) if high > low else turns >= high
    return 1 / (speed + (1 - speed) / real(scaling, "factor"))


def _stated(keys: Settings, original: int) -> dict[str, Any]:
    keys.allow("rope.scaling.type", "none", "linear", "yarn", "longrope")
    kind = keys.word("rope.scaling.type") or "linear"
    key = "rope.scaling.factor" if "rope.scaling.factor" in keys.values else "rope.scale_linear"
    if kind in ("none", "longrope") or keys.values.get(key, 0) in (0, 1):
        return {}
    scaling = {"rope_type": kind, "factor": shortest(real(keys, key))}
    return scaling | ({_ORIGINAL: original} if kind == "yarn" else {})


def _of_tensors(
    model: Blueprint, tensors: Mapping[str, Array], original: int
) -> list[dict[str, Any]]:
    lists = {name: [shortest(x) for x in values.tolist()] for name, values in tensors.items()}
    found: list[dict[str, Any]] = []
    if LONG in lists or SHORT in lists:
        factors = {"long_factor": lists.get(LONG), "short_factor": lists.get(SHORT)}
        found.append({"type": "longrope", **factors})
    if divisors := lists.get(DIVISORS):
        guess = {"rope_type": "llama3", "factor": max(divisors), **_LLAMA3}
        base = real(model.config, "rope_theta")
        again = _llama3(Settings(guess, model.config.place), base, 2 * len(divisors))
        # The same list twice, at no gain, does just what the divisors do.
        same: dict[str, Any] = {
            "rope_type": "longrope",
            "long_factor": divisors,
            "short_factor": divisors,
        }
        same |= {"factor": 1.0, "attention_factor": 1.0, _ORIGINAL: original}
        found.append(guess if np.allclose(again, divisors, rtol=1e-5) else same)
    return found
