"""Rewrites the table of formats.md from the registry."""

import re
from pathlib import Path

from floatx._registry.formats import REGISTRY

FAMILIES = ("element", "gguf", "trellis", "rowwise", "checkpoint", "dense")
HEAD = "| Name | Family | Bits a value | Block | Bytes added to a row | GGUF type | Encodes |\n"


def table() -> str:
    lines = [HEAD, "|---" * 7 + "|\n"]
    for f in sorted(REGISTRY.values(), key=lambda f: (FAMILIES.index(f.family), f.name)):
        gguf_type = "" if f.gguf_type is None else f.gguf_type
        sizes = ("varies", "") if f.family == "checkpoint" else (f"{f.bits:.4g}", f.block)
        encodes = "yes" if f.encodes_on else ""
        cells = (f"`{f.name}`", f.family, *sizes, f.row_extra_bytes or "", gguf_type, encodes)
        lines.append(f"| {' | '.join(map(str, cells))} |\n")
    return "".join(lines)


if __name__ == "__main__":
    page = Path(__file__).with_name("formats.md")
    old = page.read_text(encoding="utf-8")
    page.write_text(re.sub(re.escape(HEAD) + r"(\|.*\n)*", table(), old), encoding="utf-8")
