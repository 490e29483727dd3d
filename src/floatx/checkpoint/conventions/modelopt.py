"""NVIDIA ModelOpt. Its FP8 and MXFP8 modules are left to fp8.py."""

from collections.abc import Iterator

from floatx.checkpoint.files.config import Settings
from floatx.checkpoint.files.stored import Entry

from .pool import CODE_FLOATS, FP4, Pool

METHODS = ("modelopt", "modelopt_fp4")

_ALGORITHMS = (
    *("fp8", "fp8_per_channel_per_token", "fp8_pb_wo", "mxfp8"),
    *("nvfp4", "w4a16_nvfp4", "mixed_precision"),
)


def check(settings: Settings) -> None:
    for scheme in (settings, *settings.section("quantized_layers").sections()):
        scheme.allow("quant_algo", *_ALGORITHMS)


def claim(pool: Pool) -> Iterator[Entry]:
    for module, factor in pool.ending_in(".weight_scale_2"):
        del pool.tensors[factor.name]
        codes = pool.take(f"{module}.weight", factor).expect("uint8")
        scale = pool.take(f"{module}.weight_scale", codes).expect("float8_e4m3fn")
        yield pool.scaled(codes.name, codes, FP4, scale, global_scale=factor)
    if pool.method not in METHODS:
        return

    for name, scale in pool.ending_in("_scale"):
        codes = pool.tensors.get(name, scale)
        # The grid of FP8_PB_WO may have an axis of 1 after each of its own.
        if codes.dtype in CODE_FLOATS and len(codes.shape) == 2 and scale.shape[1::2] == (1, 1):
            del pool.tensors[name], pool.tensors[scale.name]
            yield pool.scaled(name, codes, codes.dtype, scale.viewed(shape=scale.shape[::2]))
    for _, offset in pool.ending_in(".k_proj.k_bias", ".v_proj.v_bias"):
        pool.drop(offset.name)
