"""How the commands print."""

import json
import sys
from collections.abc import Sequence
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


def print_table(rows: Sequence[Sequence[object]], alignments: str) -> None:
    """Nothing is cut or wrapped. `alignments` has < or > for each column."""
    cells = [[plain(str(cell)) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), _WIDEST_COLUMN) for column in zip(*cells, strict=True)]
    for row in cells:
        columns = zip(row, alignments, widths, strict=True)
        print("  ".join(f"{cell:{side}{width}}" for cell, side, width in columns).rstrip())


def print_json(report: Any) -> None:
    print(json.dumps(report, indent=2, allow_nan=False))
