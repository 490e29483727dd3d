"""MLX: each row of `weight` is a stream of codes in uint32 words, with `scales` beside it.

Affine weights are `code * scale + bias`. Their shapes give only the product of bits and group size.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from floatx._base.arrays import Array
from floatx._base.dtypes import OUTPUTS
from floatx.checkpoint.files.config import Settings
from floatx.checkpoint.files.stored import Derived, Entry, Stored, brief

from .pool import Pool

METHODS = ("mlx",)

EXPERTS = {
    "qwen3_moe": {name: name for name in ("gate_proj", "up_proj", "down_proj")},
    "mixtral": {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"},
}
"""By model type, transformers' name for each of the layers that MLX stacks under `switch_mlp`."""
AS_IN_TRANSFORMERS = ("llama", "mistral", "qwen2", "qwen3", "gemma3_text", "phi3", *EXPERTS)

# Bits and group size, which only affine weights are free to change.
_MODES = {"affine": (4, 64), "mxfp4": (4, 32), "mxfp8": (8, 32), "nvfp4": (4, 16)}
_NVFP4_RANGE = np.float32(6 * 448)


def check(settings: Settings) -> None:
    """Each module has settings of its own."""


def claim(pool: Pool) -> Iterator[Entry]:
    is_mlx = pool.metadata.get("format") == "mlx"
    for module, scale in pool.ending_in(".scales"):
        codes = pool.tensors.get(f"{module}.weight")
        if codes and codes.dtype == "uint32":
            is_mlx = True
            entry = _weight(module, pool.take(codes.name), pool.take(scale.name), pool)
            yield entry._replace(is_stack=len(entry.shape) > 2)
    model_type = pool.model.values.get("model_type")
    if is_mlx and model_type in AS_IN_TRANSFORMERS:
        pool.spent_keys.add("format")
    elif is_mlx:
        pool.notes.append(
            "the tensors keep MLX's names and layouts. Where transformers has others, as for "
            "experts, convolutions and some norms, it loads this model wrongly and without an "
            f"error; floatx knows them to agree for {', '.join(AS_IN_TRANSFORMERS)}"
        )


def _weight(module: str, codes: Stored, scale: Stored, pool: Pool) -> Entry:
    if len(codes.shape) < 2 or (*codes.shape[:-1], *scale.shape[-1:]) != scale.shape:
        raise scale.error(f"has shape {scale.shape}, which does not fit codes of {codes.shape}")
    *leading, n_words = codes.shape
    scheme = _scheme(module, codes, pool.settings)
    mode, bits, group_size = _mode(scheme, codes, scale)
    shape = (*leading, group_size * scale.shape[-1])
    if bits * shape[-1] != 32 * n_words:
        raise codes.error(
            f"has {n_words} words to {scale.shape[-1]} scales, which is not {bits} bits in "
            f"groups of {group_size}, as the config has it"
        )
    options: dict[str, Any]
    if mode == "affine":
        options = {"scale": scale.expect(*OUTPUTS), "bias": pool.take(f"{module}.biases", codes)}
        options |= {"bits": bits, "group_size": group_size}
        return Entry(codes.name, "packed_int", shape, codes.viewed("int32"), options)

    scale = scale.expect("uint8").viewed("float8_e4m3fn" if mode == "nvfp4" else "float8_e8m0fnu")
    codes = codes.viewed("uint8", (*leading, 4 * n_words))
    entry = Entry(codes.name, mode, shape, codes, {"scale": scale})
    if mode == "nvfp4" and (
        scheme.flag("global_scale") or f"{module}.global_scale" in pool.tensors
    ):
        largest = pool.take(f"{module}.global_scale", codes).expect("float32")
        if largest.shape != shape[:-2]:
            raise largest.error(f"has shape {largest.shape}, not {shape[:-2]}")
        return entry.with_options(scale=Derived(_combined, (scale, largest)))
    return entry


def _scheme(module: str, codes: Stored, settings: Settings) -> Settings:
    """An object under the module's name inherits nothing from the top level."""
    if not isinstance(settings.values.get(module, True), bool):
        own = settings.section(module)
        own.allow("mode", *_MODES)
        own.require_understood()
        bits, group_size = _MODES[own.word("mode") or "affine"]
        return Settings({"bits": bits, "group_size": group_size} | own.values, own.place)
    if not settings.flag(module, True):
        raise codes.error(f"is quantised, but the config has false for {brief(module)}")
    settings.allow("mode", *_MODES)
    return settings


def _mode(scheme: Settings, codes: Stored, scale: Stored) -> tuple[str, int, int]:
    """With its bits and group size."""
    mode = scheme.word("mode") or "affine"
    bits, group_size = scheme.integer("bits"), scheme.integer("group_size")
    if bits is None or group_size is None:
        for mode, (bits, group_size) in _MODES.items():
            fits = bits * group_size * scale.shape[-1] == 32 * codes.shape[-1]
            if fits and scale.dtype == "uint8" and mode != "affine":
                return mode, bits, group_size
        raise codes.error(
            "looks like MLX's, but no config gives its bits and group_size, and the shapes do not"
        )
    if mode != "affine" and (bits, group_size) != _MODES[mode]:
        raise scheme.error("mode", f"which has no {bits} bits in groups of {group_size}")
    if bits not in (2, 3, 4, 5, 6, 8):
        raise scheme.error("bits", "where 2 to 6, or 8, is expected")
    return mode, bits, group_size


def _combined(scale: Array, largest: Array) -> Array:
    """MLX keeps each expert's largest magnitude, where others keep a scale."""
    return scale.astype(np.float32) * (largest / _NVFP4_RANGE)[..., None, None]
