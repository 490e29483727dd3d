"""Random tensors with the values that someone else's code gives them.

Each family of formats has a module here with `sample(format, rows, cols, rng) -> Sample`. The
harness walks `floatx.formats()`, so a format without one fails.
"""

import importlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import floatx as fx
from floatx._registry.formats import REGISTRY


class Sample(NamedTuple):
    build: Callable[[Callable], fx.QArray]
    """Makes the QArray, passing each of its arrays through the given function first."""
    expected: np.ndarray
    """float32"""

    @property
    def q(self):
        return self.build(lambda array: array)


def sample(name, rows, cols, rng, **variant):
    format = REGISTRY[name]
    oracle = importlib.import_module(f"oracles.{format.family}")
    return oracle.sample(format, rows, cols, rng, **variant)


def whole_blocks(name, cols):
    """`cols`, rounded up to a width that the format can have."""
    unit = REGISTRY[name].block_values
    return -(-cols // unit) * unit
