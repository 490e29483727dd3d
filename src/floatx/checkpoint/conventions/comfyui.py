"""ComfyUI's single files. This takes their markers, and leaves the FP8 weights to fp8.py."""

from collections.abc import Iterator

from floatx.checkpoint.files.config import Settings
from floatx.checkpoint.files.stored import Entry, brief, parse_json

from .pool import Pool

METHODS = ()
METADATA_KEY = "_quantization_metadata"


def check(settings: Settings) -> None:
    """There is no config."""


def claim(pool: Pool) -> Iterator[Entry]:
    for _, marker in pool.ending_in("scaled_fp8"):
        if marker.shape in ((0,), (2,)):
            pool.is_quantised = True
            pool.drop(marker.name)
    for module, note in pool.ending_in(".comfy_quant"):
        _require_fp8(pool, module, Settings(note.json(), note.place))
        pool.drop(note.name)
    if METADATA_KEY in pool.metadata and pool.tensors:
        place = f"{next(iter(pool.tensors.values())).file.path}: {METADATA_KEY}"
        layers = Settings(parse_json(pool.metadata[METADATA_KEY], place), place).section("layers")
        for module in layers.values:
            _require_fp8(pool, module, layers.section(module))
    yield from ()


def _require_fp8(pool: Pool, module: str, layer: Settings) -> None:
    """Its NVFP4 has ModelOpt's names and shapes, but another order of nibbles and of scales."""
    pool.is_quantised = True
    if layer.word("format") not in ("float8_e4m3fn", "float8_e5m2"):
        raise layer.error(
            "format", f"in {brief(module)}; of ComfyUI's formats floatx reads FP8 only"
        )
