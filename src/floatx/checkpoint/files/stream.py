"""Writes a file in the background while the caller fills the next buffer."""

import errno
import io
import mmap
import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue

import numpy as np

from floatx._base.arrays import Array

BUFFER_BYTES = 8 << 20
BUFFERS = 4
PAGE = max(mmap.PAGESIZE, 4096)


class Stream:
    """Writes `path` from byte `position` on, telling `report` how far it has come.

    Every buffer starts at a page boundary, in memory and in the file, so that the disk can take
    it from where it lies. Copying it to the page cache would cost more than decoding does, and
    push the source out.

    The file is never truncated, so a second writer of the same bytes does no harm. A Dask worker
    that was given up for dead may be one.
    """

    def __init__(self, path: Path, position: int, report: Callable[[int], object]) -> None:
        self._path, self._report = path, report
        if not position:
            path.touch()
        self._file = open(path, "r+b", buffering=0)  # noqa: SIM115
        self._buffer, self._used = _pages(BUFFER_BYTES), position % PAGE
        self._start = self._file.seek(position - self._used)
        self._file.readinto(self._buffer[: self._used].data)
        self._pending: deque[Array] = deque()
        self._orders: SimpleQueue[tuple[Array, int] | None] = SimpleQueue()
        self._outcomes: SimpleQueue[Exception | None] = SimpleQueue()
        # Not an executor, which takes no more work once the main thread has ended.
        self._writer = threading.Thread(target=self._serve, name="floatx-writer", daemon=True)
        with suppress(RuntimeError):  # some Pythons then start no thread, and the caller writes
            self._writer.start()

    def reserve(self, n_bytes: int) -> Array:
        """The next bytes of the file, for the caller to fill before it uses the stream again."""
        self._report(self._start + self._used)
        if self._used + n_bytes > self._buffer.size:
            self._send(self._used - self._used % PAGE, room=n_bytes)
        self._used += n_bytes
        return self._buffer[self._used - n_bytes : self._used]

    def write(self, data: Array | bytes | mmap.mmap) -> None:
        source = np.frombuffer(data, np.uint8)
        for start in range(0, source.size, BUFFER_BYTES):
            piece = source[start : start + BUFFER_BYTES]
            self.reserve(piece.size)[:] = piece

    def sync(self) -> None:
        """Returns when all so far is on the disk."""
        self._send(self._used)
        while self._pending:
            self._wait()
        os.fsync(self._file.fileno())
        self._report(self._start + self._used)

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._orders.put(None)
        if self._writer.is_alive():
            self._writer.join()
        self._file.close()
        if isinstance(error, OSError) and error.errno and error.filename is None:
            error.filename = str(self._path)

    def _send(self, n_bytes: int, room: int = 0) -> None:
        """Queues so much of the buffer. Its unfinished page starts the next, before `room` more."""
        full, whole_pages = self._buffer, self._used - self._used % PAGE
        self._orders.put((full[:n_bytes], self._start))
        self._pending.append(full)
        spare = self._wait() if len(self._pending) == BUFFERS else None
        if spare is None or spare.size < PAGE + room:
            spare = _pages(max(room, BUFFER_BYTES))
        spare[: self._used - whole_pages] = full[whole_pages : self._used]
        self._buffer, self._used = spare, self._used - whole_pages
        self._start += whole_pages

    def _wait(self) -> Array:
        if not self._writer.is_alive():
            self._write_next()
        if error := self._outcomes.get():
            raise error
        return self._pending.popleft()

    def _serve(self) -> None:
        while self._write_next():
            pass

    def _write_next(self) -> bool:
        """False once the stream is closed."""
        if order := self._orders.get():
            try:
                self._write(*order)
                self._outcomes.put(None)
            except Exception as error:
                self._outcomes.put(error)
        return order is not None

    def _write(self, data: Array, position: int) -> None:
        self._file.seek(position)
        rest = data.data[_write_past_the_cache(self._file, data[: data.size - data.size % PAGE]) :]
        while rest:
            rest = rest[self._file.write(rest) :]


def _pages(n_bytes: int) -> Array:
    """Aligned memory for so many bytes and one page more."""
    memory = np.empty(n_bytes + 2 * PAGE, np.uint8)
    return memory[-memory.ctypes.data % PAGE :][: n_bytes + PAGE]


def _write_past_the_cache(file: io.FileIO, pages: Array) -> int:
    """How many bytes went. None do where the system or the file system has no direct writes."""
    if sys.platform != "linux" or not pages.size:
        return 0
    import fcntl

    flags = fcntl.fcntl(file, fcntl.F_GETFL)
    try:
        fcntl.fcntl(file, fcntl.F_SETFL, flags | os.O_DIRECT)
        return file.write(pages.data)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return 0
    finally:
        fcntl.fcntl(file, fcntl.F_SETFL, flags)
