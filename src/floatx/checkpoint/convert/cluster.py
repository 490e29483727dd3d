"""Shares the shards of a conversion among the workers of a Dask cluster."""

from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any

from floatx._base.errors import FormatError
from floatx._base.version import __version__

from .task import Task
from .write import sources_of, write_file

_POLL_SECONDS = 1


def check_client(client: Any) -> None:
    if not all(hasattr(client, name) for name in ("submit", "cancel", "status")):
        hint = f"; pass Client({client!r})" if isinstance(client, str) else ""
        raise TypeError(f"client must be a distributed.Client, not {type(client).__name__}{hint}")
    if client.status != "running":
        raise ValueError(f"client is {client.status}, not running")


def write_on_cluster(
    client: Any, tasks: list[Task], threads: int | None, report: Callable[[int], object]
) -> None:
    """Dask gives a dead worker's shard to another, which resumes it from the shared folder."""
    from distributed import KilledWorker, wait

    # The largest first, so that none is left to run alone at the end. Each is one opaque object,
    # because Dask would search an argument's every tuple for tasks of its own.
    waiting = sorted((t for t in tasks if not t.is_finished()), key=lambda t: -t.file.nbytes)
    futures = {
        client.submit(_Job(task, threads, __version__), pure=False, priority=-i): task
        for i, task in enumerate(waiting)
    }
    try:
        while futures:
            with suppress(TimeoutError):
                wait(list(futures), _POLL_SECONDS, "FIRST_COMPLETED")
            for future in [future for future in futures if future.done()]:
                task = futures[future]
                if not task.is_finished():
                    try:
                        future.result()
                    except KilledWorker:
                        raise OSError(f"workers keep dying while they write {task.final}") from None
                del futures[future]
            report(sum(task.bytes_present() for task in tasks))
    except CancelledError:
        raise ConnectionError("the Dask scheduler has gone, or has cancelled the work") from None
    finally:
        if client.status == "running":
            client.cancel(list(futures))


class _Job:
    def __init__(self, task: Task, threads: int | None, version: str) -> None:
        self.task, self.threads, self.version = task, threads, version

    def __call__(self) -> None:
        if self.version != __version__:
            raise OSError(f"a worker has floatx {__version__}, and the client {self.version}")
        if not self.task.partial.parent.is_dir():
            raise FileNotFoundError(
                f"a worker cannot see {self.task.partial.parent}; "
                "all must have the source and the destination at the same paths"
            )
        for source in sources_of(self.task):
            try:
                source.require_unchanged()
            except FormatError:  # which would have the finished shards discarded
                raise OSError(
                    f"a worker sees another size or modification time of {source.path} than the "
                    "client did; all must have the same files, not copies"
                ) from None
        write_file(self.task, self.threads, lambda n_bytes: None)
