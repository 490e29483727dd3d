"""Decode or quantise a checkpoint, also to GGUF and back. The same command resumes it."""

from __future__ import annotations

import argparse
import json
import os
import re
import time
from collections import defaultdict
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from .options import CHECKPOINT, add_allow_unscaled
from .progress import bar
from .text import plain, print_table, size

if TYPE_CHECKING:
    from floatx.checkpoint.convert.summary import Summary


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", help=CHECKPOINT)
    add("destination", help="a new or empty folder, or a new .safetensors or .gguf file")
    add(
        "--to",
        metavar="FORMAT",
        help="bfloat16, float16 or float32; for a folder fp8, fp8_dynamic, nvfp4, mxfp4, w4a16, or "
        "mlx2 to mlx8; a type such as q4_k for a GGUF file. By default bfloat16, or to and from "
        "GGUF float16 where that loses less",
    )
    add("--mix", help="in place of --to, one of llama-quantize's mixes of types, such as Q4_K_M")
    add(
        "--size",
        help="in place of both, the GGUF file's size, such as 4GB. Each tensor gets the type that "
        "serves the model best. It implies --calibrate",
    )
    add("--bits", type=float, metavar="N", help="the same, in bits for each value, such as 3.5")
    add(
        "--calibrate",
        nargs="?",
        const=True,
        metavar="TEXT",
        help="run the model on a text file, or on text that it writes itself, and encode it so "
        "as to change its predictions least",
    )
    add("--calibration-tokens", type=int, metavar="N", help="how much of the text to use")
    add("--save-imatrix", metavar="FILE", help="also write calibration's importance matrix")
    add(
        "--override",
        type=_override,
        action="append",
        default=[],
        metavar="PATTERN=FORMAT",
        help="another format, or keep, for the matrices that match, as in '*.ffn_down.*=q6_k'; "
        "may be repeated, and the first match decides",
    )
    add("--imatrix", metavar="FILE", help="llama.cpp's importance matrix, for GGUF types")
    add(
        "--split-max-size",
        metavar="SIZE",
        help="split a GGUF file, or a folder's weights made from one, into parts of such as 4GB",
    )
    add(
        "--config",
        type=_setting,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="a setting in place of config.json's, on the way to GGUF or back; may be repeated",
    )
    add("--c", dest="config", type=_setting, action="append", help=argparse.SUPPRESS)  # released
    add(
        "--pre-tokenizer",
        metavar="NAME",
        help="llama.cpp's name for the rules that split a text, if floatx cannot tell it",
    )
    add("--dry-run", action="store_true", help="check everything and print the plan; write nothing")
    add_allow_unscaled(parser)
    add("--threads", type=int, metavar="N", help="the most threads that compute")
    add("--scheduler", metavar="ADDRESS", help="share the shards among a Dask cluster's workers")


def run(arguments: argparse.Namespace) -> None:
    from floatx._convert import convert

    start, dry_run = time.perf_counter(), arguments.dry_run
    overrides: dict[str, str] = {}
    for pattern, format in arguments.override:
        overrides.setdefault(pattern, format)
    is_sized = arguments.size is not None or arguments.bits is not None
    in_bytes = arguments.calibrate is None and not is_sized
    # PyTorch would otherwise spend a sixth of calibration's time on page faults.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    with _client(None if dry_run else arguments.scheduler) as client, bar(in_bytes) as progress:
        summary = convert(
            arguments.source,
            arguments.destination,
            to=arguments.to,
            mix=arguments.mix,
            overrides=overrides,
            imatrix=arguments.imatrix,
            calibrate=arguments.calibrate,
            calibration_tokens=arguments.calibration_tokens,
            size=arguments.size,
            bits=arguments.bits,
            save_imatrix=arguments.save_imatrix,
            split_max_size=arguments.split_max_size,
            config=dict(arguments.config),
            pre_tokenizer=arguments.pre_tokenizer,
            dry_run=dry_run,
            allow_unscaled=arguments.allow_unscaled,
            threads=arguments.threads,
            client=client,
            progress=progress,
        )

    if is_sized:
        _print_types(summary)
    _print_changes(summary)
    is_split = len(summary.files) > 1 and arguments.destination.lower().endswith(".gguf")
    if dry_run or is_split:
        print()
        print_table([("size", "file"), *((size(n), f) for f, n in summary.files.items())], "><")
    bits = f", {8 * summary.nbytes / summary.n_values:.2f} bits a value" if summary.n_values else ""
    place = f"{len(summary.files)} parts" if is_split else arguments.destination
    print(
        f"\n{'Would write' if dry_run else 'Wrote'} {size(summary.nbytes)} "
        f"({summary.nbytes:,} bytes{bits}) to {plain(place)} "
        f"from {size(summary.source_nbytes)}"
        + ("" if dry_run else f" in {time.perf_counter() - start:.1f} s")
    )
    if summary.errors and in_bytes:  # calibration aims at something else
        worst, error = next(iter(summary.errors.items()))
        print(
            f"Relative RMS error {summary.relative_error:.2%} over {len(summary.errors)} encoded "
            f"tensors; the worst is {plain(worst)}, with {error:.2%}"
        )


def _override(text: str) -> tuple[str, str]:
    pattern, _, format = text.rpartition("=")
    if not pattern:
        raise argparse.ArgumentTypeError(f"{text!r} is not PATTERN=FORMAT")
    return pattern, format


def _setting(text: str) -> tuple[str, Any]:
    key, sign, value = text.partition("=")
    if not (key and sign):
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    try:
        return key, json.loads(value)
    except ValueError as error:
        if value.startswith(("{", "[", '"')):
            raise argparse.ArgumentTypeError(f"{value!r} is not JSON: {error}") from None
        return key, value


def _print_types(summary: Summary) -> None:
    """Of the matrices: a row for each block, and a column for each kind."""
    blocks: dict[str, dict[str, str]] = defaultdict(dict)
    for name, format in summary.formats.items():
        if format == "float32":
            continue
        if found := re.fullmatch(r"blk\.(\d+)\.(.+)\.weight", name):
            blocks[found[1]][found[2]] = format
        else:
            print(f"{plain(name)}: {format}")
    kinds = list(dict.fromkeys(kind for formats in blocks.values() for kind in formats))
    rows = [(n, *(formats.get(kind, "") for kind in kinds)) for n, formats in blocks.items()]
    print_table([("block", *kinds), *rows], ">" + "<" * len(kinds))
    print()


def _print_changes(summary: Summary) -> None:
    changes = [(n, a, "kept" if a == b else f"to {b}") for (a, b), n in summary.tensors.items()]
    if summary.dropped:
        changes.append((len(summary.dropped), "not weights of the result", "dropped"))
    print_table([("tensors", "format", ""), *changes], "><<")
    alike = defaultdict(list)
    for name, why in summary.fallbacks.items():
        alike[why].append(name)
    for why, (first, *others) in alike.items():
        print(plain(f"Fallback: {first} {why}") + (f" (and {len(others)} more)" if others else ""))
    for name in summary.left_out:
        print(f"Not copied: {plain(name)}")
    for note in summary.notes:
        print(f"Note: {plain(note)}")


def _client(address: str | None) -> AbstractContextManager[Any]:
    if address is None:
        return nullcontext()
    try:
        from distributed import Client
    except ImportError:
        raise ImportError("--scheduler needs Dask; install floatx[dask]") from None
    return Client(address)
