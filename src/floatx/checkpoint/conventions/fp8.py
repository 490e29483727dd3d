"""One-byte codes with a scale per tensor, row or block: DeepSeek, Qwen, Llama, Mistral and others.

Every one of the scale's names multiplies, `weight_scale_inv` included.
"""

import math
from collections import defaultdict
from collections.abc import Iterator

from floatx.checkpoint.files.config import Settings
from floatx.checkpoint.files.safetensors import FP4
from floatx.checkpoint.files.stored import Entry, Stored, brief

from .pool import BYTES, CODE_FLOATS, Pool
from .tiles import require_row_major

METHODS = ("fp8", "fbgemm_fp8", "mxfp8")

_EXPONENTS = ("float8_e8m0fnu", "uint8")


def check(settings: Settings) -> None:
    settings.allow("weight_scale_semantics", "inverse")


def claim(pool: Pool) -> Iterator[Entry]:
    require_row_major(list(_mxfp8_scales(pool)), pool)
    yield from _pieces_of_tables(pool)
    divide = pool.settings.word("weight_scale_semantics") == "inverse"
    for codes in [t for t in pool.tensors.values() if t.dtype in (*CODE_FLOATS, *BYTES, FP4)]:
        found = [name for name in _scale_names(codes.name) if name in pool.tensors]
        if not found or codes.name not in pool.tensors:
            continue
        if len(found) > 1:
            raise codes.error(f"has two scales, {brief(found[0])} and {brief(found[1])}")
        if element := _element(codes, pool.tensors[found[0]]):
            codes, scale = pool.take(codes.name), pool.take(found[0])
            pool.drop(f"{codes.name}_input_scale", f"{codes.name}_activation_scale")
            inverse = divide and scale.name.endswith("_scale_inv")
            yield pool.scaled(codes.name, codes, element, scale, divide=inverse)


def _mxfp8_scales(pool: Pool) -> Iterator[Stored]:
    """Those that have the names of ComfyUI's."""
    for module, scale in pool.ending_in(".weight_scale"):
        codes = pool.tensors.get(f"{module}.weight", scale)
        if codes.dtype in CODE_FLOATS and scale.dtype in _EXPONENTS and scale.nbytes > 1:
            yield scale


def _pieces_of_tables(pool: Pool) -> Iterator[Entry]:
    """A huge embedding may be cut into `T.shard_0.weight` and so on, with one `T.weight_scale`."""
    tables = defaultdict(list)
    for module, codes in pool.ending_in(".weight"):
        table, _, number = module.rpartition(".shard_")
        if number.isdigit() and codes.dtype in CODE_FLOATS:
            tables[table].append(codes)
    for table, pieces in tables.items():
        scale = pool.tensors.get(f"{table}.weight_scale")
        if scale and math.prod(scale.shape) == 1 and f"{table}.weight" not in pool.tensors:
            scale = pool.take(scale.name)
            yield from (pool.scaled(p.name, pool.take(p.name), p.dtype, scale) for p in pieces)


def _scale_names(name: str) -> list[str]:
    """Fused experts have no `.weight`, and so only the first two."""
    names = [f"{name}_scale_inv", f"{name}_scale"]
    if name.rpartition(".")[2] == "weight":
        module = name.removesuffix("weight")
        names += [module + last for last in ("scale", "scale_weight", "qscale_weight")]
    return names


def _element(codes: Stored, scale: Stored) -> str | None:
    """Bytes are FP4, as in DeepSeek V4's experts, if there is a scale to each 16 of them."""
    if codes.dtype not in BYTES:
        return codes.dtype
    is_mxfp4 = scale.shape and codes.shape == (*scale.shape[:-1], 16 * scale.shape[-1])
    return FP4 if is_mxfp4 and scale.dtype in _EXPONENTS else None
