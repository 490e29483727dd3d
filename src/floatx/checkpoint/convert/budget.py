"""Gives the matrices of a GGUF file the types that cost least in all, within a size."""

import math
import numbers
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from floatx._base.arrays import Array
from floatx._registry.formats import BY_GGUF_TYPE
from floatx.checkpoint.files import gguf
from floatx.checkpoint.files.llama_cpp import TYPES

from . import mixes
from .encoded import GgufBlocks
from .plan import Plan
from .sizes import in_bytes
from .tensors import OutputTensor

START = mixes.MIXES["Q8_0"]
"""A plan for a size is first made with this mix, which is the largest."""
_FORMATS = sorted(
    (format for number, format in BY_GGUF_TYPE.items() if number in TYPES and format.encodes_on),
    key=lambda format: format.bits,
)
_TOLERANCE = 0.01
_STEPS_A_TENSOR, _FEWEST_STEPS, _MOST_STEPS = 400, 1 << 15, 1 << 18
"""Sizes are rounded up to whole steps of the budget, so a tensor wastes less than one."""


class Budget(NamedTuple):
    """One of the two is given."""

    n_bytes: int | None
    bits: float | None

    @classmethod
    def of(cls, size: Any, bits: Any) -> "Budget | None":
        if bits is None:
            return None if size is None else cls(in_bytes(size, "size"), None)
        if size is not None:
            raise ValueError("give a size or bits, not both")
        if isinstance(bits, bool) or not isinstance(bits, numbers.Real):
            raise TypeError(f"bits must be a number, not {bits!r}")
        if not 0 < float(bits) <= 64:
            raise ValueError(f"bits must be a number such as 3.5, not {bits}")
        return cls(None, float(bits))


class Sizing:
    """Making one checks that the budget can be met. `plan` has the types of `START`."""

    def __init__(self, plan: Plan, budget: Budget) -> None:
        self._plan, choices = plan, plan.choices
        self._free = {
            output.source.name: output
            for output in choices.outputs
            if output.format == START.base and output.source.name not in choices.request.overridden
        }
        self.candidates = {
            name: [f.name for f in _FORMATS if not output.source.shape[-1] % f.block]
            for name, output in self._free.items()
        }
        self.smallest = self._typed({name: found[0] for name, found in self.candidates.items()})
        n_values = plan.summary({}).n_values
        self.n_bytes = budget.n_bytes or int((budget.bits or 0) * n_values / 8)
        least, most = self.smallest.nbytes, plan.nbytes
        if not least <= self.n_bytes <= most / (1 - _TOLERANCE):
            low, high = math.ceil(800 * least / n_values), math.floor(800 * most / n_values)
            raise ValueError(
                f"this model's file can have {least:,} to {most:,} bytes, which is {low / 100} to "
                f"{high / 100} bits a value, but not {self.n_bytes:,}"
            )

    def best(self, costs: Mapping[str, Array]) -> Plan:
        """`costs` has a number for each of a matrix's candidates."""
        step = gguf.alignment(self._plan.choices.metadata)
        sizes = [
            -np.array([-_retyped(self._free[name], f).nbytes // step for f in formats]) * step
            for name, formats in self.candidates.items()
        ]
        extras, spare = [s - s[0] for s in sizes], self.n_bytes - self.smallest.nbytes
        slack = _TOLERANCE * self.n_bytes
        while True:
            picks = cheapest(extras, [costs[name] for name in self.candidates], spare, slack)
            chosen = zip(self.candidates.items(), picks, strict=True)
            plan = self._typed({name: formats[pick] for (name, formats), pick in chosen})
            if plan.nbytes <= self.n_bytes:
                break
            spare = max(spare - (plan.nbytes - self.n_bytes), 0)  # more parts have more headers
        if plan.nbytes < self.n_bytes - slack:
            note = f"no choice of types comes within {_TOLERANCE:.0%} of {self.n_bytes:,} bytes"
            return plan._replace(notes=[*plan.notes, note])
        return plan

    def _typed(self, formats: Mapping[str, str]) -> Plan:
        """The file is labelled by the type that has the most values."""
        shares = Counter({START.base: 0})
        for name, format in formats.items():
            shares[format] += math.prod(self._free[name].source.shape)
        return self._plan.revised(
            lambda output: _retyped(output, formats.get(output.source.name, output.format)),
            metadata=gguf.relabelled(self._plan.choices.metadata, shares.most_common(1)[0][0]),
        )


def _retyped(output: OutputTensor, format: str) -> OutputTensor:
    if format == output.format:
        return output
    if isinstance(output, GgufBlocks):
        return replace(output, format=format)
    return GgufBlocks(output.source, format, None)


def cheapest(sizes: Sequence[Array], costs: Sequence[Array], most: int, slack: float) -> list[int]:
    """One option for each item, with the least cost in all among those whose sizes add up to at
    most `most`, and come within `slack` of it if any do. Each item's first option has size 0."""
    n_steps = min(max(_STEPS_A_TENSOR * len(sizes), _FEWEST_STEPS), _MOST_STEPS)
    step = max(-(-most // n_steps), math.gcd(*(int(s) for item in sizes for s in item)), 1)
    lengths, n_steps = [-(-item // step) for item in sizes], most // step

    # After each item: the least cost of each length, the bytes behind it, and the option taken.
    best, exact = np.full(n_steps + 1, np.inf), np.zeros(n_steps + 1, np.int64)
    best[0], taken = 0, np.zeros((len(sizes), n_steps + 1), np.uint8)
    for item, picks in enumerate(taken):
        before, best = best, np.full_like(best, np.inf)
        for option, length in enumerate(lengths[item]):
            trial = before[: max(n_steps + 1 - length, 0)] + costs[item][option]
            is_better = trial < best[length:]
            best[length:][is_better], picks[length:][is_better] = trial[is_better], option
        exact = exact[np.arange(n_steps + 1) - lengths[item][picks]] + sizes[item][picks]

    is_near = np.isfinite(best) & (exact >= most - slack)
    end = int(np.where(is_near, best, np.inf).argmin() if is_near.any() else best.argmin())
    chosen = []
    for item in reversed(range(len(sizes))):
        chosen.append(int(taken[item, end]))
        end -= lengths[item][chosen[-1]]
    return chosen[::-1]
