"""List a checkpoint's tensors, with shapes, formats and bits per value, and totals by format."""

import argparse
import math
from collections import defaultdict
from typing import Any

from floatx._base.errors import FormatError

from .options import CHECKPOINT, add_allow_unscaled
from .text import dimensions, print_json, print_table, size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", help=CHECKPOINT)
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--raw", action="store_true", help="list scales and codes as stored")
    add_allow_unscaled(parser)


def run(arguments: argparse.Namespace) -> None:
    from floatx.checkpoint.contents import read_contents

    try:
        checkpoint = read_contents(
            arguments.path, raw=arguments.raw, allow_unscaled=arguments.allow_unscaled
        )
    except FormatError as error:
        read_contents(arguments.path, raw=True)  # a damaged file fails here too, and gets no advice
        raise FormatError(f"{error}. With --raw, its tensors are listed as stored") from None

    tensors: list[dict[str, Any]] = [
        {"name": e.name, "shape": e.shape, "format": e.format}
        | _amount(math.prod(e.shape), e.nbytes)
        for e in checkpoint.entries.values()
    ]
    by_format = defaultdict(list)
    for tensor in tensors:
        by_format[tensor["format"]].append(tensor)
    totals = {format: _total(members) for format, members in by_format.items()}
    totals = dict(sorted(totals.items(), key=lambda item: -item[1]["bytes"]))
    if arguments.json:
        print_json({"tensors": tensors, "formats": totals, "total": _total(tensors)})
        return

    rows = [(t["name"], dimensions(t["shape"]), t["format"], *_cells(t)) for t in tensors]
    print_table([("tensor", "shape", "format", "bits/value", "size"), *rows], "<<<>>")
    print()
    sums = [*totals.items(), ("total", _total(tensors))]
    rows = [(format, t["tensors"], f"{t['values']:,}", *_cells(t)) for format, t in sums]
    print_table([("format", "tensors", "values", "bits/value", "size"), *rows], "<>>>>")


def _amount(n_values: int, n_bytes: int) -> dict[str, Any]:
    bits = 8 * n_bytes / n_values if n_values else None
    return {"values": n_values, "bytes": n_bytes, "bits_per_value": bits}


def _total(tensors: list[dict[str, Any]]) -> dict[str, Any]:
    n_values, n_bytes = (sum(tensor[key] for tensor in tensors) for key in ("values", "bytes"))
    return {"tensors": len(tensors)} | _amount(n_values, n_bytes)


def _cells(amount: dict[str, Any]) -> tuple[str, str]:
    bits = amount["bits_per_value"]
    return "-" if bits is None else f"{bits:.2f}", size(amount["bytes"])
