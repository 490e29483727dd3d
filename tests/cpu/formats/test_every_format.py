"""The harness: each format in the list, on each ISA, bit for bit against its oracle."""

import pickle
from functools import partial

import numpy as np
import pytest

import floatx as fx
from oracles import sample, whole_blocks
from support import EMULATED, OUTPUTS, assert_same_bits, guarded, misaligned, rounded

pytestmark = pytest.mark.parametrize("name", fx.formats())

# Every remainder of the widest vector pair, and both sides of a tile's end.
TAILS = (
    [1, 15, 33, 258] if EMULATED else [*range(1, 35), *range(64, 225, 32), 255, 256, 257, 300, 576]
)


def test_random_bytes(isa, name, rng):
    case = sample(name, 4 if EMULATED else 48, 1024, rng)
    for dtype in OUTPUTS:
        assert_same_bits(fx.dequantize(case.q, dtype=dtype), rounded(case.expected, dtype), dtype)


def test_every_tail_stays_inside_its_buffers(isa, name, rng):
    for cols in sorted({whole_blocks(name, cols) for cols in TAILS}):
        case = sample(name, 3, cols, rng)
        for side, dtype in (("after", "bfloat16"), ("after", "float32"), ("before", "float16")):
            q, expected = case.build(partial(guarded, side=side)), rounded(case.expected, dtype)
            out = guarded(np.zeros_like(expected), side)
            assert_same_bits(fx.dequantize(q, out=out), expected, f"{cols=}")
            assert_same_bits(fx.get_rows(q, [1, 2, 0], out=out), expected[[1, 2, 0]], f"{cols=}")


def test_odd_addresses(isa, name, rng):
    case = sample(name, 3, 768, rng)
    for dtype in OUTPUTS:
        expected = rounded(case.expected, dtype)
        out = misaligned(np.zeros_like(expected), 3)
        assert_same_bits(fx.dequantize(case.build(misaligned), out=out), expected)


def test_slices_and_pickles(name, rng):
    case = sample(name, 9, 512, rng)
    for key in (slice(2, 7), slice(None, None, -2), slice(4, 4), 5, -1):
        part = case.q[key]
        assert_same_bits(np.asarray(part), case.expected[key], f"{key=}")
        assert_same_bits(np.asarray(pickle.loads(pickle.dumps(part))), case.expected[key])
