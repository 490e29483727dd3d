"""embedding_bag and the packing of fused rows, against PyTorch (FBGEMM) on the same memory."""

import itertools
import statistics
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch

import floatx as fx

from .harness import Result, race

WIDTHS, HEIGHTS = (16, 64, 100, 128), (10_000, 4_000_000)
N_BAGS, BAG_LENGTH, ROUNDS = 2048, 40, 21
UNIT = "M rows/s"
TORCH_NAMES = {"rowwise8": "byte", "rowwise4": "4bit", "rowwise2": "2bit"}

rng = np.random.default_rng(0)

Lookup = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def torch_operator(format: str, verb: str) -> Callable[..., torch.Tensor]:
    return getattr(torch.ops.quantized, f"embedding_bag_{TORCH_NAMES[format]}_{verb}")


def make_table(format: str, rows: int, cols: int) -> torch.Tensor:
    """Repeats 10,000 random rows, which takes less time and makes no look-up cheaper."""
    values = rng.standard_normal((HEIGHTS[0], cols), np.float32)
    stored = fx.quantize(values, format).data if format in TORCH_NAMES else values.astype(format)
    return torch.from_numpy(np.tile(stored, (rows // len(stored), 1)))


def with_fresh_indices(lookup: Lookup, rows: int) -> Callable[[], torch.Tensor]:
    batches = iter(torch.from_numpy(rng.integers(0, rows, (ROUNDS + 1, N_BAGS * BAG_LENGTH))))
    offsets = torch.arange(N_BAGS) * BAG_LENGTH
    return lambda: lookup(next(batches), offsets)


def look_up(format: str, rows: int, cols: int, threads: int, target: float | None) -> Result:
    torch.set_num_threads(threads)
    table = make_table(format, rows, cols)
    ours = partial(fx.embedding_bag, fx.QArray(table, format), threads=threads)
    if format in TORCH_NAMES:
        theirs = partial(torch_operator(format, "rowwise_offsets"), table)
    else:

        def theirs(indices: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
            return torch.nn.functional.embedding_bag(indices, table, offsets, mode="sum")

    bags = torch.randint(rows, (400,)), torch.arange(10) * BAG_LENGTH
    expected = theirs(*bags)
    torch.testing.assert_close(ours(*bags).to(expected.dtype), expected, rtol=1e-3, atol=1e-4)

    contenders = {
        "floatx": with_fresh_indices(ours, rows),
        "PyTorch": with_fresh_indices(theirs, rows),
    }
    speeds = race(1000 * N_BAGS * BAG_LENGTH, contenders, ROUNDS)
    case = f"{format}, {rows:,} x {cols}, {threads} thread{'s' * (threads > 1)}"
    return Result(case, speeds, {"PyTorch": target} if target else {}, UNIT)


def grid(formats: list[str], threads: int = 1, target: float | None = 1) -> Iterator[Result]:
    for format, rows, cols in itertools.product(formats, HEIGHTS, WIDTHS):
        yield look_up(format, rows, cols, threads, target)


def fused() -> Iterator[Result]:
    results = list(grid(["rowwise8", "rowwise4"]))
    yield from results
    means = {n: statistics.geometric_mean(r.speeds[n] for r in results) for n in results[0].speeds}
    yield Result("geometric mean", means, {"PyTorch": 1.25}, UNIT)


def two_bits() -> Iterator[Result]:
    return grid(["rowwise2"], target=None)


def two_threads() -> Iterator[Result]:
    return grid(["rowwise4"], threads=2, target=1.7)


def floats() -> Iterator[Result]:
    return grid(["float32", "float16"])


def packing() -> Iterator[Result]:
    torch.set_num_threads(1)
    for dtype, cols in itertools.product((np.float32, np.float16), WIDTHS):
        x = torch.from_numpy(rng.random((2**24 // cols, cols), np.float32).astype(dtype))
        for format in TORCH_NAMES:
            contenders = {
                "floatx": partial(fx.quantize, x, format, threads=1),
                "PyTorch": partial(torch_operator(format, "prepack"), x),
            }
            assert torch.equal(contenders["floatx"]().data, contenders["PyTorch"]())
            speeds = race(x.numel(), contenders, rounds=5)
            yield Result(f"{dtype.__name__} to {format}, width {cols}", speeds, {"PyTorch": 1})


CASES = [fused, two_bits, two_threads, floats, packing]
