"""Carries out a plan."""

from collections.abc import Callable
from typing import Any

from floatx._base.errors import FormatError
from floatx.checkpoint.meter import Squares

from .cluster import write_on_cluster
from .destination import Destination
from .plan import Plan
from .task import Task
from .tensors import UnconvertibleError
from .write import require_unchanged, write_file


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

    with destination.owned():
        shards, rest = destination.tasks[: len(plan.shards)], destination.tasks[len(plan.shards) :]
        try:
            if client is None:
                write_here(shards)
            else:
                write_on_cluster(client, shards, threads, lambda n_bytes: progress(n_bytes, total))
                done = sum(file.nbytes for file in plan.shards)
            require_unchanged(set(plan.inputs.values()))
        except (FormatError, UnconvertibleError):  # these weights could never be finished
            destination.discard()
            raise
        destination.require_finished(shards)
        write_here(rest)
        destination.require_finished(rest)
        return {name: sums for task in shards for name, sums in task.read_note()[1].items()}
