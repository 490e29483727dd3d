"""Writes one file of a conversion, from wherever an earlier run left it."""

import time
from collections.abc import Callable

from floatx.checkpoint.files.stored import File
from floatx.checkpoint.files.stream import Stream

from .task import Task

SYNC_BYTES, SYNC_SECONDS = 1 << 30, 30
"""After either, at the end of a tensor, a file is synced and can be resumed from there."""


def write_file(task: Task, threads: int | None, report: Callable[[int], object]) -> None:
    if task.is_finished():
        return
    file, (synced, squares) = task.file, task.read_note()
    sources = sources_of(task)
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
                require_unchanged(sources)
                task.write_note(synced := end, squares)
                due = time.monotonic() + SYNC_SECONDS
        stream.sync()
    require_unchanged(sources)
    if synced < end or not end:
        task.write_note(end, squares)
    task.finish()


def sources_of(task: Task) -> set[File]:
    head, tensors = task.file.head, task.file.tensors
    sources = {part.file for tensor in tensors for part in tensor.reads}
    return sources | {head} if isinstance(head, File) else sources


def require_unchanged(sources: set[File]) -> None:
    """It also unmaps them, as the page tables of a whole model would take gigabytes."""
    for source in sources:
        source.require_unchanged()
        source.unmap()
