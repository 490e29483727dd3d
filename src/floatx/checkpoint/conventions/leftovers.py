"""Accounts for what no convention has claimed: each tensor is dropped, passed on or refused.

Nothing marks a tensor as a model's own parameter. So this looks for signs of the opposite: codes
with companions, a stranger beside a quantised weight, and parts that have lost their module.
"""

import re
from collections import defaultdict
from collections.abc import Iterator

from floatx._base.errors import FormatError
from floatx.checkpoint.files.config import Settings
from floatx.checkpoint.files.safetensors import FP4, as_stored
from floatx.checkpoint.files.stored import Entry, Stored, brief

from .pool import CODE_FLOATS, Pool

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
    *("weight_s_rel", "weight_s_channel", "weight_codebook", "_weight_qdata", "_weight_scale"),
    *("qweight", "qzeros", "g_idx", "SCB", "pre_quant_scale", "encoded_state_dict"),
    *("absmax", "quant_map", "nested_absmax", "nested_quant_map"),
}
_LIKE_A_SCALE = re.compile(r"scale|zero|a(bs)?max|codebook|quant|^(lut|s|s[uv]h?)$", re.I)
_LIKE_CODES = re.compile(r"weight|qdata|codes|packed|(^|_)q$|^_data$", re.I)
_LIKE_A_BUFFER = re.compile(r"index|indices|ids$|mask|position|bias")
_PIECE = re.compile(r"\.shard_\d+(?=\.weight$)")
"""Of a table, whose companions are also those of its pieces."""
_BESIDE_ANY_WEIGHT = {
    *("bias", "e_score_correction_bias", "expert_bias", "tid2eid"),
    *("position_ids", "running_mean", "running_var", "num_batches_tracked"),
}

# By the end of the name of one of a module's tensors.
_LIBRARIES = {
    ("W_q", "encoded_state_dict"): "HQQ, which floatx does not read",
    ("._data", "weight._scale"): "optimum-quanto, which floatx does not read",
    ("trellis", "q_weight"): "ExLlama, which floatx does not read",
    ("codebooks",): "AQLM, which floatx does not read",
    ("wscales",): "Nunchaku, which floatx does not read",
    ("_qdata", "._weight_scale"): "torchao, without the header's metadata that describes it",
    ("biases",): "MLX",
    ("qweight", "qzeros"): "GPTQ or AWQ",
    ("absmax", "SCB"): "bitsandbytes",
    ("weight_packed", "weight_global_scale", "weight_shape"): "compressed-tensors",
    ("weight_scale_2",): "ModelOpt or ComfyUI",
    ("weight_s_rel", "weight_s_channel"): "ComfyUI",
    ("weight_scale",): "compressed-tensors, Quark, ModelOpt or ComfyUI",
}


def account(pool: Pool, claimed: list[Entry], allow_unscaled: bool) -> list[Entry]:
    """The tensors that are the model's own."""
    _refuse_unexplained_codes(pool)
    _refuse_strangers(pool, claimed)
    _account_for_keys(pool)
    # What is a part in one module is so in all. `scale` is also the name of real parameters.
    parts = {_split(part.name)[1] for entry in claimed for part in entry.parts[1:]} - {"scale"}
    entries = []
    for tensor in list(pool.tensors.values()):
        last = _split(tensor.name)[1]
        if pool.is_quantised and last in _CALIBRATION:
            pool.drop(tensor.name)
        elif last in parts or _is_fragment(tensor, pool):
            fault = "has no quantised weight to go with it, in a layout that floatx knows"
            raise _refusal(tensor, fault, pool)
        elif tensor.dtype in (*CODE_FLOATS, FP4):
            if pool.is_quantised and not allow_unscaled:
                raise tensor.error(
                    f"is {tensor.dtype} with no scale, in a checkpoint that has scales; "
                    "--allow-unscaled, or allow_unscaled=True, takes 1 for it"
                )
            entries.append(as_stored(tensor)._replace(options={}))
        elif pool.is_quantised and "int" in tensor.dtype and _is_named_as_codes(tensor):
            fault = f"is {tensor.dtype}, with no scale in a layout that floatx knows"
            raise _refusal(tensor, fault, pool)
        else:
            entries.append(as_stored(tensor))
    return entries


def _refuse_unexplained_codes(pool: Pool) -> None:
    """Integers or narrow floats that have companions."""
    scales, attached = defaultdict(list), defaultdict(list)
    for name in pool.tensors:
        module, last = _split(name)
        if _LIKE_A_SCALE.search(last):
            scales[module].append(name)
        for weight in _weights_of(name):
            attached[weight].append(name)

    for name, tensor in pool.tensors.items():
        module, last = _split(name)
        is_integer = "int" in tensor.dtype
        if not (is_integer or tensor.dtype in (*CODE_FLOATS, FP4)) or "scale" in last:
            continue
        is_matrix = len(tensor.shape) > 1
        companions = attached[name]
        if (whole := _PIECE.sub("", name)) != name:
            companions = companions + attached[whole]
        # A plain cast has `pos_embed_window` beside `pos_embed`.
        if not (is_matrix and (pool.is_quantised or name.endswith(".weight"))):
            companions = [
                other for other in companions if _LIKE_A_SCALE.search(other[len(module) :])
            ]
        is_table = "64" in tensor.dtype or _LIKE_A_BUFFER.search(last)
        if _is_named_as_codes(tensor) or (is_integer and is_matrix and not is_table):
            companions = companions + [other for other in scales[module] if other != name]
        if companions:
            listed = brief(list(dict.fromkeys(companions)))[1:-1]
            fault = f"is {tensor.dtype} beside {listed}, in no layout that floatx knows"
            raise _refusal(tensor, fault, pool)


def _refuse_strangers(pool: Pool, claimed: list[Entry]) -> None:
    """A further tensor beside a quantised weight most likely changes what it means."""
    formats = {entry.name: entry.format for entry in claimed}
    for name, tensor in pool.tensors.items():
        for weight in _weights_of(name):
            if weight in formats and _split(name)[1] not in _CALIBRATION:
                raise tensor.error(
                    f"lies beside {brief(weight)}, but is no part of {formats[weight]} "
                    "in a layout that floatx knows"
                )


def _account_for_keys(pool: Pool) -> None:
    """What the config and the header say about quantisation, and no convention has asked for."""
    pool.settings.require_understood()
    keys = {key for key in pool.metadata if "quant" in key.lower()} - pool.spent_keys
    for key in sorted(keys) if pool.is_quantised else ():
        Settings({key: pool.metadata[key]}, pool.header).require_understood()
        try:
            said = pool.spend(key)
        except FormatError:  # a remark, and no JSON
            continue
        said.require_understood()


def _split(name: str) -> tuple[str, str]:
    """The module, and the last component. Some libraries hang the parts on the weight itself."""
    parent, _, last = name.rpartition(".")
    return parent.partition(".weight.")[0].removesuffix(".weight"), last


def _weights_of(name: str) -> Iterator[str]:
    """The names of the weights that a tensor of this name would be a companion of."""
    module, last = _split(name)
    parent, _, child = module.rpartition(".")
    weight = f"{module}.weight" if module else "weight"
    if last in _BESIDE_ANY_WEIGHT:
        return
    if name != weight:
        yield weight
    if "quantizer" in child:
        yield f"{parent}.weight"
    # Fused experts have no `.weight`, and their companions follow a dot or an underscore.
    yield module
    stem = last.removesuffix("_bias")
    for n_words in range(1, min(stem.count("_"), 4) + 1):
        yield name.removesuffix(last) + stem.rsplit("_", n_words)[0]


def _is_named_as_codes(tensor: Stored) -> bool:
    last = _split(tensor.name)[1]
    return last == "weight" or (len(tensor.shape) > 1 and bool(_LIKE_CODES.search(last)))


def _is_fragment(tensor: Stored, pool: Pool) -> bool:
    module, last = _split(tensor.name)
    if last in _FRAGMENTS or last.endswith("_scale_inv"):
        return True
    if last.endswith(("scale", "scales")) and tensor.dtype == "float8_e8m0fnu":
        return True
    # AWQ's divisors. Other models have activations with a `scale` of their own.
    divisors = "scale" if pool.method == "awq" else "scales"
    return pool.is_quantised and (
        "weight_scale" in last
        or last.endswith("_proj_scale")
        or (last.endswith(("_scales", "_blocks")) and tensor.dtype == "uint8")
        or (last == "scales" and pool.method in ("gptq", "awq"))
        or (divisors in last and module.endswith((".act", ".gelu_impl")))
    )


def _refusal(tensor: Stored, fault: str, pool: Pool) -> FormatError:
    module = _split(tensor.name)[0]
    names = [name for name in pool.tensors if _split(name)[0] == module]
    for signs, library in _LIBRARIES.items():
        if any(name.endswith(signs) for name in names):
            return tensor.error(f"{fault}; the names are those of {library}")
    return tensor.error(fault)
