"""Turns stored tensors into QArrays, deciding for each module from its own tensors.

A convention is a module with `METHODS`, its values of `quant_method`; `check(settings)`, which
refuses the variants that it would misread; and `claim(pool)`, which takes what it recognises.
"""

from collections.abc import Iterator

from floatx._base.errors import FormatError
from floatx._registry.formats import REGISTRY
from floatx.checkpoint.files.config import Settings
from floatx.checkpoint.files.safetensors import as_stored
from floatx.checkpoint.files.stored import Entry, Stored, brief

from . import awq, bitsandbytes, comfyui, compressed_tensors, fp8, gpt_oss, gptq, modelopt
from .pool import BYTES, CODE_FLOATS, Pool

# The most particular first: fp8 takes any codes that have a scale beside them.
_CONVENTIONS = (comfyui, bitsandbytes, gpt_oss, awq, gptq, modelopt, compressed_tensors, fp8)

# By last name component. These calibrate activations and the KV cache, and no weight needs them.
_CALIBRATION = {
    *(f"{what}_scale" for what in ("input", "input_global", "output", "activation", "kv", *"qkv")),
    *(f"{what}_zero_point" for what in ("input", "output", *"qkv")),
    *("scale_input", "qscale_act"),
}
# And these mean nothing without the rest of their module.
_FRAGMENTS = {
    *("weight_scale", "weight_scale_2", "weight_global_scale", "weight_zero_point"),
    *("weight_packed", "weight_shape", "weight_g_idx", "scale_weight", "qscale_weight"),
    *("qweight", "qzeros", "g_idx", "SCB", "pre_quant_scale"),
    *("absmax", "quant_map", "nested_absmax", "nested_quant_map"),
}


def interpret(
    stored: dict[str, Stored],
    settings: Settings,
    metadata: dict[str, str],
    is_lone_shard: bool,
    allow_unscaled: bool,
) -> tuple[list[Entry], list[str]]:
    """The dense model's tensors, and the names that it drops."""
    settings.allow("quant_method", *(method for c in _CONVENTIONS for method in c.METHODS))
    pool = Pool(stored, settings, metadata)
    for convention in _CONVENTIONS:
        if pool.method in ("", *convention.METHODS):
            convention.check(settings)
    try:
        entries = [entry for convention in _CONVENTIONS for entry in convention.claim(pool)]
        pool.is_quantised |= bool(entries) or is_lone_shard
        entries += _unclaimed(pool, allow_unscaled)
    except FormatError as error:
        if is_lone_shard:
            raise FormatError(f"{error}. This is one shard of several; open the folder") from None
        raise
    _validate(entries)
    return entries, pool.dropped


def _unclaimed(pool: Pool, allow_unscaled: bool) -> Iterator[Entry]:
    names = (name.rpartition(".") for name in pool.tensors)
    scales = {module: module + dot + last for module, dot, last in names if "scale" in last}
    for tensor in list(pool.tensors.values()):
        module, _, last = tensor.name.rpartition(".")
        if pool.is_quantised and last in _CALIBRATION:
            pool.drop(tensor.name)
        elif _is_fragment(tensor, last, pool):
            raise tensor.error(
                "has no quantised weight to go with it, in a layout that floatx knows"
            )
        elif module in scales and _looks_like_codes(tensor, last) and not allow_unscaled:
            raise tensor.error(
                f"is {tensor.dtype} beside {brief(scales[module])}, but has no scale in a layout "
                "that floatx knows"
            )
        elif tensor.dtype in CODE_FLOATS:
            if pool.is_quantised and not allow_unscaled:
                raise tensor.error(
                    f"is {tensor.dtype} with no scale, in a checkpoint that has scales; "
                    "--allow-unscaled, or allow_unscaled=True, takes 1 for it"
                )
            yield Entry(tensor.name, tensor.dtype, tensor.shape, tensor, {})
        elif last == "weight" and "int" in tensor.dtype and _looks_packed(module, pool):
            raise tensor.error(f"is {tensor.dtype}, with no scale in a layout that floatx knows")
        else:
            yield as_stored(tensor)


def _is_fragment(tensor: Stored, last: str, pool: Pool) -> bool:
    """`scale` and `scales` are also the names of real parameters."""
    return (
        last in _FRAGMENTS
        or last.endswith("_scale_inv")
        or (last.endswith(("scale", "scales")) and tensor.dtype == "float8_e8m0fnu")
        or (last.endswith(("_scales", "_blocks")) and tensor.dtype == "uint8" and pool.is_quantised)
        or (last == "scales" and pool.method in (*gptq.METHODS, *awq.METHODS))
        or (last.endswith("_proj_scale") and pool.method in fp8.METHODS)
    )


def _looks_like_codes(tensor: Stored, last: str) -> bool:
    is_weight = "weight" in tensor.name.split(".")[-2:]
    return is_weight and "scale" not in last and tensor.dtype in (*CODE_FLOATS, *BYTES)


def _looks_packed(module: str, pool: Pool) -> bool:
    return pool.is_quantised or f"{module}.scales" in pool.tensors


def _validate(entries: list[Entry]) -> None:
    """Builds each QArray, or one of a set that differ in nothing but their bytes."""
    seen = set()
    for entry in entries:
        if entry.options is None:
            continue
        if REGISTRY[entry.format].scales != "parts":  # whose checks read some of their bytes
            options = (o[1:3] if isinstance(o, Stored) else o for o in entry.options.values())
            kind = (entry.format, entry.shape, entry.data.dtype, *entry.options, *options)
            if kind in seen:
                continue
            seen.add(kind)
        entry.build()
