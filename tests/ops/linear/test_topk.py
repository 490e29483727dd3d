import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import floatx as fx
from support import assert_same_bits


def assert_is_the_sorted_product(x, q, k, **options):
    product = torch.from_numpy(fx.linear(x, q, **options))
    expected = torch.sort(product, descending=True, stable=True)
    scores, rows = fx.topk(x, q, k, **options)
    np.testing.assert_array_equal(rows, expected.indices[..., :k].numpy(), strict=True)
    assert_same_bits(scores, expected.values[..., :k].numpy())


@given(
    n_rows=st.integers(1, 1500),
    share=st.floats(0, 1),
    leading=st.sampled_from([(), (1,), (2, 3), (0,)]),
    activations=st.sampled_from(["float32", "int8"]),
    seed=st.integers(0, 2**32),
)
def test_ties_go_to_the_lower_row(n_rows, share, leading, activations, seed):
    rng = np.random.default_rng(seed)
    distinct = rng.normal(size=(n_rows // 3 + 1, 32)).astype(np.float32)
    q = fx.quantize(rng.choice(distinct, n_rows), "q4_0")
    x = rng.normal(size=(*leading, 32)).astype(np.float32)
    assert_is_the_sorted_product(x, q, round(n_rows * share**3), activations=activations)


@pytest.mark.parametrize("name", ["q8_0", "rowwise4", "mxfp4", "float8_e4m3fn", "tcq3"])
def test_formats_and_many_queries(name, rng):
    q = fx.quantize(rng.normal(size=(1300, 128)).astype(np.float32), name)
    x = rng.normal(size=(600 if name == "q8_0" else 5, 128)).astype(np.float32)
    assert_is_the_sorted_product(x, q, 10, activations="int8")


@pytest.mark.parametrize("k", [1, 4, 700])
def test_every_kind_of_score(k):
    table = np.linspace(-9, 9, 700, dtype=np.float32)[:, None]  # each row beats all before it
    table[[3, 300, 301, 302, 500, 650], 0] = [np.nan, np.inf, -np.inf, 1e-44, -np.nan, 0]
    assert_is_the_sorted_product(np.float32([[1], [-1], [0]]), fx.QArray(table, "float32"), k)


def test_tensors_in_and_out():
    scores, rows = fx.topk(torch.ones(2), fx.QArray(np.float32([[1, 0], [3, 1]]), "float32"), 1)
    assert torch.equal(scores, torch.tensor([4.0])) and torch.equal(rows, torch.tensor([1]))


@pytest.mark.parametrize(("scores", "limit"), [("random", 4e6), ("equal", 4e6), ("rising", 16e6)])
def test_memory_does_not_follow_the_table(scores, limit, rng):
    codes = rng.integers(*((-127, 128) if scores == "random" else (1, 2)), (100_000, 32), np.int8)
    scale = np.arange(len(codes), dtype=np.float32) if scores == "rising" else None
    q, x = fx.QArray(codes, "int8", scale=scale), rng.random((32, 32), np.float32)
    tracemalloc.start()
    fx.topk(x, q, 10, activations="int8")
    _, most = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert most < limit


@pytest.mark.parametrize(
    ("k", "error"), [(-1, ValueError), (3, ValueError), (1.0, TypeError), (True, TypeError)]
)
def test_bad_k(k, error):
    with pytest.raises(error, match="k must be"):
        fx.topk(np.ones(4), fx.QArray(np.ones((2, 4), np.float32), "float32"), k)


@pytest.mark.parametrize("k", [np.array(1.7), torch.tensor(1.7)])
def test_k_is_not_rounded(k):
    with pytest.raises(TypeError, match="integer"):
        fx.topk(np.ones(4), fx.QArray(np.ones((2, 4), np.float32), "float32"), k)
