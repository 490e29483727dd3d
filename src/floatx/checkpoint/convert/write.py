"""Writes one file of a conversion, from wherever an earlier run left it."""

import time
from collections.abc import Callable

from floatx.checkpoint.files.stored import File
from floatx.checkpoint.files.stream import Stream

from .task import Task
from .tensors import OutputTensor

SYNC_BYTES, SYNC_SECONDS = 1 << 30, 30
"""After either, at the end of a tensor, a file is synced and can be resumed from there."""
_RESIDENT_BYTES = 64 << 20


def write_file(task: Task, threads: int | None, report: Callable[[int], object]) -> None:
    if task.is_finished():
        return
    file, (synced, squares) = task.file, task.read_note()
    sources = sources_of(task)
    pages = _Pages(synced, report)
    with Stream(task.partial, synced, pages.report) as stream:
        if not synced:
            stream.write(file.head.memory if isinstance(file.head, File) else file.head)
        end, due = file.head_bytes, time.monotonic() + SYNC_SECONDS
        for tensor in file.tensors:
            padding = -tensor.nbytes % file.alignment
            end += tensor.nbytes + padding
            if end <= synced:
                continue
            pages.follow(tensor)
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


class _Pages:
    """Lets go of the sources' mapped pages as the writing passes them, within a tensor too."""

    def __init__(self, position: int, report: Callable[[int], object]) -> None:
        self._position, self._report = position, report
        self._files: set[File] = set()
        self._current: set[File] = set()
        self._n_read = self._read_per_byte = 0.0

    def follow(self, tensor: OutputTensor) -> None:
        self._current = {part.file for part in tensor.reads}
        self._files |= self._current
        self._read_per_byte = sum(part.nbytes for part in tensor.source.parts) / (
            tensor.nbytes or 1
        )

    def report(self, position: int) -> None:
        self._n_read += (position - self._position) * self._read_per_byte
        self._position = position
        if self._n_read >= _RESIDENT_BYTES:
            for file in self._files:
                file.release()
            self._files, self._n_read = set(self._current), 0.0
        self._report(position)


def sources_of(task: Task) -> set[File]:
    head, tensors = task.file.head, task.file.tensors
    sources = {part.file for tensor in tensors for part in tensor.reads}
    return sources | {head} if isinstance(head, File) else sources


def require_unchanged(sources: set[File]) -> None:
    """It also unmaps them, as the page tables of a whole model would take gigabytes."""
    for source in sources:
        source.require_unchanged()
        source.unmap()
