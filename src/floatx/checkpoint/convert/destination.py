"""Who may write to a conversion's destination, and what they may remove from it.

Files grow in a work folder, DESTINATION/.floatx-partial or FILE.floatx-partial, and are renamed
into place when whole. The work folder, which goes last, holds:

    lock        held by the run that is under way
    job.json    the plan's fingerprint, and the job's id
    job-ID/     the job's own folder, of partial files and notes (task.py)
        scratch/    what is worked out before they are written

The id is random and its folder is made once. So even if the lock is removed, or the file system
has none, a run can neither publish another job's files nor take them for its own.
"""

import errno
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from floatx._base.errors import FormatError
from floatx.checkpoint.files.publishing import locked, replacing
from floatx.checkpoint.files.side_files import JOB, WORK, is_the_systems
from floatx.checkpoint.files.stored import brief, read_json

from .plan import Plan
from .task import Task, published


class Destination:
    """Making one checks that the plan may be written there, and changes nothing."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._path = path = Path(os.path.realpath(plan.destination))
        self._folder = path if plan.is_folder else path.parent
        self._work = path / WORK if plan.is_folder else path.with_name(path.name + WORK)
        self._new_folders = [p for p in self._work.parents if not p.exists()]
        self._nearest = self._work.parents[len(self._new_folders)]
        self._require_outside_source()
        if plan.is_folder and path.exists() and not path.is_dir():
            raise _in_the_way(plan.destination)
        _require_writable(self._nearest)
        with ExitStack() as stack:
            if self._work.is_dir():
                stack.enter_context(self._lock())
            self._survey()

    @contextmanager
    def owned(self) -> Iterator[None]:
        """Begins the job or takes it over, and ends it unless an exception is raised."""
        self._work.mkdir(parents=True, exist_ok=True)
        try:
            with self._lock():
                self._survey()  # again, as another run may have come and gone
                self._begin()
                with self._explaining():
                    yield
                self._end()
        finally:
            _remove_empty([self._work, *self._new_folders])

    @property
    def scratch(self) -> Path:
        return self._own / "scratch"

    def settle(self, plan: Plan) -> list[Task]:
        """Takes the plan as it is to be written, and removes what an earlier run wrote for another.
        Side files may have changed or gone since then."""
        self._plan = plan
        tasks = self._tasks()
        wanted, found = {task.partial for task in tasks}, published(self._folder, self._own)
        self._withdraw([final for partial, final in found.items() if partial not in wanted])
        for path in list(self._own.iterdir()):
            if path.with_suffix(".partial") not in wanted and path != self.scratch:
                path.unlink(missing_ok=True)
        return tasks

    def require_finished(self, tasks: list[Task]) -> None:
        found = published(self._folder, self._own)
        for task in tasks:
            if task.partial not in found:
                raise OSError(f"{task.final} has been removed or changed meanwhile")

    def discard(self) -> None:
        """Removes all that the job has written."""
        self._withdraw(list(published(self._folder, self._own).values()))
        self._end()

    @contextmanager
    def _lock(self) -> Iterator[None]:
        with ExitStack() as stack:
            try:
                stack.enter_context(locked(self._work / "lock"))
            except BlockingIOError:
                raise FileExistsError(
                    f"another conversion is writing to {self._plan.destination}; "
                    "wait for it to end, or choose another destination"
                ) from None
            yield

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (KeyboardInterrupt, OSError, FormatError) as error:
            if self._is_intact():
                error.add_note("the same command resumes")
            elif isinstance(error, OSError):
                raise OSError(f"{self._work} was removed while the conversion ran") from error
            raise

    def _is_intact(self) -> bool:
        return self._own.is_dir()

    def _survey(self) -> None:
        """Takes the id of the unfinished job if there is one, and checks what else is there."""
        self._id = self._unfinished_job() or int.from_bytes(os.urandom(6))
        self._own = self._work / f"job-{self._id:012x}"
        tasks = self._tasks()
        self._require_no_other_files(tasks)
        self._require_space(tasks)

    def _tasks(self) -> list[Task]:
        files = self._plan.files
        if not self._plan.is_folder and len(files) == 1:  # a link may lead to another name
            files = [files[0]._replace(name=self._path.name)]
        return [Task.of(file, self._folder, self._own) for file in files]

    def _begin(self) -> None:
        if not self._is_intact():
            self._clear()
            self._own.mkdir()
            with replacing(self._work / JOB) as file:
                file.write(json.dumps(self._plan.fingerprint() | {"id": self._id}).encode())

    def _end(self) -> None:
        if self._is_intact():
            self._clear()

    def _clear(self) -> None:
        (self._work / JOB).unlink(missing_ok=True)
        for path in self._work.glob(".floatx-*"):  # from a run killed as it wrote that
            path.unlink()
        for path in self._work.glob("job-*"):
            shutil.rmtree(path, ignore_errors=True)

    def _withdraw(self, files: list[Path]) -> None:
        for file in files:
            file.unlink()
            _remove_empty([folder for folder in file.parents if self._folder in folder.parents])

    def _require_outside_source(self) -> None:
        for place in (self._path, *self._path.parents):
            if place.exists() and any(map(place.samefile, self._plan.sources)):
                within = "" if place == self._path else "within "
                raise ValueError(
                    f"{self._plan.destination} is {within}the source, which floatx never writes to"
                )

    def _unfinished_job(self) -> int | None:
        """Its id. One that this plan cannot carry on with is an error."""
        if not (self._work / JOB).exists():
            return None
        then, now = read_json(self._work / JOB), self._plan.fingerprint()
        if type(id := then.pop("id", None)) is int and then == now:
            return id if (self._work / f"job-{id:012x}").is_dir() else None
        stamps = then.get("source")
        if then.get("options") != now["options"]:
            change = f"had the options {brief(then.get('options'))}, not {now['options']}"
        elif id and isinstance(stamps, dict) and stamps != now["source"]:
            name = min(n for n in stamps | now["source"] if stamps.get(n) != now["source"].get(n))
            change = f"had a source that has changed since: {brief(name)} differs"
        else:
            change = "had another source, or was made by another version of floatx"
        leftover = self._folder if self._plan.is_folder else self._work
        raise FileExistsError(
            f"the unfinished conversion to {self._plan.destination} {change}; "
            f"remove {leftover} to start afresh"
        )

    def _require_no_other_files(self, tasks: list[Task]) -> None:
        ours = set(published(self._folder, self._own).values())
        if not self._plan.is_folder:
            for final in (task.final for task in tasks):
                if os.path.lexists(final) and final not in ours:
                    raise _in_the_way(self._plan.destination if final == self._path else final)
            return
        if self._is_intact():
            ours |= {p for file in (*ours, *(t.final for t in tasks)) for p in file.parents}
        for found in self._path.rglob("*"):
            name = found.relative_to(self._path)
            if not (found in ours or name.parts[0] == WORK or any(map(is_the_systems, name.parts))):
                raise FileExistsError(
                    f"{self._plan.destination} already holds {brief(str(name))}; "
                    "choose a new or empty folder"
                )

    def _require_space(self, tasks: list[Task]) -> None:
        needed = sum(task.file.nbytes - task.bytes_present() for task in tasks)
        needed += self._plan.scratch_bytes - sum(p.stat().st_size for p in self.scratch.glob("*"))
        free = (disk := shutil.disk_usage(self._nearest)).free
        if needed > free and (free or disk.total):  # FUSE may give 0 for both
            raise OSError(
                errno.ENOSPC,
                f"{self._plan.destination} needs {needed:,} more bytes; its disk has {free:,} free",
            )


def is_unfinished(destination: Path) -> bool:
    path = Path(os.path.realpath(destination))
    return (path / WORK).exists() or path.with_name(path.name + WORK).exists()


def require_free(file: Path) -> None:
    """The little that can be checked without a plan."""
    path = Path(os.path.realpath(file))
    if path.exists() and not path.with_name(path.name + WORK).exists():
        raise _in_the_way(file)
    _require_writable(next(folder for folder in path.parents if folder.exists()))


def _in_the_way(path: Path) -> FileExistsError:
    return FileExistsError(f"{path} already exists; remove it or choose another name")


def _require_writable(folder: Path) -> None:
    if not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file, so the destination cannot be within it")
    if not os.access(folder, os.W_OK | os.X_OK):
        raise PermissionError(f"the folder {folder} cannot be written to")


def _remove_empty(folders: list[Path]) -> None:
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()
