"""GPTQ, as AutoGPTQ and GPTQModel write it. Bits and groups may differ from module to module."""

from collections.abc import Iterator

import numpy as np

from floatx._qarray.arrangements import n_words
from floatx.checkpoint.files.config import Settings
from floatx.checkpoint.files.stored import Entry, Stored

from .pool import Pool

METHODS = ("gptq",)

_VERSIONS = {"": 1, "gptq": 1, "gptq_v2": 2}


def check(settings: Settings) -> None:
    if settings.word("quant_method") or "desc_act" in settings.values:
        settings.allow("checkpoint_format", *filter(None, _VERSIONS))
        settings.allow("format", *filter(None, _VERSIONS))
        settings.allow("pack_dtype", "int32", "torch.int32")
        if settings.values.get("is_marlin_format"):
            raise settings.error("is_marlin_format", "and floatx does not read Marlin's layout")


def claim(pool: Pool) -> Iterator[Entry]:
    layout = pool.settings.word("checkpoint_format") or pool.settings.word("format")
    for module, codes in pool.ending_in(".qweight"):
        if codes.dtype != "int32":
            continue
        if not pool.settings or pool.method not in ("", *METHODS) or layout not in _VERSIONS:
            raise codes.error(
                "looks like GPTQ, but no config says that it is, and the tensors do not show "
                "which version their zero points follow"
            )
        yield weight(module, _VERSIONS[layout], pool)


def weight(module: str, version: int, pool: Pool) -> Entry:
    codes = pool.take(f"{module}.qweight").expect("int32", rank=2)
    scale = pool.take(f"{module}.scales", codes)
    zeros = pool.take(f"{module}.qzeros", codes).expect("int32", rank=2)
    groups = pool.take_if_there(f"{module}.g_idx")
    if groups is None and pool.settings.values.get("desc_act") and zeros.shape[0] > 1:
        raise codes.error("has no g_idx, though the config says desc_act")

    (n_stored, outputs), (n_groups, n_zero_words) = codes.shape, zeros.shape
    widths = [bits for bits in (2, 3, 4, 8) if n_words(outputs, bits) == n_zero_words]
    if len(widths) > 1:
        widths = [bits for bits in widths if bits == pool.settings.integer("bits")]
    if not widths:
        raise zeros.error(f"has shape {zeros.shape}: not {outputs} outputs of 2, 3, 4 or 8 bits")
    (bits,) = widths
    # Version 1 would make these one above the middle, where no symmetric quantiser puts its zero.
    if version == 1 and pool.settings.flag("sym") and _all_middle(zeros, outputs, bits):
        version = 2

    options = {"bits": bits, "version": version, "scale": scale, "zeros": zeros}
    if groups:
        shape = (outputs, *groups.expect("int32", "int64", rank=1).shape)
        options["groups"] = groups
    else:
        shape = (outputs, 32 * n_stored // bits)
        options["group_size"] = pool.group_size(shape, n_groups, scale)
    return Entry(f"{module}.weight", "gptq", shape, codes, options)


def _all_middle(zeros: Stored, n_fields: int, bits: int) -> bool:
    """Whether every field has its top bit and no other. Mostly the first row settles it."""
    rows = zeros.array().view(np.uint8)
    if not rows.size:
        return False
    first = np.unpackbits(rows[0], count=n_fields * bits, bitorder="little").reshape(-1, bits)
    return bool(first[:, -1].all() and not first[:, :-1].any() and (rows == rows[0]).all())
