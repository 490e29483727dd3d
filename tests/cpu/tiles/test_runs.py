"""Short rows are read several at a time, where they lie or copied together."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import floatx as fx
from oracles import sample, whole_blocks
from support import assert_same_bits, guarded, rounded

NAMES = ["q4_0", "q8_1", "q1_0", "gguf_nvfp4", "tcq2", "bfloat16", "mxfp8", "nvfp4", "rowwise4"]
NAMES += ["packed_int"]


@given(
    name=st.sampled_from(NAMES),
    cols=st.integers(1, 640),
    key=st.slices(90),
    side=st.sampled_from(["before", "after"]),
    seed=st.integers(0, 2**32),
)
def test_any_view_of_any_width(isa, name, cols, key, side, seed):
    rng = np.random.default_rng(seed)
    if name == "packed_int":
        case = sample(name, 90, -(-cols // 32) * 32, rng, bits=1 + seed % 8, group_size=32)
    else:
        case = sample(name, 90, whole_blocks(name, cols), rng)
    q, expected = case.build(lambda array: guarded(array, side))[key], case.expected[key]
    assert_same_bits(fx.dequantize(q), expected)
    if len(q):
        rows = rng.integers(len(q), size=200)
        assert_same_bits(fx.get_rows(q, rows, dtype="float16"), rounded(expected[rows], "float16"))
        dense = np.ascontiguousarray(expected)
        bags = rows.reshape(8, 25)
        assert_same_bits(fx.embedding_bag(q, bags), fx.embedding_bag(dense, bags))


@pytest.mark.parametrize("name", ["q4_0", "nvfp4"])
def test_a_run_ends_with_its_matrix(isa, name, rng):
    cache = fx.quantize(rng.normal(size=(3, 50, 64)).astype(np.float32), name)
    expected = np.stack([fx.dequantize(cache[i, j]) for i in range(3) for j in range(37)])
    assert_same_bits(fx.dequantize(cache[:, :37]), expected.reshape(3, 37, 64))
