"""`attention`'s arguments, and its agreement with PyTorch."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import floatx as fx
from oracles.attention import assert_attends
from support import DATA, assert_same_bits, rounded


@pytest.fixture
def operands(rng):
    return [rng.standard_normal((2, *s, 128), np.float32) for s in ((6, 5), (2, 40), (2, 40))]


@pytest.mark.parametrize("format", ["bfloat16", "q4_0", "tcq3", "mxfp8", "rowwise4"])
@pytest.mark.parametrize("kind", ["none", "bool", "float", "causal"])
def test_against_pytorch(format, kind, operands, rng):
    torch = pytest.importorskip("torch")
    query, *cached = map(torch.from_numpy, operands)
    cached = [x.bfloat16() if format == "bfloat16" else fx.quantize(x, format) for x in cached]
    dense = [x.float() if format == "bfloat16" else fx.dequantize(x) for x in cached]
    noise = torch.from_numpy(rng.standard_normal((2, 1, 5, 40), np.float32))
    masks = {"none": None, "bool": noise > 0, "float": noise}
    mask = masks.get(kind, torch.ones(5, 40, dtype=bool).tril(35))
    expected = torch.nn.functional.scaled_dot_product_attention(
        query, *dense, mask, enable_gqa=True
    )
    actual = fx.attention(query, *cached, mask=masks.get(kind), causal=kind == "causal")
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)


def test_views_of_a_longer_cache(operands):
    query, keys, values = operands
    cache = fx.zeros((2, 2, 100, 128), "tcq3")
    fx.set_rows(cache, range(40), keys)
    by_token = np.ascontiguousarray(values.swapaxes(1, 2)).swapaxes(1, 2)
    for v in (by_token, values[..., ::-1, ::2], values.astype(">f4"), values.astype(float)):
        actual = fx.attention(query[:, ::-1], cache[:, :, :40], v, return_lse=True)
        assert_attends(actual, query[:, ::-1], cache[:, :, :40], v)


def test_a_checkpoints_own_layout(rng):
    stacks = {}
    for expected in sorted((DATA / "layouts").glob("*/expected.safetensors")):
        if (folder := expected.with_name("input")).joinpath("config.json").exists():
            weights = (q for q in fx.load(folder).values() if isinstance(q, fx.QArray))
            stacks |= {q.format: q for q in weights if q.ndim == 3}
    assert "checkpoint" in {fx.formats()[name].family for name in stacks}
    for q in stacks.values():
        query = rng.standard_normal((len(q), 2, q.shape[-1])) / abs(np.asarray(q)).max()
        assert_attends(fx.attention(query, q, q, return_lse=True), query, q, q)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_dtype_and_out(dtype, operands):
    expected = rounded(fx.attention(*operands), dtype)
    assert_same_bits(fx.attention(*operands, dtype=dtype), expected)
    out = np.empty(expected.shape[::-1], expected.dtype).T
    assert fx.attention(*operands, out=out) is out
    assert_same_bits(out, expected)


def test_out_may_be_an_input(rng):
    x = rng.standard_normal((3, 1, 200, 16), np.float32)
    expected = fx.attention(*x)
    for i in range(3):
        given = x.copy()
        assert_same_bits(fx.attention(*given, out=given[i]), expected)


def test_nothing_to_see_or_to_ask(operands):
    query, keys, values = operands
    for tokens, mask in ((slice(0), None), (slice(None), False), (slice(None), -np.inf)):
        cached = keys[:, :, tokens], values[:, :, tokens]
        result, lse = fx.attention(query, *cached, mask=mask, return_lse=True)
        assert result.shape == query.shape and not result.any() and np.isneginf(lse).all()
    assert fx.attention(query[:, :, :0], keys, values).shape == (2, 6, 0, 128)
    assert fx.attention(query[:0], keys[:0], values[:0]).shape == (0, 6, 5, 128)


def test_the_least_float_hides_as_in_transformers(operands):
    shown = np.arange(40) % 3 == 0
    mask = np.where(shown, 0, ml_dtypes.finfo("bfloat16").min).astype(ml_dtypes.bfloat16)
    assert_same_bits(fx.attention(*operands, mask=mask), fx.attention(*operands, mask=shown))


@pytest.mark.parametrize("shape", [(4000,), (4000, 1)])
def test_a_broadcast_mask_stays_small(shape):
    x = np.ones((1, 4000, 4), np.float32)
    mask = np.broadcast_to(np.ones(shape, bool), (4000, 4000))
    tracemalloc.start()
    assert (fx.attention(x, x, x, mask=mask) == 1).all()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"query": np.ones((2, 5, 5, 128))}, ValueError, "query has 5 heads, not a multiple of"),
        ({"query": np.ones((6, 5, 128))}, ValueError, r"query .* need \[2, heads, n, 128\]"),
        ({"query": np.ones((1, 6, 5, 128))}, ValueError, "query has shape"),
        ({"query": np.ones((2, 6, 5, 64))}, ValueError, "query has shape"),
        ({"query": np.ones((2, 6, 5, 128), int)}, TypeError, "query must be float32"),
        ({"keys": np.ones((40, 128))}, ValueError, "keys has shape"),
        ({"keys": None}, TypeError, "keys must be an array"),
        ({"values": np.ones((2, 2, 39, 128))}, ValueError, "values has shape"),
        ({"mask": np.ones((5, 39), bool)}, ValueError, "mask has shape"),
        ({"mask": np.ones((1, 2, 6, 5, 40), bool)}, ValueError, "mask has shape"),
        ({"mask": np.ones(40, int)}, TypeError, "mask must be booleans or floats"),
        ({"scale": np.nan}, ValueError, "scale must be"),
        ({"scale": "1"}, TypeError, "scale must be"),
        ({"softcap": 0}, ValueError, "softcap must be"),
        ({"dtype": "int8"}, ValueError, "dtype must be"),
        ({"out": np.ones(3, np.float32)}, ValueError, "out has shape"),
        ({"threads": 0}, ValueError, "threads must be"),
    ],
)
def test_bad_arguments(change, error, message, operands):
    with pytest.raises(error, match=message):
        fx.attention(**dict(zip(("query", "keys", "values"), operands, strict=True)) | change)
