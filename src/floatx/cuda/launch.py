"""Compiles a kernel when it is first needed, and launches it on the current stream.

Each .cu file has one kernel, of the file's name. It is compiled for the very case at hand: formats,
alignments and options reach it as JIT_ constants, and all other branches fold away.
"""

import ctypes
import functools
import hashlib
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import cupy
import numpy as np

from floatx._base.arrays import Array
from floatx._base.backend import Fault
from floatx._registry import table

WARP = 32
BLOCK = 4 * WARP  # as in warp.cuh
TILE = 1024  # as in tile.cuh

_clean_places: dict[int, list[Array]] = {}
"""For faults, by device. One that was not written serves again, which spares a launch."""

_SOURCES = Path(__file__).parent
_INCLUDE = Path(table.__file__).parents[1] / "include"  # the build puts it in the package


def launch(name: str, n_threads: int, *arguments: Any, **constants: int) -> None:
    """Among the arguments, an int arrives with 64 bits, and None as a null pointer."""
    if n_threads:
        _kernel(name, **constants)((ceil_div(n_threads, BLOCK),), (BLOCK,), arguments)


@contextmanager
def faults(check: bool = True) -> Iterator[Array | None]:
    """A place for the kernels within to report a fault. To `check`, it then synchronises."""
    if not check:
        yield None
        return
    clean = _clean_places.setdefault(cupy.cuda.Device().id, [])
    try:
        place = clean.pop()
    except IndexError:
        place = cupy.full(1, -1, np.int64)  # the largest number, taken as unsigned
    yield place
    if (position := place.item()) >= 0:
        raise Fault(position)
    clean.append(place)


def launch_checked(
    check: bool, name: str, n_threads: int, *arguments: Any, **constants: int
) -> None:
    """For a kernel whose last argument is a place for a fault."""
    with faults(check) as place:
        launch(name, n_threads, *arguments, place, **constants)


def by_value(structure: ctypes.Structure) -> Array:
    """As an argument: CuPy copies a NumPy array of one item."""
    return np.frombuffer(bytes(structure), f"V{ctypes.sizeof(structure)}")


@functools.cache
def _kernel(name: str, **constants: int) -> Any:
    (source,) = _SOURCES.glob(f"ops/*/{name}.cu")
    return compiled(source.read_text("utf-8"), **constants).get_function(name)


def compiled(code: str, **constants: int) -> Any:
    """A module that can include floatx's headers."""
    options = (
        f"-I{_SOURCES}",
        f"-I{_INCLUDE}",
        f"-DFX_HEADERS_{_headers_digest()}",  # CuPy's cache does not look at included files
        "--fmad=false",
        *(f"-DJIT_{key.upper()}={int(value)}" for key, value in constants.items()),
    )
    return cupy.RawModule(code=code, options=options)


@functools.cache
def _headers_digest() -> str:
    headers = sorted([*_SOURCES.rglob("*.cuh"), *_INCLUDE.rglob("*.h")])
    return hashlib.sha256(b"".join(path.read_bytes() for path in headers)).hexdigest()[:16]


def address(array: Any) -> int:
    """0 for None."""
    return 0 if array is None else array.data.ptr


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def lanes_for(cols: int, values_per_lane: int) -> int:
    """How many threads share a row, or a tile of it: a power of two, and at most a warp."""
    return min(1 << (ceil_div(cols, values_per_lane) - 1).bit_length(), WARP)


def row_alignment(array: Array, row_bytes: int, most: int) -> int:
    """The largest power of two, up to `most`, at which each row of a contiguous array begins."""
    return math.gcd(address(array), row_bytes, most)
