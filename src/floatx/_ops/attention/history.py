"""Where a cache's tokens are, and how they move from exact to packed.

    sinks | pages of packed tiles | tail

The sinks and the tail are exact, and share one array. The tail may begin with tokens that are
packed too: they are not attended to, but let `cropped` take the packing back.

Each step makes a new History, and writes to no memory that the old one has in use.
"""

import math
from typing import NamedTuple

import numpy as np

from floatx._base.arrays import Array
from floatx._base.backend import Context, Segment
from floatx._base.dtypes import dtype_name
from floatx._interop.arrays import contiguous
from floatx._interop.devices import backend_of, gather, moved, namespace_of
from floatx._ops.casts import cast
from floatx._qarray.values import floats
from floatx._registry.formats import Traits

from .tiles import TILE, Tiles, pack

_PAGE_TILES, _GPU_PAGE_TILES = 8, 512
_ROOM_STEP = 32  # tokens
_GREATEST_BFLOAT16 = 255 * 2.0**120


def page_tiles(is_on_host: bool, window: int | None) -> int:
    """A page is copied as it grows, and freed whole. On a GPU each also costs launches."""
    if is_on_host:
        return _PAGE_TILES
    return min(max(-(-(window or 2**62) // TILE), _PAGE_TILES), _GPU_PAGE_TILES)


class Policy(NamedTuple):
    formats: tuple[Traits, Traits]
    """Of the keys, and of the values."""
    sinks: int
    recent: int
    window: int | None
    page_tiles: int

    def tiles_before(self, position: int) -> int:
        return max(position - self.sinks, 0) // TILE

    def start_of(self, tile: int) -> int:
        return self.sinks + tile * TILE


class History(NamedTuple):
    policy: Policy
    exact: Array
    """`[2, ..., room, head_size]`: keys, then values."""
    length: int = 0
    n_tiles: int = 0
    """That have been packed."""
    tail_tile: int = 0
    """With which the tail begins."""
    pages: tuple[tuple[Tiles, Tiles], ...] = ()
    first_page: int = 0
    """Those before it have left the window, and are gone."""

    @property
    def nbytes(self) -> int:
        return self.exact.nbytes + sum(tiles.nbytes for page in self.pages for tiles in page)

    def slot(self, position: int) -> int:
        """Where a position of the tail is in `exact`."""
        return position - self.tail_tile * TILE

    def holds_window_of(self, n_tokens: int) -> bool:
        """Whether a query that ends a context of so many tokens finds all that it sees."""
        first = self.policy.start_of(self.first_page * self.policy.page_tiles)
        return not self.first_page or n_tokens - (self.policy.window or 0) >= first

    def moved_to(self, device: str) -> "History":
        pages = tuple((k.moved_to(device), v.moved_to(device)) for k, v in self.pages)
        return self._replace(exact=moved(self.exact, device), pages=pages)

    # ---- Reading ----

    def context(self) -> Context:
        policy, format = self.policy, dtype_name(self.exact.dtype)
        matrix = backend_of(self.exact).matrix
        keys, values = matrix(self.exact[0], format), matrix(self.exact[1], format)
        tail = policy.start_of(self.n_tiles) if self.n_tiles else 0
        segments = [Segment(keys, values, 0, policy.sinks)] if self.n_tiles else []
        for number, (k, v) in enumerate(self.pages, self.first_page):
            position, n = policy.start_of(number * policy.page_tiles), k.n_tiles * TILE
            segments.append(Segment(k.handle(), v.handle(), position, n, 0, k.centres, v.centres))
        segments.append(Segment(keys, values, tail, self.length - tail, self.slot(tail)))
        _, *leading, _, size = self.exact.shape
        window = min(policy.window or self.length, self.length)
        return Context(segments, math.prod(leading), self.length, size, window)

    def decoded(self, side: int) -> Array:
        """As float32: the keys for 0 and the values for 1, as far back as the window goes."""
        exact = floats(self.exact[side, ..., : self.slot(self.length), :]).decoded()
        parts = [
            exact[..., : self.policy.sinks, :],
            *(page[side].decoded() for page in self.pages),
            exact[..., self.slot(self.policy.start_of(self.n_tiles)) :, :],
        ]
        return namespace_of(exact).concatenate(parts, axis=-2)[..., -(self.policy.window or 0) :, :]

    # ---- Growing ----

    def with_room(self, n: int, dtype: np.dtype[np.generic]) -> "History":
        """For n more tokens. The exact ones keep their dtype while all have the same."""
        used, exact = self.slot(self.length), self.exact
        if used and dtype != exact.dtype:
            dtype = np.dtype(np.float32)
        if used + n <= exact.shape[-2] and dtype == exact.dtype:
            return self
        return self.with_exact([exact[..., :used, :]], n, dtype)

    def settled(self, length: int, threads: int) -> "History":
        """Takes in the tokens that have been written to the room, up to that length."""
        policy, grown = self.policy, self._replace(length=length)
        if length < policy.start_of(self.tail_tile + 1) + policy.recent:
            return grown
        n_tiles = policy.tiles_before(length - policy.recent)
        while grown.n_tiles < n_tiles:
            grown = grown.with_more_tiles(n_tiles, threads)
        tail_tile = policy.tiles_before(length - policy.recent - min(policy.recent, TILE))
        if tail_tile <= self.tail_tile:
            return grown
        tail = self.exact[..., self.slot(policy.start_of(tail_tile)) : self.slot(length), :]
        return grown.with_tail(tail_tile, tail)

    def within_window(self) -> "History":
        """Without the pages that no later query sees, even after a crop of the recent tokens."""
        policy = self.policy
        if policy.window is None:
            return self
        seen = policy.tiles_before(self.length - policy.window - policy.recent)
        n_gone = max(min(seen, self.tail_tile) // self.policy.page_tiles - self.first_page, 0)
        return self._replace(pages=self.pages[n_gone:], first_page=self.first_page + n_gone)

    def with_more_tiles(self, n_tiles: int, threads: int) -> "History":
        """Up to so many in all, or to the end of a page."""
        policy, pages, n_open = self.policy, self.pages, self.n_tiles % self.policy.page_tiles
        n_tiles = min(n_tiles, self.n_tiles - n_open + self.policy.page_tiles)
        begin, end = (self.slot(policy.start_of(tile)) for tile in (self.n_tiles, n_tiles))
        sides = zip(self.exact[..., begin:end, :], policy.formats, strict=True)
        keys, values = (pack(tokens, format, threads) for tokens, format in sides)
        if n_open:
            keys, values = pages[-1][0].followed_by(keys), pages[-1][1].followed_by(values)
            pages = pages[:-1]
        return self._replace(n_tiles=n_tiles, pages=(*pages, (keys, values)))

    def with_tail(self, tail_tile: int, tail: Array) -> "History":
        sinks = self.exact[..., : min(self.policy.sinks, self.length), :]
        return self._replace(tail_tile=tail_tile).with_exact([sinks, tail], 0, self.exact.dtype)

    def with_exact(self, parts: list[Array], n_more: int, dtype: np.dtype[np.generic]) -> "History":
        used, (*leading, _, size) = sum(part.shape[-2] for part in parts), self.exact.shape
        xp, room, first = (
            namespace_of(self.exact),
            -(-(used + n_more) // _ROOM_STEP) * _ROOM_STEP,
            0,
        )
        exact = xp.empty((*leading, room, size), dtype)
        for part in parts:
            slots = exact[..., first : (first := first + part.shape[-2]), :]
            if part.size:
                xp.copyto(slots, part if part.dtype == dtype else cast(part, dtype))
        return self._replace(exact=exact)

    # ---- Cutting ----

    def cropped(self, length: int) -> "History":
        policy = self.policy
        tail_tile = min(self.tail_tile, policy.tiles_before(length))
        if tail_tile == self.tail_tile:
            tail = self.exact[..., policy.sinks : self.slot(length), :]
        else:
            tail = self._unpacked(tail_tile, length - policy.start_of(tail_tile))
        n_tiles = max(min(policy.tiles_before(length - policy.recent), self.n_tiles), tail_tile)
        n_whole, n_open = divmod(
            n_tiles - self.first_page * self.policy.page_tiles, self.policy.page_tiles
        )
        pages = self.pages[:n_whole]
        if n_open:
            keys, values = page = self.pages[n_whole]
            if n_open < keys.n_tiles:
                page = keys.sliced(0, n_open), values.sliced(0, n_open)
            pages += (page,)
        return self._replace(length=length, n_tiles=n_tiles, pages=pages).with_tail(tail_tile, tail)

    def _unpacked(self, tile: int, n: int) -> Array:
        """The first n tokens of a tile, kept from overflowing the dtype of the exact ones."""
        number, tile = divmod(tile, self.policy.page_tiles)
        page = self.pages[number - self.first_page]
        tokens = namespace_of(self.exact).concatenate(
            [tiles.sliced(tile, tile + 1).decoded()[None] for tiles in page], axis=0
        )
        most = 65504 if self.exact.dtype == np.float16 else _GREATEST_BFLOAT16
        return tokens[..., : max(n, 0), :].clip(-most, most)

    def selected(self, indices: Array) -> "History":
        pages = tuple((k.selected(indices), v.selected(indices)) for k, v in self.pages)
        return self._replace(
            exact=contiguous(gather(self.exact, (slice(None), indices))), pages=pages
        )
