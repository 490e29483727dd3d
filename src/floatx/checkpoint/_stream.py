"""Writes a file in the background while the caller fills the next buffer."""

import mmap
import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np

from .._arrays import Array

BUFFER_BYTES = 8 << 20
BUFFERS = 4


class Stream:
    """Writes `path` from byte `position` on, telling `report` how far it has come.

    The file is never truncated, so a second writer of the same bytes does no harm. A Dask worker
    that was given up for dead may be one.
    """

    def __init__(self, path: Path, position: int, report: Callable[[int], object]) -> None:
        self._path, self._report = path, report
        path.touch()
        self._file = open(path, "r+b", buffering=0)  # noqa: SIM115
        self._written = self._file.seek(position)
        self._writer = ThreadPoolExecutor(1, "floatx-writer")
        self._pending: deque[tuple[Future[int], Array]] = deque()
        self._buffer, self._used = np.empty(BUFFER_BYTES, np.uint8), 0

    def reserve(self, n_bytes: int) -> Array:
        """The next bytes of the file, for the caller to fill before it uses the stream again."""
        if self._used + n_bytes > self._buffer.size:
            self._send()
            if n_bytes > self._buffer.size:
                self._buffer = np.empty(n_bytes, np.uint8)
        self._used += n_bytes
        return self._buffer[self._used - n_bytes : self._used]

    def write(self, data: Array | bytes | mmap.mmap) -> None:
        source = np.frombuffer(data, np.uint8)
        for start in range(0, source.size, BUFFER_BYTES):
            piece = source[start : start + BUFFER_BYTES]
            self.reserve(piece.size)[:] = piece

    def sync(self) -> None:
        """Returns when all so far is on the disk."""
        self._send()
        while self._pending:
            self._wait()
        os.fsync(self._file.fileno())

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._writer.shutdown(cancel_futures=True)
        self._file.close()
        if isinstance(error, OSError) and error.errno and error.filename is None:
            error.filename = str(self._path)

    def _send(self) -> None:
        done = self._writer.submit(self._write, self._buffer[: self._used])
        self._pending.append((done, self._buffer))
        is_spare = len(self._pending) < BUFFERS
        self._buffer = np.empty(BUFFER_BYTES, np.uint8) if is_spare else self._wait()
        self._used = 0

    def _wait(self) -> Array:
        done, buffer = self._pending.popleft()
        self._written += done.result()
        self._report(self._written)
        return buffer

    def _write(self, data: Array) -> int:
        rest = data.data
        while rest:
            rest = rest[self._file.write(rest) :]
        # Starts the write-back now, not at the final sync, and frees the pages that it has
        # finished, so that a long output does not push everything else out of the cache.
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return data.size


def publish(partial: Path, final: Path) -> None:
    """Gives a synced file its name, such that names survive a power cut in the order given."""
    os.replace(partial, final)
    if os.name == "posix":
        folder = os.open(final.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole and on the disk."""
    final = Path(os.path.realpath(path))
    partial = final.with_name(f".floatx-{os.urandom(8).hex()}.partial")
    try:
        with open(partial, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        publish(partial, final)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        partial.unlink(missing_ok=True)
