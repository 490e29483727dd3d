"""The verb that measures how far one checkpoint is from another."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from floatx._base.arrays import Array
from floatx._interop.runtime import thread_count
from floatx.checkpoint.contents import read_contents
from floatx.checkpoint.files.imatrix import Imatrix, Importance
from floatx.checkpoint.files.imatrix import read as read_imatrix
from floatx.checkpoint.files.stored import Entry
from floatx.checkpoint.meter import Meter, Squares, root
from floatx.checkpoint.views import Lazy, bands

from .comparison import Comparison, Difference, Kind
from .layers import folded, kind_of
from .matching import Matching, is_real, match

_UNWEIGHTED = (
    "unweighted error can rank files wrongly: a file made with importance gives up some of it to "
    "be nearer where that matters. Weigh it with --imatrix, or judge by KL divergence"
)
_WEIGHTED = (
    "weighted error favours a file that was made with this importance matrix, and does not tell "
    "how much each tensor matters. KL divergence on other text is the final judge"
)
_LEAST_WEIGHT = 1e-30
"""Above 0, so that an infinite error stays one."""


class _Measured(NamedTuple):
    name: str
    pair: tuple[Lazy, Lazy]
    squares: Squares
    weighted_error: float | None

    @property
    def size(self) -> int:
        return math.prod(self.pair[0].shape)

    def difference(self) -> Difference:
        (a, b), squares = self.pair, self.squares
        errors = (squares.relative_error, root(squares.errors, self.size), squares.largest)
        return Difference(self.name, a.shape, (a.format, b.format), *errors, self.weighted_error)


def compare(
    a: str | os.PathLike[str],
    b: str | os.PathLike[str],
    *,
    imatrix: str | os.PathLike[str] | None = None,
    allow_unscaled: bool = False,
    threads: int | None = None,
    progress: Callable[[int, int], object] | None = None,
) -> Comparison:
    """Measures how far each tensor of checkpoint `b` is from the same one in `a`.

    Tensors are matched by name, and a GGUF model's with those of its Hugging Face original. Equal
    infinities, and two NaNs, agree. Any other value that is not finite is infinitely wrong.

    Unweighted error can rank files wrongly, since a file made with importance gives up some of it
    to be nearer where that matters.

    Args:
        a: The reference: anything that `load` takes.
        b: The checkpoint to judge.
        imatrix: A file of llama.cpp's importance for each column, to weigh the errors with too.
        allow_unscaled: As in `load`.
        threads: The most threads that decode; by default `cpu_info().threads`.
        progress: Called now and then with the values done and the values in all.
    """
    thread_count(threads)
    if not (progress is None or callable(progress)):
        raise TypeError(f"progress must be a function, not {type(progress).__name__}")
    matrix = None if imatrix is None else read_imatrix(imatrix)
    first, second = (read_contents(path, allow_unscaled=allow_unscaled) for path in (a, b))
    matching = match(first, second, matrix.weights if matrix else ())
    if not matching.pairs:
        example = "".join(f": {name!r} {why}" for name, why in [*matching.unmatched.items()][:1])
        raise ValueError(f"{a} and {b} have no tensor in common{example}")

    importance = _importance(matrix, matching) if matrix else {}
    measured, done = [], 0
    total = sum(math.prod(tensor.shape) for tensor, _ in matching.pairs.values())
    for one in _measure(matching, importance, Meter(threads)):
        measured.append(one)
        done += one.size
        if progress:
            progress(done, total)

    tensors = [one.difference() for one in measured]
    kinds = [
        Kind(kind_of(group[0].name), len(group), *_errors(group)) for group in folded(measured)
    ]
    return Comparison(
        tuple(sorted(tensors, key=_worst_first)),
        tuple(sorted(kinds, key=_worst_first)),
        *_errors(measured),
        matching.unmatched,
        (*matching.notes, *_notes(measured, bool(importance))),
    )


def _importance(matrix: Imatrix, matching: Matching) -> dict[str, Importance]:
    """Checked before the comparison, which may take an hour."""
    found = {}
    for name, (a, b) in matching.pairs.items():
        is_matrix = len(a.shape) > 1 and all(a.shape) and is_real(a) and is_real(b)
        if is_matrix and name in matrix.weights:
            found[name] = matrix.weights[name]
            found[name].check(a.shape)
    if not found:
        raise ValueError(f"{matrix.file.path} names none of the matrices that are compared")
    return found


def _measure(
    matching: Matching, importance: dict[str, Importance], meter: Meter
) -> Iterator[_Measured]:
    for name, (a, b) in matching.pairs.items():
        squares = weighted = Squares()
        if isinstance(a, Entry) and isinstance(b, Entry) and name not in importance:
            squares = meter.measure(a.build(), b.build())
        else:
            for x, y in zip(bands(a), bands(b), strict=True):
                squares = squares.joined(meter.measure(x.values, y.values))
                if name in importance:
                    weights = _weights(importance[name].of(x.matrix, a.shape[-1]))
                    weighted = weighted.joined(meter.measure(x.values, y.values, weights))
        for file in {part.file for part in a.parts + b.parts}:
            file.release()
        error = weighted.relative_error if name in importance else None
        yield _Measured(name, (a, b), squares, error)


def _weights(importance: Array) -> Array:
    """With a mean of 1, so that each expert counts alike, however large its inputs."""
    mean = importance.mean(dtype=np.float64)
    weights = importance / mean if mean else np.ones_like(importance)
    return np.maximum(weights, _LEAST_WEIGHT).astype(np.float32)


def _errors(group: Sequence[_Measured]) -> tuple[float, float | None]:
    relative = Squares().joined(*(one.squares for one in group)).relative_error
    weighed = [(one.size, e) for one in group if (e := one.weighted_error) is not None]
    if not weighed:
        return relative, None
    return relative, root(sum(n * e * e for n, e in weighed), sum(n for n, _ in weighed))


def _worst_first(one: Difference | Kind) -> tuple[float, str]:
    return -(one.relative_error if one.weighted_error is None else one.weighted_error), one.name


def _notes(measured: list[_Measured], is_weighted: bool) -> Iterator[str]:
    differing = [one for one in measured if one.squares.largest]
    if any(one.pair[0].is_quantised for one in differing):
        yield "A is quantised itself, so these are not the errors against the original"
    if is_weighted and (bare := [one.name for one in differing if one.weighted_error is None]):
        more = f" and {len(bare) - 1} more" if bare[1:] else ""
        yield f"the weighted error leaves out {bare[0]}{more}, for lack of importance"
    if differing:
        yield _WEIGHTED if is_weighted else _UNWEIGHTED
