"""Gives a file its name only when it is whole, and keeps processes from each other's files."""

import errno
import os
import shutil
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_SLOTS = 16
"""How many may replace one file at the same moment, and be cleaned up after if they are killed."""
_UNSUPPORTED = (
    *(errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOLCK),
    *(errno.EACCES, errno.EPERM, errno.EBADF),
)


@contextmanager
def _where_supported() -> Iterator[None]:
    """For what FAT, SMB, FUSE and cluster file systems may lack, each with an error of its own."""
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


@contextmanager
def locked(path: Path) -> Iterator[bool]:
    """Holds a lock that ends with this process, in a file that is there only meanwhile.

    It yields whether the last holder died, and raises BlockingIOError if that one lives. A file
    system without locks lets everyone in.
    """
    was_there, was_abandoned = path.exists(), False
    with open(path, "ab") as file:
        with _where_supported():
            _lock(file)
            was_abandoned = was_there
        if not _is_named(file, path):  # its holder has only just let go
            raise BlockingIOError(errno.EAGAIN, os.strerror(errno.EAGAIN))
        try:
            yield was_abandoned
        finally:
            if _is_named(file, path):
                if sys.platform == "win32":  # which removes no file that anyone has open
                    file.close()
                with suppress(OSError):
                    path.unlink()


def _lock(file: BinaryIO) -> None:
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except PermissionError:  # as Windows and SMB say that it is taken
        raise BlockingIOError(errno.EAGAIN, os.strerror(errno.EAGAIN)) from None


def _is_named(file: BinaryIO, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except OSError:
        return False


def publish(partial: Path, final: Path) -> None:
    """Gives a synced file its name, such that names survive a power cut in the order given."""
    os.replace(partial, final)
    with _where_supported():  # Windows opens no folder
        folder = os.open(final.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file that takes the place and permissions of `path` once it is whole and on the disk."""
    final = Path(os.path.realpath(path))
    if os.path.exists(path) and not os.path.isfile(path):
        raise FileExistsError(f"{path} is a folder, a device or a pipe, not a file to replace")
    try:
        with _partial_name(final) as partial:
            with open(partial, "xb") as file:
                with suppress(FileNotFoundError), _where_supported():
                    shutil.copymode(final, partial)
                yield file
                file.flush()
                os.fsync(file.fileno())
            publish(partial, final)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


@contextmanager
def _partial_name(final: Path) -> Iterator[Path]:
    """A name that nobody else has. A lock tells the next writer of `final` that this one was
    killed, so that the folder, which may be huge, is searched for leftovers only then."""
    prefix = f".floatx-{zlib.crc32(os.fsencode(final.name)):08x}"
    with ExitStack() as stack:
        own = None
        for stem in (f"{prefix}-{slot}" for slot in range(_SLOTS)):
            with suppress(OSError):
                lock = final.with_name(f"{stem}.lock")
                if own and not lock.exists():
                    continue
                if stack.enter_context(locked(lock)):
                    for leftover in final.parent.glob(f"{stem}-*.partial"):
                        leftover.unlink()
                own = own or stem
        partial = final.with_name(f"{own or prefix}-{os.urandom(8).hex()}.partial")
        stack.callback(partial.unlink, missing_ok=True)
        yield partial
