"""Say what a checkpoint is and whether llama.cpp loads it, then list its tensors and formats."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from .options import CHECKPOINT, add_allow_unscaled
from .text import counted, dimensions, print_json, print_table, ranges, size

if TYPE_CHECKING:
    from floatx.checkpoint.judge.overview import Amount, Importance, Overview


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", help=CHECKPOINT)
    parser.add_argument("--all", action="store_true", help="a line for each tensor of each layer")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--raw", action="store_true", help="list scales and codes as stored")
    add_allow_unscaled(parser)


def run(arguments: argparse.Namespace) -> None:
    from floatx.checkpoint.judge.overview import overview

    found = overview(arguments.path, raw=arguments.raw, allow_unscaled=arguments.allow_unscaled)
    if arguments.json:
        print_json(_as_json(found))
        return
    print_table(list(_facts(found)), "<<")
    print()
    _print_tensors(found, fold=not arguments.all)
    print()
    sums = [*found.formats.items(), ("total", found.total)]
    rows = [(format, t.tensors, f"{t.values:,}", *_cells(t)) for format, t in sums]
    print_table([("format", "tensors", "values", "bits/value", "size"), *rows], "<>>>>")


def _as_json(found: Overview) -> dict[str, Any]:
    from floatx.checkpoint.judge.overview import Amount

    importance = found.model.importance and found.model.importance._asdict()
    tensors = [
        {"name": entry.name, "shape": entry.shape, "format": entry.format}
        | {key: n for key, n in Amount.of([entry])._asdict().items() if key != "tensors"}
        for entry in found.tensors
    ]
    return {
        "model": found.model._asdict() | {"importance": importance},
        "files": found.files,
        "llama_cpp": found.llama_cpp._asdict(),
        "tensors": tensors,
        "formats": {format: amount._asdict() for format, amount in found.formats.items()},
        "total": found.total._asdict(),
    }


def _facts(found: Overview) -> Iterator[tuple[str, str]]:
    model, total = found.model, found.total
    if model.name:
        yield "Name", model.name
    if model.architecture:
        sizes = ((model.layers, "layer"), (model.experts, "expert"))
        yield "Architecture", ", ".join([model.architecture, *(counted(*s) for s in sizes if s[0])])
    parts = f" in {len(found.files)} files" if len(found.files) > 1 else ""
    yield "Size", f"{size(sum(found.files.values()))}{parts}, {counted(total.values, 'value')}"
    if total.bits_per_value:
        format, most = max(found.formats.items(), key=lambda item: item[1].values)
        share = f"{100 * most.values // total.values}% of them {format}"
        label = f"; labelled {model.label}" if model.label else ""
        yield "Bits", f"{total.bits_per_value:.2f} a value, {share}{label}"
    if model.context:
        yield "Context", counted(model.context, "token")
    if model.chat_templates is not None:
        names = [*model.chat_templates]
        yield "Chat template", "yes" if names == ["default"] else ", ".join(names) or "none"
    if found.is_gguf:
        yield "Importance", _importance(model.importance) if model.importance else "none recorded"
    loads, reasons = found.llama_cpp
    answer = {"yes": "loads it", "maybe": "may load it", "no": "does not load it"}[loads]
    yield "llama.cpp", f"mainline {answer}{':' if reasons else ''}"
    yield from (("", f"- {reason}") for reason in reasons)


def _importance(given: Importance) -> str:
    counts = ((given.entries, "tensor"), (given.chunks, "chunk"))
    parts = [given.file, *(counted(n, noun) for n, noun in counts if n)]
    return ", ".join(filter(None, [*parts, given.dataset and f"from {given.dataset}"]))


def _print_tensors(found: Overview, fold: bool) -> None:
    from floatx.checkpoint.judge.layers import folded, kind_of, layer_of
    from floatx.checkpoint.judge.overview import Amount

    groups = [[entry] for entry in found.tensors]
    if fold:
        groups = folded(found.tensors, lambda entry: (entry.shape, entry.format))
    rows = []
    for group in groups:
        name, more = group[0].name, ("", "")
        if len(group) > 1:
            layers = {layer for entry in group if (layer := layer_of(entry.name)) is not None}
            name, more = kind_of(name), (str(len(group)), ranges(layers))
        cells = _cells(Amount.of(group))
        rows.append((name, dimensions(group[0].shape), group[0].format, *cells, *more))
    more = ("count", "layers") if len(groups) < len(found.tensors) else ("", "")
    print_table([("tensor", "shape", "format", "bits/value", "size", *more), *rows], "<<<>>><")


def _cells(amount: Amount) -> tuple[str, str]:
    bits = amount.bits_per_value
    return "-" if bits is None else f"{bits:.2f}", size(amount.bytes)
