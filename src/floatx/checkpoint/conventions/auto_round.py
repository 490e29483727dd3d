"""Intel's auto-round, which packs as GPTQ or AWQ does. compressed_tensors.py takes its MXFP4."""

from collections.abc import Iterator

from floatx.checkpoint.files.config import Settings
from floatx.checkpoint.files.stored import Entry

from . import awq, gptq
from .pool import Pool

METHODS = ("auto-round",)

_GPTQ_VERSIONS = {"auto_round:auto_gptq": 1, "auto_round": 2, "auto_round:gptqmodel": 2}
_AWQ, _MXFP4 = "auto_round:auto_awq", "auto_round:llm_compressor"


def check(settings: Settings) -> None:
    if not settings.word("quant_method"):
        if "packing_format" in settings.values:  # which gptq.py would overlook
            raise settings.error("quant_method", "where packing_format calls for 'auto-round'")
        return
    settings.allow("packing_format", *_GPTQ_VERSIONS, _AWQ, _MXFP4)
    if not (packing := settings.word("packing_format")):
        raise settings.error("packing_format", "and nothing else shows how zero points are stored")
    widths = (2, 3, 4, 8) if packing in _GPTQ_VERSIONS else (4,)
    for own in (settings, *settings.section("extra_config").sections()):
        scheme = Settings(settings.values | own.values, settings.place)
        if (bits := scheme.integer("bits") or 4) >= 16:
            continue
        if own is not settings:
            own.require_understood()
        scheme.allow("data_type", "mx_fp" if packing == _MXFP4 else "int")
        if bits not in widths:
            raise scheme.error("bits", f"but floatx reads {packing} only with bits in {widths}")
        if packing != _MXFP4 and (scheme.integer("act_bits") or 16) <= 8:
            raise scheme.error("act_bits", "and floatx does not read the layout that goes with it")


def claim(pool: Pool) -> Iterator[Entry]:
    if pool.method not in METHODS:
        return
    packing = pool.settings.word("packing_format")
    for module, _ in pool.ending_in(".qweight"):
        if packing in _GPTQ_VERSIONS:
            yield gptq.weight(module, _GPTQ_VERSIONS[packing], pool)
        elif packing == _AWQ:
            yield awq.weight(module, pool)
