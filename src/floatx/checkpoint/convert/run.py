"""Carries out a plan."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from floatx._base.errors import FormatError

from .cluster import write_on_cluster
from .destination import Destination
from .plan import Plan
from .summary import Summary
from .task import Task
from .tensors import UnconvertibleError
from .write import require_unchanged, write_file

Progress = Callable[[int, int], object]


def carry_out(
    plan: Plan,
    destination: Destination,
    threads: int | None,
    client: Any,
    progress: Progress,
    prepare: Callable[[Path], Plan] | None = None,
) -> Summary:
    """`prepare` gives the plan its final form. It gets a folder that lasts as long as the job."""
    with destination.owned():
        try:
            if prepare:
                destination.scratch.mkdir(exist_ok=True)
                plan = prepare(destination.scratch)
            tasks, total = destination.settle(plan), plan.nbytes
            shards, rest = tasks[: len(plan.shards)], tasks[len(plan.shards) :]
            if client is None:
                _write_here(shards, threads, 0, lambda done: progress(done, total))
            else:
                write_on_cluster(client, shards, threads, lambda done: progress(done, total))
            require_unchanged(set(plan.inputs.values()))
        except (FormatError, UnconvertibleError):  # these weights could never be finished
            destination.discard()
            raise
        destination.require_finished(shards)
        written = sum(file.nbytes for file in plan.shards)
        _write_here(rest, threads, written, lambda done: progress(done, total))
        destination.require_finished(rest)
        return plan.summary({n: sums for task in shards for n, sums in task.read_note()[1].items()})


def _write_here(
    tasks: list[Task], threads: int | None, done: int, report: Callable[[int], object]
) -> None:
    for task in tasks:
        write_file(task, threads, lambda n_bytes: report(done + n_bytes))  # noqa: B023
        done += task.file.nbytes
        report(done)
