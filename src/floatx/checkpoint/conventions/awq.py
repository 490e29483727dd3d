"""AWQ's GEMM layout. It has GPTQ's names, but packs its codes along the outputs."""

from collections.abc import Iterator

from floatx.checkpoint.files.config import Settings
from floatx.checkpoint.files.stored import Entry

from .pool import Pool

METHODS = ("awq",)


def check(settings: Settings) -> None:
    if settings.word("quant_method") or "zero_point" in settings.values:
        for key in ("version", "format", "checkpoint_format"):
            settings.allow(key, "gemm")
        for key in ("bits", "w_bit"):
            if settings.integer(key) not in (None, 4):
                raise settings.error(key, "but floatx reads AWQ of 4 bits only")
        if settings.values.get("zero_point") is False:
            raise settings.error("zero_point", "but floatx reads AWQ with zero points only")


def claim(pool: Pool) -> Iterator[Entry]:
    for module, codes in pool.ending_in(".qweight"):
        inputs, n_stored = codes.expect("int32", rank=2).shape
        shape, scale = (8 * n_stored, inputs), pool.tensors.get(f"{module}.scales")
        fits = scale and scale.shape[1:] == shape[:1]
        if pool.method in METHODS or (not pool.method and fits):
            del pool.tensors[codes.name]
            scale = pool.take(f"{module}.scales", codes)
            zeros = pool.take(f"{module}.qzeros", codes).expect("int32", rank=2)
            group_size = pool.group_size(shape, zeros.shape[0], scale)
            options = {"scale": scale, "zeros": zeros, "group_size": group_size}
            yield Entry(f"{module}.weight", "awq", shape, codes, options)
