"""Whether the cost of a few rows grows with the table, on views and with strided scales."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

import floatx as fx

from .harness import Result, race

ROWS, COLS, N_NAMED = 4000, 64, 16
SIZES = {"1000x": 1000 * ROWS, "10x": 10 * ROWS, "1x": ROWS}
ROUNDS, CALLS = 21, 20

rng = np.random.default_rng(0)


def in_columns(rows: int) -> fx.QArray:
    both = np.ones((rows, 2), np.float32)
    return fx.QArray(np.ones((rows, COLS), np.uint8), "uint8", scale=both[:, 0], bias=both[:, 1])


def transposed(rows: int) -> fx.QArray:
    scale = np.ones((2, rows), np.float32).T
    return fx.QArray(np.ones((rows, COLS), np.int8), "int8", scale=scale)


def mxfp4(*leading: int) -> fx.QArray:
    codes, scale = (np.full((*leading, n), 127, np.uint8) for n in (COLS // 2, COLS // 32))
    return fx.QArray(codes, "mxfp4", scale=scale)


TABLES: dict[str, Callable[[int], fx.QArray]] = {
    "scale and bias as columns": in_columns,
    "transposed scales": transposed,
    "table[::2]": lambda rows: mxfp4(2 * rows)[::2],
    "cache[:, :n]": lambda rows: mxfp4(4, rows // 2)[:, : rows // 4],
}


def with_fresh_indices(verb: Callable[..., object], q: fx.QArray) -> Callable[[], object]:
    batches = iter(rng.integers(0, q.shape[-2], ((ROUNDS + 1) * CALLS, N_NAMED)))
    return lambda: verb(q, next(batches))


def growth() -> Iterator[Result]:
    """Each speed is that of the largest table, set against the smaller ones."""
    for name, make in TABLES.items():
        tables = {size: make(rows) for size, rows in SIZES.items()}
        leading = tables["1x"].shape[:-2]
        verbs = {
            "get_rows": fx.get_rows,
            "set_rows": partial(fx.set_rows, x=np.ones((*leading, N_NAMED, COLS), np.float32)),
        }
        if not leading:
            verbs["embedding_bag"] = partial(fx.embedding_bag, offsets=np.array([0]))
        for verb_name, verb in verbs.items():
            contenders = {size: with_fresh_indices(verb, q) for size, q in tables.items()}
            speeds = race(1e6, contenders, ROUNDS, CALLS)
            yield Result(f"{verb_name}, {name}", speeds, {"1x": 0.5}, "k calls/s")


CASES = [growth]
