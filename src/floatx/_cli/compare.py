"""Measure how far each tensor of checkpoint B is from the same one in A, worst first."""

from __future__ import annotations

import argparse
import importlib.util
import math
from typing import TYPE_CHECKING, Any

from .. import load
from ._text import dimensions, plain, print_json, print_table

if TYPE_CHECKING:
    from ..checkpoint._compare import Comparison

_PLOTTED = 40
_LABEL_CHARACTERS = 70


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="the reference: any checkpoint that floatx reads")
    parser.add_argument("b", metavar="B", help="another, with the same names for its tensors")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--plot", metavar="FILE.png", help="also draw the errors")


def run(arguments: argparse.Namespace) -> None:
    from ..checkpoint._compare import compare

    if arguments.plot and not importlib.util.find_spec("matplotlib"):
        raise ImportError("--plot needs Matplotlib; install floatx[plot]")
    result = compare(load(arguments.a), load(arguments.b))
    if not result.tensors:
        example = "".join(f": {name!r} {why}" for name, why in list(result.unmatched.items())[:1])
        raise ValueError(f"{arguments.a} and {arguments.b} have no tensor in common{example}")
    if arguments.json:
        tensors = [_json_ready(tensor._asdict()) for tensor in result.tensors]
        print_json(_json_ready(result._asdict()) | {"tensors": tensors})
    else:
        _print(result)
    if arguments.plot:
        _plot(result, arguments.plot)


def _json_ready(fields: dict[str, Any]) -> dict[str, Any]:
    """JSON has no infinity."""
    return {key: None if value == math.inf else value for key, value in fields.items()}


def _print(result: Comparison) -> None:
    rows = [
        (name, dimensions(shape), *formats, *(f"{error:.3g}" for error in errors))
        for name, shape, formats, *errors in result.tensors
    ]
    print_table([("tensor", "shape", "A", "B", "relative", "RMS", "largest"), *rows], "<<<<>>>")
    for name, why in result.unmatched.items():
        print(plain(f"Not compared: {name} {why}"))
    n_equal = sum(not tensor.max_error for tensor in result.tensors)
    print(
        f"\n{len(result.tensors)} tensors compared, {n_equal} equal; "
        f"relative error over all {result.relative_error:.3g}"
    )


def _plot(result: Comparison, path: str) -> None:
    from matplotlib.figure import Figure

    finite = [100 * t.relative_error for t in result.tensors if math.isfinite(t.relative_error)]
    worst, top = result.tensors[:_PLOTTED], max(finite, default=0) or 1
    height = 0.22 * len(worst) + 0.8
    figure = Figure(figsize=(10, height + 2.5), layout="constrained")
    bars, histogram = figure.subplots(2, sharex=True, height_ratios=(height, 2))

    errors = [100 * tensor.relative_error for tensor in worst]
    drawn = bars.barh(range(len(worst)), [min(error, top) for error in errors])
    bars.bar_label(drawn, [f"{error:.3g}" for error in errors], padding=3, fontsize=8)
    names = [plain(tensor.name)[-_LABEL_CHARACTERS:] for tensor in worst]
    bars.set_yticks(range(len(worst)), names, fontsize=8, parse_math=False)
    bars.set(title=f"The worst {len(worst)} tensors", ylim=(len(worst) - 0.4, -0.6))
    histogram.hist(finite, bins=60, range=(0, top))
    histogram.set(title=f"All {len(result.tensors)} tensors", ylabel="tensors")
    histogram.set(xlabel="relative RMS error, %", xlim=(0, 1.1 * top))
    figure.savefig(path, dpi=120)
