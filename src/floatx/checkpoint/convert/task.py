"""One file of a conversion, and the notes from which another run or worker carries on with it.

Under a key that stands for the file's name and contents, the job's own folder holds:

    KEY.partial   the start of the file
    KEY.synced    a note of how much of that is known to be on the disk
    KEY.whole     the last such note, written just before the file gets its name
"""

import contextlib
import hashlib
import json
import os
from pathlib import Path
from typing import NamedTuple

from floatx.checkpoint.files.publishing import publish, replacing
from floatx.checkpoint.files.stored import read_json
from floatx.checkpoint.meter import Squares

from .output_files import OutputFile

_PARTIAL, _SYNCED, _WHOLE = ".partial", ".synced", ".whole"


class Task(NamedTuple):
    """It holds all that a worker on another machine needs."""

    file: OutputFile
    final: Path
    partial: Path

    @classmethod
    def of(cls, file: OutputFile, folder: Path, own: Path) -> "Task":
        key = hashlib.sha256(os.fsencode(file.name) + b"\0")
        key.update(file.head if isinstance(file.head, bytes) else repr(file.head.stamp).encode())
        return cls(file, folder / file.name, own / (key.hexdigest()[:16] + _PARTIAL))

    def is_finished(self) -> bool:
        return _is_published(self.partial, self.final, self.file.nbytes)

    def bytes_present(self) -> int:
        return _size(self.partial) or self.file.nbytes * self.is_finished()

    def read_note(self) -> tuple[int, dict[str, Squares]]:
        """How many bytes need not be written again, and the errors of the tensors among them."""
        for suffix in (_WHOLE, _SYNCED):
            with contextlib.suppress(FileNotFoundError):
                note = read_json(self.partial.with_suffix(suffix))
                if note["size"] <= self.bytes_present():
                    return note["size"], {n: Squares(*sums) for n, sums in note["squares"].items()}
        return 0, {}

    def write_note(self, size: int, squares: dict[str, Squares]) -> None:
        suffix = _WHOLE if size == self.file.nbytes else _SYNCED
        with replacing(self.partial.with_suffix(suffix)) as file:
            note = {"name": self.file.name, "size": size, "squares": squares}
            file.write(json.dumps(note).encode())

    def finish(self) -> None:
        self.final.parent.mkdir(parents=True, exist_ok=True)
        if os.path.lexists(self.final) and not self.is_finished():
            raise FileExistsError(f"{self.final} has appeared meanwhile; move it away")
        try:
            publish(self.partial, self.final)
        except FileNotFoundError:
            if not self.is_finished():  # by a second worker with the same task
                raise


def published(folder: Path, own: Path) -> dict[Path, Path]:
    """The files that a job has put in `folder`, under any plan, by their partial files' names."""
    found = {}
    for path in own.glob("*" + _WHOLE):
        note, partial = read_json(path), path.with_suffix(_PARTIAL)
        if _is_published(partial, final := folder / note["name"], note["size"]):
            found[partial] = final
    return found


def _is_published(partial: Path, final: Path, size: int) -> bool:
    """The size alone would not tell the file from another run's, of float16 for bfloat16."""
    was_renamed = partial.with_suffix(_WHOLE).exists() and not partial.exists()
    return was_renamed and _size(final) == size


def _size(path: Path) -> int | None:
    try:
        return path.stat().st_size
    except (FileNotFoundError, NotADirectoryError):
        return None
