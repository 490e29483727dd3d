"""The progress bar, which only a terminal gets."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def bar(in_bytes: bool = True) -> Iterator[Callable[[int, int], None] | None]:
    """It starts with the work, after any download's own."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich import console, progress

    amounts = (progress.DownloadColumn(), progress.TransferSpeedColumn())
    shown = progress.Progress(
        progress.BarColumn(),
        *(amounts if in_bytes else [progress.TaskProgressColumn()]),
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True),
        transient=True,
    )
    task = shown.add_task("")

    def show(done: int, total: int) -> None:
        shown.update(task, completed=done, total=total)
        shown.start()

    try:
        yield show
    finally:
        if shown.live.is_started:
            shown.stop()
