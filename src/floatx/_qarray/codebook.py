"""The codebooks of the trellis formats."""

import functools
import os
from typing import Any

import numpy as np

from floatx._base.arrays import Array
from floatx._base.dtypes import FLOATS, dtype_name
from floatx._interop.arrays import as_array
from floatx._interop.devices import device_of, moved, namespace_of
from floatx._registry.formats import Traits, find_format

GROUP = 128
SURVIVORS = 64

# Useful levels are below 1. This keeps every sum of their squares finite.
_LARGEST_LEVEL = 1e6


class Codebook:
    """The level of each trellis state. It is immutable, and equal to any with the same levels.

    Args:
        levels: 512 floats for the 3-bit formats or 256 for the 2-bit ones, rounded to float32. They
            stand for the entries of unit vectors, so their spread is about 1 / sqrt(128).
    """

    __module__ = "floatx.tcq"
    __slots__ = ("_bytes", "_copies", "_levels")

    def __init__(self, levels: Any) -> None:
        array = moved(as_array(levels, "levels"), "cpu")
        if dtype_name(array.dtype) not in FLOATS:
            raise TypeError(f"a codebook's levels must be floats, not {array.dtype}")
        if array.shape not in ((SURVIVORS << 3,), (SURVIVORS << 2,)):
            raise ValueError(
                f"a codebook has 512 levels (3 bits) or 256 (2 bits), not shape {array.shape}"
            )
        usable = np.abs(array.astype(np.float64)) <= _LARGEST_LEVEL
        if not usable.all():
            first = int(usable.argmin())
            raise ValueError(
                f"levels[{first}] is {array[first]}; a level must be finite and at most "
                f"{_LARGEST_LEVEL:g} in size"
            )
        self._bytes = array.astype("<f4").tobytes()
        self._levels = np.frombuffer(self._bytes, "<f4")
        self._copies: dict[str, Array] = {}

    @property
    def levels(self) -> Array:
        """A read-only float32 array."""
        return self._levels.view()

    @property
    def bits(self) -> int:
        """New bits per value: 3 or 2."""
        return (self._levels.size // SURVIVORS).bit_length() - 1

    @property
    def fingerprint(self) -> str:
        """The SHA-256 of the levels as little-endian float32, in hexadecimal."""
        import hashlib

        return hashlib.sha256(self._bytes).hexdigest()

    def __eq__(self, other: object) -> bool:
        return self._bytes == other._bytes if isinstance(other, Codebook) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._bytes)

    def __repr__(self) -> str:
        return f"<Codebook of {self.bits} bits, {self.fingerprint[:12]}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Codebook, (self._levels,)


def levels_beside(codebook: Codebook, data: Array) -> Array:
    """The levels, on the same device as `data`."""
    device = device_of(data)
    if device not in codebook._copies:
        codebook._copies.setdefault(device, moved(codebook.levels, device))
    return codebook._copies[device]


def decoding_tables(codebook: Codebook, data: Array) -> tuple[Array, ...]:
    """`Layout.side` for decoding `data`; see include/floatx/formats/trellis.h."""
    if namespace_of(data) is not np:
        return (levels_beside(codebook, data),)
    levels = codebook.levels
    if "pairs" not in codebook._copies:
        bits = np.arange(levels.size << codebook.bits)
        pairs = levels[np.stack([bits % levels.size, bits >> codebook.bits], 1)]
        codebook._copies.setdefault("pairs", pairs)
    return levels, codebook._copies["pairs"]


def default_codebook(format: Any) -> Codebook:
    """floatx's own codebook for "tcq3" or "tcq2". It is the same in every release."""
    return codebook_for(trellis_format(format), None)


def trellis_format(format: Any) -> Traits:
    found = find_format(format)
    if not found.has_codebook:
        raise ValueError(f"{found.name} is not a trellis format, such as tcq3 or tcq2")
    return found


def codebook_for(format: Traits, given: Any) -> Codebook:
    """Checks a `codebook` argument: a Codebook, its levels, or None for the default."""
    if given is None:
        if format.name != format.kernel:
            raise ValueError(
                f"{format.name} needs codebook=: its data decodes to noise with any levels but "
                f"those that encoded it. {format.kernel} is the same layout with floatx's levels"
            )
        return _shipped(format.name)
    codebook = given if isinstance(given, Codebook) else Codebook(given)
    if codebook.bits != int(format.bits):
        raise ValueError(
            f"{format.name} needs a codebook of {SURVIVORS << int(format.bits)} levels, "
            f"not {codebook.levels.size}"
        )
    return codebook


@functools.cache
def _shipped(name: str) -> Codebook:
    path = os.path.join(os.path.dirname(__file__), "codebooks", f"{name}.f32")
    return Codebook(np.fromfile(path, "<f4"))
