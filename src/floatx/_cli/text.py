"""How the commands print."""

import json
import sys
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

_WIDEST_COLUMN = 100


def plain(text: str) -> str:
    """`text` with escapes for what a terminal would act on, or standard output cannot encode."""
    if not text.isprintable():
        text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def size(n_bytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if n_bytes < 999.5:
            return f"{n_bytes:.3g} {unit}"
        n_bytes /= 1000
    return f"{n_bytes:,.2f} TB"


def dimensions(shape: Sequence[int]) -> str:
    return " x ".join(map(str, shape)) or "scalar"


def counted(count: int | None, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def ranges(numbers: Iterable[int]) -> str:
    """Such as 0-2,5,8."""
    runs = groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in run] for _, run in runs)
    return ",".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)


def print_table(rows: Sequence[Sequence[object]], alignments: str) -> None:
    """Nothing is cut or wrapped. `alignments` has < or > for each column."""
    cells = [[plain(str(cell)) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), _WIDEST_COLUMN) for column in zip(*cells, strict=True)]
    for row in cells:
        columns = zip(row, alignments, widths, strict=True)
        print("  ".join(f"{cell:{side}{width}}" for cell, side, width in columns).rstrip())


def print_json(report: Any) -> None:
    print(json.dumps(report, indent=2, allow_nan=False))
