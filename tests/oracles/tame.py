"""Matrices of every format whose values can be summed, unlike those of random bytes."""

from unittest import mock

import ml_dtypes
import numpy as np

import floatx as fx
from floatx._registry.formats import REGISTRY
from oracles import sample
from oracles.element import SCHEMES
from support import guarded


def is_tame(rows):
    largest = abs(rows).max(axis=1)
    return (largest > 1e-25) & (largest < 1e25)


def ordinary_scales(shape, rng):
    return rng.normal(size=shape).astype(np.float32)


def weights(name, rows, cols, rng, **variant):
    """A matrix and its values in float64. Rows that would overflow a sum are NaN."""
    format = REGISTRY[name]
    family = format.family
    if family == "gguf" and not format.row_extra_bytes:
        blocks = sample(name, 256, format.block, rng)
        picks = rng.choice(np.flatnonzero(is_tame(blocks.expected)), (rows, cols // format.block))
        q = fx.QArray(guarded(blocks.q.data[picks].reshape(rows, -1)), name)
        return q, blocks.expected[picks].reshape(rows, cols).astype(np.float64)
    if family in ("dense", "element"):  # random bytes would leave no row finite
        values = rng.normal(size=(rows, cols)).astype(np.float32)
        if family == "dense":
            q = fx.QArray(values.astype(getattr(ml_dtypes, name, name)), name)
        elif name in SCHEMES:
            q = fx.quantize(values, name)
        else:
            q = fx.quantize(abs(values) if "e8m0" in name else values, name, scale=0.37)
        return q, fx.dequantize(q).astype(np.float64)
    with mock.patch("oracles.checkpoint.random_scales", ordinary_scales):
        case = sample(name, rows, cols, rng, **variant)
    with np.errstate(all="ignore"):
        dense = case.expected.astype(np.float64)
    dense[~is_tame(dense)] = np.nan
    return case.build(guarded), dense
