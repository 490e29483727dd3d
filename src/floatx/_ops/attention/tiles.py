"""Tokens packed in centred tiles, as a cache holds its keys or its values.

Each tile of each head is first scaled by a power of two, into a range that every format takes. Its
mean is then taken out, and its tokens are laid end to end in whole blocks.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from floatx import _cpu
from floatx._base.arrays import Array
from floatx._base.backend import Handle
from floatx._base.dtypes import OUTPUTS
from floatx._interop.arrays import contiguous, cuda, on_host
from floatx._interop.devices import gather, moved, namespace_of
from floatx._ops.quantize.verb import encode
from floatx._ops.set_rows.rows import row_arrays
from floatx._qarray.codebook import codebook_for
from floatx._qarray.qarray import QArray, values_of, wrap
from floatx._qarray.values import Values, floats, rebuild
from floatx._registry.formats import Traits, find_format

TILE = _cpu.TOKEN_TILE

_PEAK_BITS = 8  # a tile's greatest magnitude is scaled to just under 2^8
_LEAST_EXPONENT = -60  # a weight times such a factor is still a normal float32


class Tiles(NamedTuple):
    """They never change once they are made."""

    packed: QArray
    """`[..., rows, cols]`, where a row is as few tokens as make whole blocks."""
    centres: Array
    """float16 `[..., tiles, head_size + 1]`: each channel's mean, and the exponent of the scale."""

    @property
    def n_tiles(self) -> int:
        return self.centres.shape[-2]

    @property
    def nbytes(self) -> int:
        return self.packed.nbytes + self.centres.nbytes

    def handle(self) -> Handle:
        return values_of(self.packed).handle()

    def decoded(self) -> Array:
        """As float32 `[..., tokens, head_size]`."""
        *leading, n_tiles, width = self.centres.shape
        centres = self.centres.astype(np.float32)[..., None, :]
        tiles = values_of(self.packed).decoded().reshape(*leading, n_tiles, TILE, width - 1)
        factors = (centres[..., -1:].astype(np.int32) + 127 << 23).view(np.float32)
        with np.errstate(over="ignore", under="ignore"):
            tiles = (tiles + centres[..., :-1]) * factors
        return tiles.reshape(*leading, n_tiles * TILE, width - 1)

    def followed_by(self, later: "Tiles") -> "Tiles":
        concatenate = namespace_of(self.centres).concatenate
        return self._mapped(lambda *arrays: concatenate(arrays, axis=-2), later)

    def sliced(self, begin: int, end: int) -> "Tiles":
        """A copy of those tiles."""

        def cut(array: Array) -> Array:
            rows = array.shape[-2] // self.n_tiles
            return namespace_of(array).copy(array[..., begin * rows : end * rows, :])

        return self._mapped(cut)

    def selected(self, indices: Array) -> "Tiles":
        return self._mapped(lambda array: contiguous(gather(array, (indices,))))

    def moved_to(self, device: str) -> "Tiles":
        return Tiles(self.packed.to(device), moved(self.centres, device))

    def _mapped(self, change: Callable[..., Array], *others: "Tiles") -> "Tiles":
        """With `change` applied to each array that grows with the tokens, and to the others'."""
        first = values_of(self.packed)
        given = [row_arrays(values_of(tiles.packed)) for tiles in (self, *others)]
        arrays = {name: change(*(each[name] for each in given)) for name in given[0]}
        options = first.options() | arrays | {"shape": None}
        packed = rebuild(format=first.format, **options)
        return Tiles(wrap(packed), change(self.centres, *(tiles.centres for tiles in others)))


def check_format(format: Any, name: str, is_on_host: bool) -> Traits:
    found = find_format(format)
    if not (found.encodes_rows or found.name in OUTPUTS) or found.name == "float8_e8m0fnu":
        raise ValueError(f"{name} is {found.name}, in which floatx cannot encode a cache")
    if not (is_on_host or found.name in OUTPUTS or "cuda" in found.encodes_on):
        raise TypeError(f"{name} is {found.name}, which floatx encodes on the CPU only")
    if found.has_codebook:
        codebook_for(found, None)
    return found


def pack(tokens: Array, format: Traits, threads: int) -> Tiles:
    """Of finite floats `[..., tokens, head_size]`, in whole tiles."""
    *leading, n_tokens, size = tokens.shape
    shape = (*leading, n_tokens // TILE, TILE, size)
    if on_host(tokens):
        centres = _centre(tiles := floats(tokens).decoded(threads).reshape(shape))
    else:
        xp = namespace_of(tokens)
        tiles, centres = xp.empty(shape, np.float32), xp.empty((*shape[:-2], size + 1), np.float16)
        cuda().centre_tiles(floats(tokens).handle(), _PEAK_BITS, _LEAST_EXPONENT, tiles, centres)
    cols = math.lcm(size, format.block_values)
    rows = floats(tiles.reshape(*leading, n_tokens * size // cols, cols))
    return Tiles(wrap(_encoded(rows, format, threads)), centres)


def _centre(tiles: Array) -> Array:
    """In place. It returns `Tiles.centres`."""
    peaks = np.maximum(tiles.max(axis=(-2, -1)), -tiles.min(axis=(-2, -1)))[..., None]
    exponents = np.maximum(np.frexp(peaks)[1] - _PEAK_BITS, _LEAST_EXPONENT)
    with np.errstate(under="ignore"):
        tiles *= np.ldexp(np.float32(1), -exponents)[..., None]
        means = tiles.mean(axis=-2).astype(np.float16)
    tiles -= means.astype(np.float32)[..., None, :]
    return np.concatenate([means, exponents.astype(np.float16)], axis=-1)


def _encoded(rows: Values, format: Traits, threads: int) -> Values:
    """With no scale that spans rows."""
    if format.name in OUTPUTS:
        return floats(rows.decoded(threads, format.name))
    options: dict[str, Any] = {}
    if format.scales == "beside" and not format.scale_dtype:
        options["block"] = -1
    if format.name == "nvfp4":
        options["global_scale"] = 1.0
    return encode(rows, format, threads, False, options)
