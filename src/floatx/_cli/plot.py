"""What plots share, and that of a comparison: kinds of tensor in rows, and layers in columns."""

from __future__ import annotations

import importlib.util
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from .text import counted

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from floatx.checkpoint.judge.comparison import Comparison, Difference, Kind

Cells = dict[tuple[int, int], float]
"""Percentages, by row and layer."""

_SUFFIXES = (".png", ".svg", ".pdf")
_KINDS, _LAYER_TICKS = 40, 32
_LABEL_CHARACTERS, _TITLE_CHARACTERS = 50, 100
_TITLES = {"relative_error": "Relative RMS error", "weighted_error": "Weighted by importance"}
_INFINITE = "magenta"


def check(path: Path) -> None:
    """Before the work, which may take an hour."""
    if not importlib.util.find_spec("matplotlib"):
        raise ImportError("--plot needs Matplotlib; install floatx[plot]")
    if path.suffix.lower() not in _SUFFIXES:
        raise ValueError(f"the plot's name, {path}, must end in one of {', '.join(_SUFFIXES)}")
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise OSError(f"the plot cannot go in {path.parent}: it is not a folder open to writing")
    if path.is_dir():
        raise OSError(f"the plot cannot replace {path}, which is a folder")


def draw(result: Comparison, path: Path, a: str, b: str, imatrix: str | None) -> None:
    names = {"Error of": b, "against": a} | ({"with the importance of": imatrix} if imatrix else {})
    save(path, lambda: _figure(result, heading(names)))


def save(path: Path, figure: Callable[[], Figure]) -> None:
    from matplotlib import style

    from floatx.checkpoint.files.publishing import replacing

    # The user's own style may send every name through TeX.
    with style.context("default"), replacing(path) as file:
        figure().savefig(file, format=path.suffix[1:].lower(), dpi=120)


def heading(names: dict[str, str]) -> list[str]:
    """A line for each name, after its role."""
    return [f"{role} {label(name, _TITLE_CHARACTERS)}" for role, name in names.items()]


def label(name: str, most: int = _LABEL_CHARACTERS) -> str:
    """With escapes, not boxes, for what the font lacks."""
    from matplotlib.font_manager import FontProperties, findfont, get_font

    glyphs = get_font(findfont(FontProperties())).get_charmap()
    shown = "".join(c if c.isprintable() and ord(c) in glyphs else ascii(c)[1:-1] for c in name)
    return shown if len(shown) <= most else f"…{shown[1 - most :]}"


def _figure(result: Comparison, title: list[str]) -> Figure:
    from matplotlib.figure import Figure

    differing = [kind for kind in result.kinds if kind.relative_error]
    kinds = (differing or result.kinds)[:_KINDS]
    measures = [measure for measure in _TITLES if getattr(result, measure) is not None]
    height = len(measures) * (0.28 * max(len(kinds), 4) + 1.2) + 0.25 * len(title) + 0.4
    figure = Figure(figsize=(12, height), layout="constrained")
    figure.suptitle("\n".join(title), parse_math=False, fontsize=11)
    cells = {measure: _cells(result.tensors, kinds, measure) for measure in measures}
    top = _top([percent for some in cells.values() for percent in some.values()])
    panels = figure.subfigures(len(measures), squeeze=False).flat
    for panel, measure in zip(panels, measures, strict=True):
        panel.suptitle(f"{_TITLES[measure]}: {100 * getattr(result, measure):.3g} % over all")
        if cells[measure]:
            bars, layers = panel.subplots(1, 2, sharey=True, width_ratios=(1, 4))
            _by_layer(layers, cells[measure], len(kinds), top)
        else:
            bars = panel.subplots()
        _by_kind(bars, kinds, measure)
    if n_hidden := len(result.kinds) - len(kinds):
        error = "no" if len(kinds) >= len(differing) else "less"
        figure.supxlabel(f"Not shown: {counted(n_hidden, 'kind')} with {error} error", fontsize=8)
    return figure


def _cells(tensors: Sequence[Difference], kinds: Sequence[Kind], measure: str) -> Cells:
    """A layer's experts share a cell, which shows the worst."""
    rows, cells = {kind.name: row for row, kind in enumerate(kinds)}, Cells()
    for tensor in tensors:
        error = getattr(tensor, measure)
        if tensor.kind in rows and tensor.layer is not None and error is not None:
            cell = rows[tensor.kind], tensor.layer
            cells[cell] = max(cells.get(cell, 0), 100 * error)
    return cells


def _top(errors: Sequence[float]) -> float:
    return max(filter(math.isfinite, errors), default=0) or 1


def _by_kind(axes: Axes, kinds: Sequence[Kind], measure: str) -> None:
    errors = [getattr(kind, measure) for kind in kinds]
    percents = [100 * (error or 0) for error in errors]
    top = _top(percents)
    colours = [_INFINITE if percent == math.inf else "slategrey" for percent in percents]
    drawn = axes.barh(range(len(errors)), [min(p, top) for p in percents], color=colours)
    labels = ["no importance" if e is None else f"{100 * e:.3g}" for e in errors]
    axes.bar_label(drawn, labels, padding=3, fontsize=8)
    names = [label(kind.name) for kind in kinds]
    axes.set_yticks(range(len(kinds)), names, fontsize=9, parse_math=False)
    axes.set(xlabel="all layers, %", xlim=(0, 1.35 * top), ylim=(len(kinds) - 0.5, -0.5))


def _by_layer(axes: Axes, cells: Cells, n_rows: int, top: float) -> None:
    from matplotlib import colormaps

    columns = {layer: i for i, layer in enumerate(sorted({layer for _, layer in cells}))}
    grid = np.full((n_rows, len(columns)), np.nan)
    for (row, layer), percent in cells.items():
        grid[row, columns[layer]] = min(percent, 2 * top)
    colours = colormaps["viridis"].with_extremes(over=_INFINITE)
    image = axes.imshow(grid, colours, vmin=0, vmax=top, aspect="auto", interpolation="nearest")
    step = math.ceil(len(columns) / _LAYER_TICKS)
    axes.set_xticks([*columns.values()][::step], map(str, [*columns][::step]), fontsize=8)
    axes.set_xlabel("layer")
    axes.tick_params(left=False)
    extend = "max" if math.inf in cells.values() else "neither"
    axes.figure.colorbar(image, ax=axes, label="%", extend=extend, pad=0.01)
