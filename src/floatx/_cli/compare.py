"""Measure how far each tensor of checkpoint B is from the same one in A, worst first."""

from __future__ import annotations

import argparse
import math
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import plot
from .options import CHECKPOINT, add_allow_unscaled
from .progress import bar
from .text import counted, dimensions, plain, print_json, print_table

if TYPE_CHECKING:
    from floatx.checkpoint.judge.comparison import Comparison, Difference, Kind

_WORST = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("a", metavar="A", help=f"the reference: {CHECKPOINT}")
    add("b", metavar="B", help="another with the same names, or A's counterpart in or out of GGUF")
    add("--imatrix", metavar="FILE", help="llama.cpp's importance matrix, to weigh the errors with")
    add("--all", action="store_true", help="a line for each tensor of each layer")
    add("--json", action="store_true", help="print JSON")
    add("--plot", type=Path, metavar="FILE.png", help="also draw the errors by layer and kind")
    add_allow_unscaled(parser)
    add("--threads", type=int, metavar="N", help="the most threads that decode")


def run(arguments: argparse.Namespace) -> None:
    from floatx.checkpoint.judge.compare import compare

    if arguments.plot:
        plot.check(arguments.plot)
    with bar(in_bytes=False) as progress:
        result = compare(
            arguments.a,
            arguments.b,
            imatrix=arguments.imatrix,
            allow_unscaled=arguments.allow_unscaled,
            threads=arguments.threads,
            progress=progress,
        )
    try:
        if arguments.json:
            print_json(_as_json(result))
        else:
            _print(result, fold=not arguments.all)
    finally:  # also when `head` has taken only the worst
        if arguments.plot:
            plot.draw(result, arguments.plot, arguments.a, arguments.b, arguments.imatrix)


def _as_json(result: Comparison) -> dict[str, Any]:
    def ready(fields: dict[str, Any]) -> dict[str, Any]:
        """JSON has no infinity. As null stands for that, an error that is None is left out."""
        return {k: None if v == math.inf else v for k, v in fields.items() if v is not None}

    tensors = [ready(asdict(t)) | {"kind": t.kind, "layer": t.layer} for t in result.tensors]
    kinds = [ready(asdict(kind)) for kind in result.kinds]
    return ready(vars(result)) | {"tensors": tensors, "kinds": kinds}


def _print(result: Comparison, fold: bool) -> None:
    weighted = () if result.weighted_error is None else ("weighted",)

    def errors(one: Difference | Kind, *more: float) -> list[str]:
        both = (one.relative_error, one.weighted_error)[: 1 + len(weighted)]
        return ["-" if error is None else f"{error:.3g}" for error in (*both, *more)]

    has_layers = len(result.kinds) < len(result.tensors)
    shown = result.tensors[: _WORST if fold and has_layers else None]
    rows: list[tuple[object, ...]] = [
        (t.name, dimensions(t.shape), *t.formats, *errors(t, t.rms_error, t.max_error))
        for t in shown
    ]
    head = ("tensor", "shape", "A", "B", "relative", *weighted, "RMS", "largest")
    print_table([head, *rows], "<<<<".ljust(len(head), ">"))
    if n_hidden := len(result.tensors) - len(shown):
        print(f"and {n_hidden:,} more, which --all lists")
    if has_layers:
        formats: dict[str, set[str]] = defaultdict(set)
        for tensor in result.tensors:
            formats[tensor.kind].add(tensor.formats[1])
        rows = [
            (kind.name, ", ".join(sorted(formats[kind.name])), kind.n_tensors, *errors(kind))
            for kind in result.kinds
        ]
        head = ("kind", "B", "tensors", "relative", *weighted)
        print()
        print_table([head, *rows], "<<".ljust(len(head), ">"))
    print()
    _print_unmatched(result.unmatched, fold)
    n_equal = sum(not tensor.max_error for tensor in result.tensors)
    print(
        f"{len(result.tensors)} tensors compared, {n_equal} equal; "
        f"relative error over all {result.relative_error:.3g}"
        + (f", weighted {result.weighted_error:.3g}" if weighted else "")
    )
    for note in result.notes:
        print(f"Note: {plain(note)}")


def _print_unmatched(unmatched: dict[str, str], fold: bool) -> None:
    from floatx.checkpoint.judge.layers import kind_of

    alike = defaultdict(list)
    for name, why in unmatched.items():
        alike[kind_of(name) if fold else name, why].append(name)
    for (kind, why), names in alike.items():
        what = f"{kind} ({counted(len(names), 'tensor')})" if names[1:] else names[0]
        print(plain(f"Not compared: {what} {why}"))
