"""How every figure is taken: one process, contenders alternating, medians."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from floatx import _cpu

Contenders = Mapping[str, Callable[[], object]]


@dataclass
class Result:
    """One case. `speeds` is in `unit`, more being better, and its first entry is floatx's."""

    case: str
    speeds: dict[str, float]
    targets: dict[str, float] = field(default_factory=dict)
    """The least ratio wanted against each named contender."""
    unit: str = "G values/s"

    def ratios(self) -> dict[str, float]:
        (_, ours), *others = self.speeds.items()
        return {name: ours / speed for name, speed in others}


def seconds(contenders: Contenders, rounds: int = 9, calls: int = 1) -> dict[str, float]:
    """The median time of one call of each. Each round times `calls` calls of each in turn."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, run in contenders.items():
            start = time.perf_counter()
            for _ in range(calls):
                run()
            times[name].append((time.perf_counter() - start) / calls)
    return {name: statistics.median(samples[1:]) for name, samples in times.items()}


def race(work: float, contenders: Contenders, rounds: int = 9, calls: int = 1) -> dict[str, float]:
    """The speed of each contender, in 10^9 units of `work` a second."""
    return {name: work / t / 1e9 for name, t in seconds(contenders, rounds, calls).items()}


def assert_same_bits(ours: np.ndarray, theirs: np.ndarray) -> None:
    np.testing.assert_array_equal(ours.view(f"u{ours.itemsize}"), theirs.view(f"u{ours.itemsize}"))


@contextmanager
def forced_isa(isa: str) -> Iterator[None]:
    previous = _cpu.active_isa()
    _cpu.force_isa(isa)
    try:
        yield
    finally:
        _cpu.force_isa(previous)


def on_isa(isa: str, run: Callable[[], object]) -> Callable[[], object]:
    """`run` as a contender that uses one ISA."""

    def contender() -> object:
        with forced_isa(isa):
            return run()

    return contender
