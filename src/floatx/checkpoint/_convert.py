"""Carries out a plan."""

import time
from collections.abc import Callable
from typing import Any

from .._errors import FormatError
from ._compare import Squares
from ._destination import Destination, Task
from ._outputs import UnconvertibleError
from ._plan import Plan
from ._stored import File
from ._stream import Stream

SYNC_BYTES, SYNC_SECONDS = 1 << 30, 30
"""After either, at the end of a tensor, a file is synced and can be resumed from there."""


def carry_out(
    plan: Plan,
    destination: Destination,
    threads: int | None,
    client: Any,
    progress: Callable[[int, int], object],
) -> dict[str, Squares]:
    """Returns the error of each tensor that was encoded."""
    total, done = sum(file.nbytes for file in plan.files), 0

    def write_here(tasks: list[Task]) -> None:
        nonlocal done
        for task in tasks:
            write_file(task, threads, lambda n_bytes: progress(done + n_bytes, total))  # noqa: B023
            done += task.file.nbytes
            progress(done, total)

    shards, rest = destination.tasks[: len(plan.shards)], destination.tasks[len(plan.shards) :]
    destination.begin()
    try:
        if client is None:
            write_here(shards)
        else:
            from ._cluster import write_on_cluster

            write_on_cluster(client, shards, threads, lambda n_bytes: progress(n_bytes, total))
            done = sum(file.nbytes for file in plan.shards)
        _require_unchanged(set(plan.inputs.values()))
        write_here(rest)
    except (FormatError, UnconvertibleError):  # this job could never be finished
        destination.discard()
        raise
    except (KeyboardInterrupt, OSError) as error:
        error.add_note("the same command resumes")
        raise
    squares = {name: sums for task in shards for name, sums in task.read_note()[1].items()}
    destination.end()
    return squares


def write_file(task: Task, threads: int | None, report: Callable[[int], object]) -> None:
    if task.is_finished():
        return
    file, (synced, squares) = task.file, task.read_note()
    sources = {part.file for tensor in file.tensors for part in tensor.reads}
    sources |= {file.head} if isinstance(file.head, File) else set()
    with Stream(task.partial, synced, report) as stream:
        if not synced:
            stream.write(file.head.memory if isinstance(file.head, File) else file.head)
        end, due = file.head_bytes, time.monotonic() + SYNC_SECONDS
        for tensor in file.tensors:
            padding = -tensor.nbytes % file.alignment
            end += tensor.nbytes + padding
            if end <= synced:
                continue
            if sums := tensor.write(stream, threads):
                squares[tensor.source.name] = sums
            if padding:
                stream.write(bytes(padding))
            if end - synced >= SYNC_BYTES or time.monotonic() >= due:
                stream.sync()
                _require_unchanged(sources)
                task.write_note(synced := end, squares)
                due = time.monotonic() + SYNC_SECONDS
        stream.sync()
    _require_unchanged(sources)
    if squares and synced < end:
        task.write_note(end, squares)
    task.finish()


def _require_unchanged(sources: set[File]) -> None:
    """It also unmaps them, as the page tables of a whole model would take gigabytes."""
    for source in sources:
        source.require_unchanged()
        source.unmap()
