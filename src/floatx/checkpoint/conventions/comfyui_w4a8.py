"""ComfyUI's int8 weights that are stored in 4 or 6 bits. Its kernels unpack them to int8 first:

    int8 = round(level[code] * s_rel), clamped to 127 either way

A row has two codes to a byte, low nibble first. At 6 bits the top two bits of each code follow,
four to a byte. The rounding is no scale's doing, so here too the int8 matrix is made in memory.
"""

import numpy as np

from floatx._base.arrays import Array
from floatx._base.dtypes import named
from floatx.checkpoint.files.config import Settings
from floatx.checkpoint.files.stored import Derived, Entry, Stored

from .pool import BYTES, Pool

_E4M3 = "float8_e4m3fn"
_BAND_VALUES = 1 << 16


def as_int8(codes: Stored, marker: Settings, pool: Pool) -> Entry:
    rows, n_bytes = codes.expect(*BYTES, rank=2).shape
    scale = pool.take(f"{codes.name}_s_rel", codes).expect(_E4M3, "uint8", rank=2).viewed(_E4M3)
    group_size = marker.integer("group_size") or 16
    cols = group_size * scale.shape[1]
    if len({rows, scale.shape[0]}) > 1 or cols < 1 or cols % 4 or 8 * n_bytes / cols not in (4, 6):
        raise codes.error(
            f"has shape {codes.shape}, which is neither 4 nor 6 bits a value for scales of shape "
            f"{scale.shape} and a group_size of {group_size}"
        )
    bits = 8 * n_bytes // cols
    codebook = pool.take_if_there(f"{codes.name}_codebook") if bits == 4 else None
    if codebook and codebook.expect("float32").shape != (16,):
        raise codebook.error(f"has shape {codebook.shape}, not (16,)")
    codes = codes.viewed("uint8")
    data = Derived(_unpacked, (codes, scale, codebook, bits))
    return Entry(codes.name, "int8", (rows, cols), codes, {"data": data})


def _unpacked(packed: Array, scale: Array, codebook: Array | None, bits: int) -> Array:
    levels = np.arange(1 << bits, dtype="f4") - (1 << bits - 1) if codebook is None else codebook
    every_scale = np.nan_to_num(np.arange(256, dtype="u1").view(named(_E4M3)).astype("f4"))
    with np.errstate(over="ignore"):
        table = np.rint(every_scale[:, None] * levels).clip(-127, 127).astype("i1")

    rows, cols = len(packed), 8 * packed.shape[1] // bits
    result, step = np.empty((rows, cols), "i1"), max(_BAND_VALUES // cols, 1)
    for band in (slice(start, start + step) for start in range(0, rows, step)):
        places = _fields(packed[band, : cols // 2], 4)
        if bits == 6:
            places |= _fields(packed[band, cols // 2 :], 2) << 4
        starts = scale[band].view("u1").astype("u2") << bits
        places |= starts.repeat(cols // scale.shape[1], axis=1)
        table.take(places, out=result[band], mode="clip")
    return result


def _fields(packed: Array, bits: int) -> Array:
    fields = [packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return np.stack(fields, axis=-1, dtype="u2").reshape(len(packed), -1)
