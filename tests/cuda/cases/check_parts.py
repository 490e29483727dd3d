"""The checkpoint layouts, most of which decode through a transposition in shared memory."""

import pytest
from devices import assert_same, gpu

import floatx as fx
from oracles import checkpoint


@pytest.mark.parametrize(
    ("name", "variant"),
    [
        ("gptq", {"bits": 3, "version": 1}),
        ("gptq", {"bits": 8, "shuffled": True}),
        ("gptq", {"bits": 2, "version": 1, "group_size": 32}),
        ("awq", {"group_size": 128}),
        ("packed_int", {"bits": 8, "shuffled": True}),
        ("packed_int", {"bits": 5, "biased": True}),
        ("bnb4", {"nested": True}),
        ("mxfp4_transposed", {"experts": (2,)}),
    ],
)
def test_checkpoint_variants(name, variant, rng):
    case = checkpoint.sample(fx.formats()[name], 40, 170, rng, **variant)
    assert_same(fx.dequantize(case.build(gpu)), case.expected)
    assert_same(fx.dequantize(case.q[..., 3:38, :].to("cuda")), case.expected[..., 3:38, :])
