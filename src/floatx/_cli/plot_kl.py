"""The picture of an evaluation: each model's KL divergence against its size."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from . import plot

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from floatx.calibrate.evaluation import Evaluation

_MARKERS = "osD^vPX"
"""Seven, against ten colours, so that seventy models all look different."""


def draw(result: Evaluation, path: Path) -> None:
    plot.save(path, lambda: _figure(result))


def _figure(result: Evaluation) -> Figure:
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    figure = Figure(figsize=(11, max(5.5, 0.25 * len(result.models) + 1.5)), layout="constrained")
    title = plot.heading({"Divergence from": result.reference.name, "on": result.text})
    figure.suptitle("\n".join(title), parse_math=False, fontsize=11)
    axes = figure.subplots()
    points, names = [], []
    for i, score in enumerate(sorted(result.models, key=lambda score: score.bytes)):
        marker = _MARKERS[i % len(_MARKERS)]
        if score.kl:
            points.append(axes.errorbar(score.bytes, *score.kl, fmt=marker, capsize=3))
        else:
            points += axes.plot([], [], " ")
        names.append(plot.label(score.name) + ("" if score.kl else ": not finite"))
    divergences = [score.kl.value for score in result.models if score.kl]
    if min(divergences, default=0) > 0:
        axes.set_yscale("log")
    sizes = [score.bytes for score in result.models]
    margin = 0.02 * max(sizes)  # files that differ by a few bytes belong together
    axes.set_xlim(max(min(sizes) - margin, 0), max(sizes) + margin)
    axes.xaxis.set_major_formatter(EngFormatter(unit="B"))
    axes.set(xlabel="size", ylabel="mean KL divergence in nats, with its standard error")
    axes.grid(which="both", alpha=0.25)
    legend = axes.legend(points, names, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    for name in legend.get_texts():
        name.set(parse_math=False, fontsize=9)
    return figure
