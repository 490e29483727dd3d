"""One-byte codes with a scale per tensor, row or block: DeepSeek, Qwen, Llama, Mistral and others.

Every one of the scale's names multiplies, `weight_scale_inv` included.
"""

from collections.abc import Iterator

from floatx.checkpoint.files.config import Settings
from floatx.checkpoint.files.stored import Entry, Stored

from .pool import BYTES, CODE_FLOATS, FP4, Pool

METHODS = ("fp8", "fbgemm_fp8", "mxfp8")


def check(settings: Settings) -> None:
    settings.allow("weight_scale_semantics", "inverse")


def claim(pool: Pool) -> Iterator[Entry]:
    divide = pool.settings.word("weight_scale_semantics") == "inverse"
    for codes in [t for t in pool.tensors.values() if t.dtype in (*CODE_FLOATS, *BYTES)]:
        found = [name for name in _scale_names(codes.name) if name in pool.tensors]
        if not found or codes.name not in pool.tensors:
            continue
        if len(found) > 1:
            raise codes.error(f"has two scales, {found[0]!r} and {found[1]!r}")
        scale = pool.tensors[found[0]]
        if element := _element(codes, scale, pool):
            del pool.tensors[codes.name], pool.tensors[scale.name]
            for suffix in ("_input_scale", "_activation_scale"):
                pool.drop(codes.name + suffix)
            inverse = divide and scale.name.endswith("_scale_inv")
            yield pool.scaled(codes.name, codes, element, scale, divide=inverse)


def _scale_names(name: str) -> list[str]:
    """Fused experts have no `.weight`, and so only the first two."""
    names = [f"{name}_scale_inv", f"{name}_scale"]
    if name.rpartition(".")[2] == "weight":
        module = name.removesuffix("weight")
        names += [module + last for last in ("scale", "scale_weight", "qscale_weight")]
    return names


def _element(codes: Stored, scale: Stored, pool: Pool) -> str | None:
    """Bytes are FP4, as in DeepSeek V4's experts, if there is a scale to each 16 of them."""
    if codes.dtype in CODE_FLOATS:
        return codes.dtype
    is_mxfp4 = scale.shape and codes.shape == (*scale.shape[:-1], 16 * scale.shape[-1])
    return FP4 if is_mxfp4 and scale.dtype in ("float8_e8m0fnu", "uint8") else None
