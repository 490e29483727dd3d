"""Write a dense copy of a quantised checkpoint. The same command resumes an interrupted run."""

import argparse
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from .. import convert
from .._dtypes import OUTPUTS
from ._text import plain, print_table, size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", help="a Hugging Face folder or model id, or a safetensors or GGUF file")
    add("destination", help="a new or empty folder, or a new .safetensors or .gguf file")
    add("--to", type=str.lower, choices=OUTPUTS, default="bfloat16", help="default: %(default)s")
    add("--dry-run", action="store_true", help="check everything and print the plan; write nothing")
    add("--allow-unscaled", action="store_true", help="take 1 for a missing FP8 scale")
    add("--threads", type=int, metavar="N", help="the most threads that decode")
    add("--scheduler", metavar="ADDRESS", help="share the shards among a Dask cluster's workers")


def run(arguments: argparse.Namespace) -> None:
    start, dry_run = time.perf_counter(), arguments.dry_run
    try:
        with _client(None if dry_run else arguments.scheduler) as client, _bar() as progress:
            summary = convert(
                arguments.source,
                arguments.destination,
                to=arguments.to,
                dry_run=dry_run,
                allow_unscaled=arguments.allow_unscaled,
                threads=arguments.threads,
                client=client,
                progress=progress,
            )
    except KeyboardInterrupt as interrupt:
        interrupt.add_note("the same command resumes")
        raise

    changes = [(n, a, "kept" if a == b else f"to {b}") for (a, b), n in summary.tensors.items()]
    if summary.dropped:
        changes.append((len(summary.dropped), "calibration and markers", "dropped"))
    print_table([("tensors", "format", ""), *changes], "><<")
    if dry_run:
        print()
        print_table(
            [("size", "file"), *((size(n), name) for name, n in summary.files.items())], "><"
        )
    for name in summary.left_out:
        print(f"Not copied: {plain(name)}")
    written = f"{size(summary.nbytes)} ({summary.nbytes:,} bytes) to {plain(arguments.destination)}"
    seconds = time.perf_counter() - start
    print(f"\nWould write {written}" if dry_run else f"\nWrote {written} in {seconds:.1f} s")


def _client(address: str | None) -> AbstractContextManager[Any]:
    if address is None:
        return nullcontext()
    try:
        from distributed import Client
    except ImportError:
        raise ImportError("--scheduler needs Dask; install floatx[dask]") from None
    return Client(address)  # type: ignore[no-untyped-call]


@contextmanager
def _bar() -> Iterator[Callable[[int, int], None] | None]:
    """A progress bar on a terminal. It starts with the writing, after any download's own."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich import console, progress

    bar = progress.Progress(
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True),
        transient=True,
    )
    task = bar.add_task("")

    def show(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        bar.start()

    try:
        yield show
    finally:
        if bar.live.is_started:
            bar.stop()
