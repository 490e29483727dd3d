"""gpt-oss: MXFP4 experts as `X_blocks` and `X_scales`, which the dense model holds transposed.

OpenAI's own release names them `X.blocks` and `X.scales`, and does not transpose.
"""

from collections.abc import Iterator

from floatx.checkpoint.files.config import Settings
from floatx.checkpoint.files.safetensors import FP4
from floatx.checkpoint.files.stored import Entry

from .pool import FP4_BYTES, Pool

METHODS = ("mxfp4",)


def check(settings: Settings) -> None:
    """There are no variants."""


def claim(pool: Pool) -> Iterator[Entry]:
    for name, codes in pool.ending_in("_blocks", ".blocks"):
        if codes.dtype not in FP4_BYTES or len(codes.shape) < 3 or codes.shape[-1] != 16:
            continue
        codes = pool.take(codes.name)
        scale = pool.take(codes.name.removesuffix("blocks") + "scales", codes)
        if scale.expect("uint8", "float8_e8m0fnu").shape != codes.shape[:-1]:
            raise scale.error(f"has shape {scale.shape}, not {codes.shape[:-1]}")
        *experts, outputs, n_blocks = scale.shape
        codes = codes.viewed("uint8", (*experts, outputs, 16 * n_blocks))
        if codes.name.endswith(".blocks"):
            yield pool.scaled(name, codes, FP4, scale)
        else:
            shape = (*experts, 32 * n_blocks, outputs)
            options = {"scale": scale.viewed("float8_e8m0fnu")}
            yield Entry(name, "mxfp4_transposed", shape, codes, options)
