"""Where a conversion writes, and what it keeps there so that it can resume.

Files grow in a work folder, DESTINATION/.floatx-partial or FILE.floatx-partial, and are renamed
into place when whole. The work folder, which goes last, holds:

    job.json    the plan's fingerprint
    N.partial   the start of the plan's file number N
    N.json      how many bytes of that are known to be on the disk, and the errors of their tensors
"""

import contextlib
import errno
import json
import os
import shutil
from pathlib import Path
from typing import NamedTuple

from floatx.checkpoint.compare import Squares
from floatx.checkpoint.files.stored import brief, read_json
from floatx.checkpoint.files.stream import publish, replacing

from .plan import OutputFile, Plan

WORK = ".floatx-partial"
_JOB = "job.json"


class Task(NamedTuple):
    """One file to write. It holds all that a worker on another machine needs."""

    file: OutputFile
    final: Path
    partial: Path

    def is_finished(self) -> bool:
        return self.final.is_file() and self.final.stat().st_size == self.file.nbytes

    def read_note(self) -> tuple[int, dict[str, Squares]]:
        try:
            note = read_json(self.partial.with_suffix(".json"))
        except FileNotFoundError:
            return 0, {}
        squares = {name: Squares(*sums) for name, sums in note["squares"].items()}
        return note["synced"] if note["synced"] <= self.bytes_present() else 0, squares

    def write_note(self, synced: int, squares: dict[str, Squares]) -> None:
        with replacing(self.partial.with_suffix(".json")) as file:
            file.write(json.dumps({"synced": synced, "squares": squares}).encode())

    def bytes_present(self) -> int:
        for path in (self.partial, self.final):
            with contextlib.suppress(FileNotFoundError):
                return path.stat().st_size
        return 0

    def finish(self) -> None:
        self.final.parent.mkdir(parents=True, exist_ok=True)
        if self.final.exists() and not self.is_finished():
            raise FileExistsError(f"{self.final} has appeared meanwhile; move it away")
        try:
            publish(self.partial, self.final)
        except FileNotFoundError:
            if not self.is_finished():  # by a second worker with the same task
                raise


class Destination:
    """Making one checks that the plan may be written there, and changes nothing."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._fingerprint = plan, plan.fingerprint()
        path = Path(os.path.realpath(plan.destination))
        self._folder = path if plan.is_folder else path.parent
        self._work = path / WORK if plan.is_folder else path.with_name(path.name + WORK)
        self._made_folder = not self._folder.exists()
        self.tasks = [
            Task(file, path / file.name if plan.is_folder else path, self._work / f"{i}.partial")
            for i, file in enumerate(plan.files)
        ]
        self._require_outside_source(path)
        nearest = next(p for p in (self._folder, *self._folder.parents) if p.exists())
        self._resumes = (self._work / _JOB).exists()
        if self._resumes:
            self._require_same_job()
        self._require_no_other_files(path)
        _require_writable(nearest)
        self._require_space(nearest)

    def begin(self) -> None:
        if not self._resumes:
            shutil.rmtree(self._work, ignore_errors=True)
            self._work.mkdir(parents=True)
            with replacing(self._work / _JOB) as file:
                file.write(json.dumps(self._fingerprint).encode())

    def end(self) -> None:
        for path in sorted(self._work.iterdir(), key=lambda path: path.name == _JOB):
            path.unlink(missing_ok=True)
        shutil.rmtree(self._work, ignore_errors=True)

    def discard(self) -> None:
        """Removes all that the job has written."""
        shutil.rmtree(self._work, ignore_errors=True)
        for task in filter(Task.is_finished, self.tasks):
            task.final.unlink()
        folders = {self._folder / p for t in self.tasks for p in Path(t.file.name).parents[:-1]}
        for folder in sorted(folders, reverse=True) + [self._folder] * self._made_folder:
            with contextlib.suppress(OSError):
                folder.rmdir()

    def _require_outside_source(self, path: Path) -> None:
        source = self._plan.checkpoint.source
        if source.whole_folder:
            own = [source.folder]
        else:
            own = [file.path for file in self._plan.inputs.values()]
        for place in (path, *path.parents):
            if place.exists() and any(map(place.samefile, own)):
                raise ValueError(
                    f"{self._plan.destination} is {'' if place == path else 'within '}the source, "
                    "which floatx never writes to"
                )

    def _require_same_job(self) -> None:
        then, now = read_json(self._work / _JOB), self._fingerprint
        if then == now:
            return
        stamps = then.get("source")
        if then.get("options") != now["options"]:
            change = f"had the options {brief(then.get('options'))}, not {now['options']}"
        elif isinstance(stamps, dict) and stamps != now["source"]:
            name = min(n for n in stamps | now["source"] if stamps.get(n) != now["source"].get(n))
            change = f"had a source that has changed since: {brief(name)} differs"
        else:
            change = "had another source, or was made by another version of floatx"
        leftover = self._folder if self._plan.is_folder else self._work
        raise FileExistsError(
            f"the unfinished conversion to {self._plan.destination} {change}; "
            f"remove {leftover} to start afresh"
        )

    def _require_no_other_files(self, path: Path) -> None:
        given = self._plan.destination
        if not path.exists():
            return
        finished = {task.final for task in self.tasks if self._resumes and task.is_finished()}
        if path in finished:
            return
        if not (self._plan.is_folder and path.is_dir()):
            raise FileExistsError(f"{given} already exists; remove it or choose another name")
        ours = finished | {folder for task in self.tasks for folder in task.final.parents}
        for found in path.rglob("*"):
            if not found.is_relative_to(self._work) and not (self._resumes and found in ours):
                raise FileExistsError(
                    f"{given} already holds {brief(str(found.relative_to(path)))}; "
                    "choose a new or empty folder"
                )

    def _require_space(self, nearest: Path) -> None:
        needed = sum(task.file.nbytes - task.bytes_present() for task in self.tasks)
        free = shutil.disk_usage(nearest).free
        if needed > free:
            raise OSError(
                errno.ENOSPC,
                f"{self._plan.destination} needs {needed:,} more bytes; its disk has {free:,} free",
            )


def _require_writable(folder: Path) -> None:
    if not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file, so the destination cannot be within it")
    if not os.access(folder, os.W_OK | os.X_OK):
        raise PermissionError(f"the folder {folder} cannot be written to")
