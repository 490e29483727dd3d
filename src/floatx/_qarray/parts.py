"""Values that lie in another library's arrays, where a row is not a run of bytes."""

import math
import operator
from dataclasses import dataclass, replace
from typing import Any

from floatx._base.arrays import Array, Shape
from floatx._base.layout import Axis, Layout
from floatx._interop.arrays import as_array, contiguous
from floatx._interop.devices import beside

from .arrangements import ARRANGEMENTS, number
from .storage import check_shape


@dataclass(frozen=True)
class Parts:
    """Every view keeps the stored arrays whole, and notes which of their rows it shows."""

    given: dict[str, Any]
    """What is stored besides the data."""
    shape: Shape
    """The decoded shape of the whole."""
    whole: Layout
    """Without axes."""
    by_columns: bool
    """Whether a code's neighbours in memory are those of the neighbouring rows."""
    order: Array | None
    """The column that each place of a stored row holds, if they are sorted by group."""
    first: int
    """The number of the view's first row."""
    steps: tuple[int, ...]
    """In rows, for each of the view's axes but the last."""

    def arrays(self) -> list[Array]:
        return [part for part in self.given.values() if hasattr(part, "dtype")]

    def options(self, shape: Shape) -> dict[str, Any]:
        view = (self.first, tuple(zip(shape, self.steps, strict=False)))
        return {"shape": self.shape, "view": view, **self.given}

    def select(self, axis: int, positions: range) -> "Parts":
        steps = list(self.steps)
        first = self.first + (positions.start * steps[axis] if positions else 0)
        steps[axis] *= positions.step if len(positions) > 1 else 1
        return replace(self, first=first, steps=tuple(steps))

    def squeeze(self, axis: int) -> "Parts":
        return replace(self, steps=self.steps[:axis] + self.steps[axis + 1 :])

    def layout(self, shape: Shape, as_stored: bool) -> Layout:
        """Of the view, which has that shape."""
        layout = self.whole._replace(
            axes=tuple(Axis(n, 0, 1, step) for n, step in zip(shape, self.steps, strict=False)),
            first_row=self.first,
            height=self.shape[-2] if len(self.shape) > 1 else 1,
            in_bands=self.by_columns and self.steps[-1:] == (1,) and shape[-2] > 1,
        )
        if as_stored and self.order is not None and layout.packing:
            in_order = layout.packing._replace(groups=None, places=None)
            return layout._replace(packing=in_order, run=self.given["group_size"])
        return layout


def check_parts(
    data: Any, format: str, *, shape: Any, view: Any = None, **given: Any
) -> tuple[Parts, Shape]:
    """Also gives the shape of the view.

    Args:
        shape: The decoded shape of the whole.
        view: The number of a view's first row, and the size and step in rows of each of its axes.
    """
    shape, array = check_shape(shape), contiguous(as_array(data, "data"))
    if not shape:
        raise ValueError("shape must have an axis")
    given = {
        name: contiguous(beside(array, as_array(part, name), name))
        if hasattr(part, "dtype")
        else part
        for name, part in given.items()
        if part is not None
    }
    arrangement = ARRANGEMENTS[format](array, shape, **given)

    *leading, cols = shape
    axes = [(size, math.prod(leading[a + 1 :])) for a, size in enumerate(leading)]
    first, axes = (0, axes) if view is None else _check_view(view, math.prod(leading))
    parts = Parts(given, shape, *arrangement, first, tuple(step for _, step in axes))
    return parts, (*(size for size, _ in axes), cols)


def _check_view(view: Any, n_rows: int) -> tuple[int, list[tuple[int, int]]]:
    first, pairs = view
    first = number(first, "the first row of a view", range(max(n_rows, 1)))
    axes = [(number(size, "a size", range(2**62)), operator.index(step)) for size, step in pairs]
    reaches = [(size - 1) * step for size, step in axes]
    lowest, highest = (first + sum(pick(0, reach) for reach in reaches) for pick in (min, max))
    is_empty = not all(size for size, _ in axes)
    count = math.prod(size for size, _ in axes)
    if not is_empty and (lowest < 0 or highest >= n_rows or count > n_rows):
        raise ValueError(f"the view {view} does not lie within {n_rows} rows")
    return first, [(size, step if size > 1 and not is_empty else 1) for size, step in axes]
