"""The checkpoint layouts, most of which decode through a transposition in shared memory."""

import numpy as np
import pytest
from devices import assert_same, gpu

import floatx as fx
from oracles import checkpoint
from oracles.adjusted import CASES, adjusted


@pytest.mark.parametrize(
    ("name", "variant"),
    [
        ("gptq", {"bits": 3, "version": 1}),
        ("gptq", {"bits": 8, "shuffled": True}),
        ("gptq", {"bits": 2, "version": 1, "group_size": 32}),
        ("awq", {"group_size": 128}),
        ("packed_int", {"bits": 8, "shuffled": True}),
        ("packed_int", {"bits": 5, "biased": True}),
        ("awq", {"signed": True, "interleaved": False}),
        ("packed_int", {"signed": True, "interleaved": True}),
        ("nvfp4_transposed", {"experts": (2,)}),
        ("bnb4", {"nested": True}),
        ("mxfp4_transposed", {"experts": (2,)}),
    ],
)
def test_checkpoint_variants(name, variant, rng):
    case = checkpoint.sample(fx.formats()[name], 40, 170, rng, **variant)
    assert_same(fx.dequantize(case.build(gpu)), case.expected)
    assert_same(fx.dequantize(case.q[..., 3:38, :].to("cuda")), case.expected[..., 3:38, :])


@pytest.mark.parametrize(("name", "cols", "options"), CASES[:4] + CASES[6::3] + CASES[-1:], ids=str)
def test_adjustments(name, cols, options, rng):
    case = adjusted(name, (4, cols), rng, **options)
    assert_same(fx.dequantize(case.build(gpu)), case.expected)
    assert_same(fx.dequantize(case.q[::-2].to("cuda")), case.expected[::-2])


def test_a_product_and_bags_with_adjustments(rng):
    case = adjusted("int8", (4, 512), rng, **CASES[-1][2])
    q, x = case.build(gpu), rng.normal(size=(2, 512)).astype(np.float32)
    np.testing.assert_allclose(fx.linear(gpu(x), q).get(), x @ case.expected.T, atol=0.02)
    assert_same(fx.embedding_bag(q, [[3], [1]], mode="max"), case.expected[[3, 1]])
