"""ComfyUI's single files. They have the names of other conventions, and only each module's marker
shows that it is rotated, tiled or has the high nibble first."""

from collections.abc import Callable, Iterator

import numpy as np

from floatx._base.dtypes import OUTPUTS
from floatx._qarray.adjustments import ROTATIONS
from floatx.checkpoint.files.config import Settings
from floatx.checkpoint.files.stored import Derived, Entry, Stored, brief

from . import comfyui_w4a8
from .pool import CODE_FLOATS, FP4_BYTES, Pool, grid_of
from .tiles import tiled

METHODS = ()

_HEADER = "_quantization_metadata"


def check(settings: Settings) -> None:
    """There is no config."""


def claim(pool: Pool) -> Iterator[Entry]:
    for _, flag in pool.ending_in("scaled_fp8"):  # of the older files, which fp8.py reads
        if flag.shape in ((0,), (2,)):
            pool.is_quantised = True
            pool.drop(flag.name)
    for module, marker in _markers(pool).items():
        pool.is_quantised = pool.has_tiles = True
        marker = Settings(marker.section("params").values | marker.values, marker.place)
        marker.allow("format", *_FORMATS)
        format = marker.word("format") or "int8_tensorwise"
        # Without the scale, an FP8 module is one for fp8.py or for allow_unscaled.
        if format not in CODE_FLOATS or f"{module}.weight_scale" in pool.tensors:
            entry = _FORMATS[format](pool.take(f"{module}.weight", marker), marker, pool)
            if factors := pool.take_if_there(f"{module}.pre_quant_scale"):
                entry = entry.with_options(column_scale=factors)
            _note_padding(entry, pool.tensors.get(f"{module}.bias"), pool)
            yield entry
        marker.require_understood()


def _markers(pool: Pool) -> dict[str, Settings]:
    """By module. The header's prevail."""
    markers = {}
    for module, tensor in pool.ending_in(".comfy_quant"):
        markers[module] = Settings(tensor.json(), tensor.place)
        pool.drop(tensor.name)
    if _HEADER in pool.metadata:
        layers = pool.spend(_HEADER).section("layers")
        for module in layers.values:
            place = f"{layers.place}, for {brief(module)}"
            markers[module] = Settings(layers.section(module).values, place)
    return markers


def _note_padding(entry: Entry, bias: Stored | None, pool: Pool) -> None:
    if bias and len(entry.shape) == 2 and len(bias.shape) == 1 and bias.shape < entry.shape[:1]:
        pool.notes.append(
            f"{brief(entry.name)} has {entry.shape[0]} rows and its bias {bias.shape[0]}: ComfyUI "
            "pads weights with zeros, and does not record their true shape"
        )


def _fp8(codes: Stored, marker: Settings, pool: Pool) -> Entry:
    scale = pool.take(f"{codes.name}_scale", codes)
    return pool.scaled(codes.name, codes, codes.expect(*CODE_FLOATS).dtype, scale)


def _int8(codes: Stored, marker: Settings, pool: Pool) -> Entry:
    scale = pool.take(f"{codes.name}_scale", codes.expect("int8")).expect(*OUTPUTS)
    if marker.flag("convrot"):
        return _rotated(Entry(codes.name, "int8", codes.shape, codes), scale, marker)
    marker.integer("convrot_groupsize")  # which some writers give regardless
    return pool.scaled(codes.name, codes, "int8", scale)


def _w4a4(codes: Stored, marker: Settings, pool: Pool) -> Entry:
    rows, n_bytes = codes.expect("int8", "uint8", rank=2).shape
    if n_bytes % 4:
        raise codes.error(f"has rows of {2 * n_bytes} codes, where a multiple of 8 is expected")
    ones = Derived(np.ones, ((rows, 1), "float32"))
    options = {"bits": 4, "signed": True, "scale": ones, "group_size": 2 * n_bytes}
    words = codes.viewed("int32", (rows, n_bytes // 4))
    entry = Entry(codes.name, "packed_int", (rows, 2 * n_bytes), words, options)
    return _rotated(entry, pool.take(f"{codes.name}_scale", codes), marker)


def _w4a8(codes: Stored, marker: Settings, pool: Pool) -> Entry:
    entry = comfyui_w4a8.as_int8(codes, marker, pool)
    return _rotated(entry, pool.take(f"{codes.name}_s_channel", codes), marker)


def _rotated(entry: Entry, scale: Stored, marker: Settings) -> Entry:
    """The codes are rotated before they are scaled, which is exact."""
    marker.flag("convrot")  # which only int8 may do without
    grid, size = grid_of(entry.shape, scale), marker.integer("convrot_groupsize")
    if grid[-1:] != (1,):
        raise scale.error(f"has shape {scale.shape}, where one scale to a row is expected")
    if size not in (None, *ROTATIONS):
        raise marker.error("convrot_groupsize", "where a power of 4 up to 4096 is expected")
    row_scale = scale.expect(*OUTPUTS).viewed(shape=grid[:-1])
    return entry.with_options(rotation=size or 256, row_scale=row_scale)


def _mxfp8(codes: Stored, marker: Settings, pool: Pool) -> Entry:
    return tiled(codes.expect("float8_e4m3fn"), "mxfp8", pool.take(f"{codes.name}_scale", codes))


def _nvfp4(codes: Stored, marker: Settings, pool: Pool) -> Entry:
    if pool.method.startswith("modelopt"):
        raise codes.error(
            "has ComfyUI's marker and ModelOpt's config, which order its nibbles differently"
        )
    scale, factor = (pool.take(codes.name + end, codes) for end in ("_scale", "_scale_2"))
    entry = tiled(codes.expect(*FP4_BYTES), "nvfp4", scale)
    return entry.with_options(global_scale=factor, swap_pairs=True)


_FORMATS: dict[str, Callable[[Stored, Settings, Pool], Entry]] = {
    "float8_e4m3fn": _fp8,
    "float8_e5m2": _fp8,
    "int8_tensorwise": _int8,
    "convrot_w4a4": _w4a4,
    "asym_w4a8_int8": _w4a8,
    "w6a8_int8": _w4a8,
    "mxfp8": _mxfp8,
    "nvfp4": _nvfp4,
}
