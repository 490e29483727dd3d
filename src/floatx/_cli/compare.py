"""Measure how far each tensor of checkpoint B is from the same one in A, worst first."""

from __future__ import annotations

import argparse
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import plot
from .options import add_allow_unscaled
from .text import dimensions, plain, print_json, print_table

if TYPE_CHECKING:
    from floatx.checkpoint.compare import Comparison


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="the reference: any checkpoint that floatx reads")
    parser.add_argument("b", metavar="B", help="another, with the same names for its tensors")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--plot", type=Path, metavar="FILE.png", help="also draw the errors")
    add_allow_unscaled(parser)


def run(arguments: argparse.Namespace) -> None:
    from floatx.checkpoint.compare import compare
    from floatx.checkpoint.contents import read_contents

    if arguments.plot:
        plot.check(arguments.plot)
    paths = (arguments.a, arguments.b)
    result = compare(
        *(read_contents(path, allow_unscaled=arguments.allow_unscaled) for path in paths)
    )
    if not result.tensors:
        example = "".join(f": {name!r} {why}" for name, why in list(result.unmatched.items())[:1])
        raise ValueError(f"{arguments.a} and {arguments.b} have no tensor in common{example}")
    try:
        if arguments.json:
            tensors = [_json_ready(tensor._asdict()) for tensor in result.tensors]
            print_json(_json_ready(result._asdict()) | {"tensors": tensors})
        else:
            _print(result)
    finally:  # also when `head` has taken only the worst
        if arguments.plot:
            plot.draw(result, arguments.plot)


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
