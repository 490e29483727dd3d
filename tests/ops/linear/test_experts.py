import numpy as np
import pytest
import torch

import floatx as fx
from oracles import sample


@pytest.fixture
def stack(rng):
    return fx.quantize(rng.normal(size=(6, 9, 64)).astype(np.float32), "q4_0")


def by_einsum(x, dense, experts, bias=0):
    x = x if x.ndim > experts.ndim else x[..., None, :]
    return np.einsum("...k,...nk->...n", x.astype(np.float64), dense[experts]) + bias


@pytest.mark.parametrize("leading", [(), (1,), (2, 35), (0,)])
@pytest.mark.parametrize("n", [0, 1, 3])
@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize(("activations", "tolerance"), [("float32", 1e-4), ("int8", 0.3)])
def test_any_shapes(stack, leading, n, shared, activations, tolerance, rng):
    experts = rng.integers(0, 5, (*leading, n), np.uint8)  # the last is never chosen
    x = rng.normal(size=(*leading, 64) if shared else (*leading, n, 64)).astype(np.float16)
    bias = rng.normal(size=(6, 9))
    actual = fx.linear(x, stack, bias, experts=experts, activations=activations)
    assert actual.shape == (*leading, n, 9)
    expected = by_einsum(x, np.asarray(stack), experts, bias[experts])
    np.testing.assert_allclose(actual, expected, atol=tolerance)


@pytest.mark.parametrize("name", ["float8_e4m3fn", "nvfp4", "packed_int", "nvfp4_transposed"])
def test_stacks_with_scales_beside_them(name, rng):
    if name in ("packed_int", "nvfp4_transposed"):
        q = sample(name, 16, 64, rng, biased=name == "packed_int", experts=(4,)).q
    else:
        q = fx.quantize(
            rng.normal(size=(4, 16, 64)), name, block=(2, 8, 32) if "e4m3" in name else None
        )
    x, experts = rng.normal(size=(5, 64)).astype(np.float32), rng.integers(0, 4, (5, 2))
    expected = by_einsum(x, np.asarray(q), experts)
    assert np.linalg.norm(fx.linear(x, q, experts=experts) - expected) < 1e-5 * np.linalg.norm(
        expected
    )


def test_tensors_out_and_later_writes(stack, rng):
    x, experts = torch.randn(4, 64), torch.tensor([[0, 1]] * 4)
    out = torch.empty(4, 2, 9, dtype=torch.bfloat16)
    assert fx.linear(x, stack, experts=experts, out=out) is out
    assert torch.equal(out, fx.linear(x, stack, experts=experts, dtype=torch.bfloat16))
    fx.set_rows(stack[1], np.arange(9), np.zeros((9, 64)))
    assert not fx.linear(x, stack, experts=experts)[:, 1].any()


@pytest.mark.parametrize(
    ("x", "experts", "error", "message"),
    [
        (
            (2, 64),
            [[0, 1], [6, 0]],
            IndexError,
            r"experts\[1, 0\] is 6, out of range for 6 experts",
        ),
        ((2, 64), [[0, -1], [0, 0]], IndexError, r"experts\[0, 1\] is -1"),
        ((2, 64), [[0.0], [1.0]], TypeError, "experts must be integers"),
        ((3, 64), [[0], [1]], ValueError, r"experts has shape \(2, 1\) and x \(3, 64\)"),
        ((64,), 1, ValueError, r"experts has shape \(\)"),
        ((2, 32), [[0], [1]], ValueError, r"needs \[\.\.\., 64\]"),
    ],
)
def test_bad_arguments(stack, x, experts, error, message):
    with pytest.raises(error, match=message):
        fx.linear(np.zeros(x), stack, experts=experts)


def test_q_and_bias_must_be_stacks(stack):
    with pytest.raises(ValueError, match="stack of matrices"):
        fx.linear(np.zeros(64), stack[0], experts=[0])
    with pytest.raises(ValueError, match=r"bias has shape \(9,\), not \(6, 9\)"):
        fx.linear(np.zeros(64), stack, np.zeros(9), experts=[0])
