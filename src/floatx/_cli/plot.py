"""The picture of a comparison."""

from __future__ import annotations

import importlib.util
import math
import os
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from floatx.checkpoint.compare import Comparison

_SUFFIXES = (".png", ".svg", ".pdf")
_PLOTTED = 40
_LABEL_CHARACTERS = 70


def check(path: Path) -> None:
    """Before the comparison, which may take an hour."""
    if not importlib.util.find_spec("matplotlib"):
        raise ImportError("--plot needs Matplotlib; install floatx[plot]")
    if path.suffix.lower() not in _SUFFIXES:
        raise ValueError(f"the plot's name, {path}, must end in one of {', '.join(_SUFFIXES)}")
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise OSError(f"the plot cannot go in {path.parent}: it is not a folder open to writing")


def draw(result: Comparison, path: Path) -> None:
    from matplotlib import style

    from floatx.checkpoint.files.publishing import replacing

    # The user's own style may send every name through TeX.
    with style.context("default"), replacing(path) as file:
        _figure(result).savefig(file, format=path.suffix[1:].lower(), dpi=120)


def _label(name: str) -> str:
    """With escapes, not boxes, for what the font lacks."""
    from matplotlib.font_manager import FontProperties, findfont, get_font

    glyphs = get_font(findfont(FontProperties())).get_charmap()
    shown = (c if c.isprintable() and ord(c) in glyphs else ascii(c)[1:-1] for c in name)
    return "".join(shown)[-_LABEL_CHARACTERS:]


def _figure(result: Comparison) -> Figure:
    from matplotlib.figure import Figure

    finite = [100 * t.relative_error for t in result.tensors if math.isfinite(t.relative_error)]
    worst, top = result.tensors[:_PLOTTED], max(finite, default=0) or 1
    height = 0.22 * len(worst) + 0.8
    figure = Figure(figsize=(10, height + 2.5), layout="constrained")
    bars, histogram = figure.subplots(2, sharex=True, height_ratios=(height, 2))

    errors = [100 * tensor.relative_error for tensor in worst]
    drawn = bars.barh(range(len(worst)), [min(error, top) for error in errors])
    bars.bar_label(drawn, [f"{error:.3g}" for error in errors], padding=3, fontsize=8)
    names = [_label(tensor.name) for tensor in worst]
    bars.set_yticks(range(len(worst)), names, fontsize=8, parse_math=False)
    bars.set(title=f"The worst {len(worst)} tensors", ylim=(len(worst) - 0.4, -0.6))
    histogram.hist(finite, bins=60, range=(0, top))
    histogram.set(title=f"All {len(result.tensors)} tensors", ylabel="tensors")
    histogram.set(xlabel="relative RMS error, %", xlim=(0, 1.1 * top))
    return figure
