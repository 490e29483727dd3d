"""Tensors made of others' rows: reordered, transposed or stacked, and read a band at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from floatx._base.arrays import Array, Shape
from floatx._base.dtypes import OUTPUTS, item_bytes
from floatx._ops.decode import get_rows
from floatx._qarray.qarray import QArray
from floatx._registry.formats import BY_GGUF_TYPE

from .files.stored import Entry, Stored
from .pieces import PIECE_VALUES, pieces

_BAND_ROWS = 128
"""Bands are multiples of this, so that none cuts through the block of a scale."""
_GGUF_FORMATS = frozenset(format.name for format in BY_GGUF_TYPE.values())


@dataclass(frozen=True)
class Change:
    """Makes one matrix or vector of another. This one changes nothing; its subclasses do."""

    def inverse(self) -> "Change":
        return self

    def shape(self, source: Shape) -> Shape:
        return source

    def keeps(self, format: str) -> bool:
        """Whether a source that `is_bare` gives rows in its own format, and not in float32."""
        return True

    def vector(self, values: Array) -> Array:
        return values

    def rows(self, matrix: QArray, rows: slice, as_stored: bool) -> QArray:
        return matrix[rows]


@dataclass(frozen=True)
class Regrouped(Change):
    """Wherever `outer` groups of `inner` runs of rows follow each other, the two swap places."""

    outer: int
    inner: int
    run: int = 1

    def inverse(self) -> Change:
        return Regrouped(self.inner, self.outer, self.run)

    def vector(self, values: Array) -> Array:
        return values.reshape(-1, self.outer, self.inner, self.run).swapaxes(1, 2).reshape(-1)

    def rows(self, matrix: QArray, rows: slice, as_stored: bool) -> QArray:
        order = self.vector(np.arange(len(matrix)))[rows]
        if as_stored:
            return QArray(matrix.data[order], matrix.format)
        return QArray(get_rows(matrix, order, threads=1), "float32")


@dataclass(frozen=True)
class Transposed(Change):
    """Of a matrix. Its bias stays as it is."""

    def shape(self, source: Shape) -> Shape:
        return source[::-1]

    def keeps(self, format: str) -> bool:
        return format in OUTPUTS

    def rows(self, matrix: QArray, rows: slice, as_stored: bool) -> QArray:
        if not as_stored:
            columns = [np.asarray(piece)[:, rows].T.copy() for piece in pieces(matrix)]
            return QArray(np.concatenate(columns, axis=1), "float32")
        columns_of = matrix.data.view(f"u{item_bytes(matrix.format)}")[:, rows]
        band = np.empty(columns_of.shape[::-1], columns_of.dtype)
        for start in range(0, len(columns_of), _BAND_ROWS):  # so few stay in the cache
            band[:, start : start + _BAND_ROWS] = columns_of[start : start + _BAND_ROWS].T
        return QArray(band.view(np.uint8), matrix.format)


@dataclass(frozen=True)
class Shifted(Change):
    """Of a vector."""

    addend: float

    def inverse(self) -> Change:
        return Shifted(-self.addend)

    def vector(self, values: Array) -> Array:
        return values + np.float32(self.addend)


@dataclass(frozen=True)
class Half(Change):
    """The first rows of a matrix, or its last. Nothing undoes that."""

    is_second: bool

    def shape(self, source: Shape) -> Shape:
        return (source[0] // 2, *source[1:])

    def rows(self, matrix: QArray, rows: slice, as_stored: bool) -> QArray:
        middle = len(matrix) // 2
        return (matrix[middle:] if self.is_second else matrix[:middle])[rows]


@dataclass(frozen=True)
class View:
    """It answers as an `Entry` does, but is never built whole: `bands` reads it. It pickles."""

    name: str
    shape: Shape
    sources: tuple[Entry, ...]
    """Their matrices, one after another, are this tensor's."""
    change: Change = Change()
    expert: int | None = None
    """The one matrix to take of a source that has several."""

    fault = None
    is_verbatim = False

    @property
    def format(self) -> str:
        """That of its sources. A vector, or a stack of several formats, is float32."""
        formats = {source.format for source in self.sources}
        return formats.pop() if len(formats) == 1 and len(self.shape) > 1 else "float32"

    @property
    def is_quantised(self) -> bool:
        return any(source.is_quantised for source in self.sources)

    @property
    def data(self) -> Stored:
        """For messages, whose positions are in the view and so go with its name."""
        return self.sources[0].data._replace(name=self.name)

    @property
    def parts(self) -> list[Stored]:
        return [part for source in self.sources for part in source.parts]

    def require_readable(self) -> None:
        for source in self.sources:
            source.require_readable()

    def require_sound(self, *keys: str) -> None:
        for source in self.sources:
            source.require_sound(*keys)

    def position(self, flat: int) -> list[int]:
        return [int(index) for index in np.unravel_index(flat, self.shape)]


Lazy: TypeAlias = Entry | View


class Band(NamedTuple):
    matrix: int
    first_row: int
    """Counted through all the matrices."""
    values: QArray


def is_bare(tensor: Lazy) -> bool:
    """Whether its bands are rows of its format, which GGUF has, with nothing beside them."""
    if isinstance(tensor, Entry):
        return tensor.format in _GGUF_FORMATS and set(tensor.options or ()) <= {"shape"}
    alike = all(is_bare(source) and source.format == tensor.format for source in tensor.sources)
    return len(tensor.shape) < 2 or (alike and tensor.change.keeps(tensor.format))


def bands(tensor: Lazy) -> Iterator[Band]:
    """All the values of a tensor of real numbers, in order. Tensors of one shape are cut at the
    same rows, and a vector is one band."""
    view = tensor if isinstance(tensor, View) else View(tensor.name, tensor.shape, (tensor,))
    if len(view.shape) < 2:
        values = np.asarray(view.sources[0].qarray())
        yield Band(0, 0, QArray(view.change.vector(values), "float32"))
        return
    *_, n_rows, n_cols = view.shape
    step = max(PIECE_VALUES // max(n_cols, 1) // _BAND_ROWS, 1) * _BAND_ROWS
    as_stored = is_bare(view)
    for number, matrix in enumerate(_matrices(view)):
        for start in range(0, n_rows, step):
            rows = view.change.rows(matrix, slice(start, start + step), as_stored)
            yield Band(number, number * n_rows + start, rows)


def in_pieces(tensor: Lazy) -> Iterator[QArray]:
    """As `bands`, but an entry is cut wherever it suits it, within a long row too."""
    if isinstance(tensor, View):
        return (band.values for band in bands(tensor))
    entries = tensor.matrices() if tensor.is_stack else [tensor]
    return (piece for entry in entries for piece in pieces(entry.qarray()))


def release(tensor: Lazy) -> None:
    """Lets go of the mapped pages of the files that it is read from."""
    for file in {part.file for part in tensor.parts}:
        file.release()


def _matrices(view: View) -> Iterator[QArray]:
    for source in view.sources:
        if view.expert is not None:
            yield source.qarray()[view.expert]
        elif math.prod(source.shape):
            for entry in source.matrices() if source.is_stack else [source]:
                whole = entry.qarray()
                yield from (whole[index] for index in np.ndindex(*whole.shape[:-2]))
