"""The attention kernel, against float64 on the values that each format's oracle decodes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import floatx as fx
from floatx._qarray.qarray import values_of, wrap
from floatx._qarray.values import rebuild
from floatx._registry.formats import REGISTRY
from oracles import whole_blocks
from oracles.attention import assert_attends
from oracles.tame import weights
from support import EMULATED, assert_same_bits, guarded, misaligned

IN_ROWS = [name for name, format in REGISTRY.items() if format.scales != "parts"]


def gaussian(rng, *shape):
    return rng.standard_normal(shape, np.float32)


@pytest.mark.parametrize("name", IN_ROWS)
def test_every_format(name, isa, rng):
    size = whole_blocks(name, 96)
    q, dense = weights(name, 150, size, rng)
    usable = ~np.isnan(dense).any(axis=1)
    keys = values_of(q).gathered(np.flatnonzero(usable))
    arrays, options = keys.apart()
    options |= {n: a[None] if a.ndim == 2 else a for n, a in arrays.items()} | {"shape": None}
    keys, dense = wrap(rebuild(guarded(keys.data[None]), name, **options)), dense[None, usable]
    query = gaussian(rng, 5, 1, size) / np.float32(abs(dense).max())
    assert_attends(fx.attention(query, keys, keys, return_lse=True), query, dense, dense)


@given(st.data())
def test_shapes_and_masks(isa, data):
    rng = np.random.default_rng(data.draw(st.integers(0, 999)))
    size, value_size = (data.draw(st.sampled_from([1, 7, 16, 24, 64, 80, 130])) for _ in "kv")
    kv_heads, group = data.draw(st.integers(1, 2)), data.draw(st.integers(1, 5))
    n = data.draw(st.sampled_from([1, 2, 3, 13]))
    n_tokens = data.draw(st.sampled_from([0, 1, 5, 31, 128, 129, 300]))
    query = guarded(gaussian(rng, 2, kv_heads * group, n, size))
    keys = guarded(gaussian(rng, 2, kv_heads, n_tokens, size).astype(np.float16))
    values = guarded(gaussian(rng, 2, kv_heads, n_tokens, value_size))
    options = {
        "causal": data.draw(st.booleans()),
        "scale": data.draw(st.sampled_from([None, 0, -0.3])),
        "softcap": data.draw(st.sampled_from([None, 0.5, 1e4])),
    }
    if dtype := data.draw(st.sampled_from([None, "bool", "float32", "float16", "float64"])):
        full = (*query.shape[:-1], n_tokens)[data.draw(st.integers(0, 4)) :]
        shape = tuple(1 if data.draw(st.booleans()) else size for size in full)
        shown = np.array(rng.random(shape) < data.draw(st.sampled_from([0.02, 0.7])))
        bias = np.where(shown, rng.normal(size=shape), -np.inf)
        options["mask"] = shown if dtype == "bool" else bias.astype(dtype)
        options["mask"] = guarded(options["mask"]) if shown.size else options["mask"]
    actual = fx.attention(query, keys, values, return_lse=True, **options)
    assert_attends(actual, query, keys, values, **options)


@pytest.mark.parametrize("size", [32, 64, 96, 128, 192])
@pytest.mark.parametrize("formats", [("tcq3", "tcq2"), ("q4_k", "tcq3"), ("tcq2", "q4_0")])
def test_centred_tiles_with_several_tokens_to_a_block(formats, size, isa, rng):
    cache = fx.KVCache(2, size, formats[0], value_format=formats[1], recent=3)
    cache.append(*(gaussian(rng, 2, 2, 140, size) + gaussian(rng, 2, 2, 1, size)))
    for group in (1, 2, 7, 9):
        query = gaussian(rng, 2 * group, 1, size)
        assert_attends(cache.attend(query, return_lse=True), query, *cache.dequantize())


def test_a_long_context_is_the_same_on_any_threads(isa, rng):
    n_tokens = 2100 if EMULATED else 70_000
    keys, values = (fx.quantize(gaussian(rng, 1, n_tokens, 32), "q8_0") for _ in "kv")
    query, mask = 3 * gaussian(rng, 8, 1, 32), np.arange(n_tokens) >= 1500
    alone = fx.attention(query, keys, values, mask=mask, return_lse=True, threads=1)
    assert_attends(alone, query, keys, values, mask=mask)
    for threads in (2, 5):
        assert_same_bits(fx.attention(query, keys, values, mask=mask, threads=threads), alone[0])


def test_more_queries_than_a_block_at_odd_addresses(isa, rng):
    query, keys, values = (misaligned(gaussian(rng, h, 140, 16)) for h in (2, 1, 1))
    out = misaligned(np.empty_like(query))
    actual = fx.attention(query, keys, values, causal=True, return_lse=True, out=out)
    assert_attends(actual, query, keys, values, causal=True)


def test_scores_far_apart(isa):
    keys = np.linspace(-1e30, 1e30, 3000, dtype=np.float32).reshape(1, -1, 1)
    values = np.arange(3000, dtype=np.float32).reshape(keys.shape)
    result = fx.attention(np.float32([[[1], [-1], [0]]]), keys, values)
    assert result.ravel().tolist() == [2999, 0, 1499.5]


@pytest.mark.parametrize("token", [0, 200, 1999])
def test_nan_reaches_only_the_queries_that_see_it(token, isa, rng):
    query, (keys, values) = gaussian(rng, 1, 2, 16), gaussian(rng, 2, 1, 2000, 16)
    mask = np.ones((2, 2000), bool)
    mask[1, token] = False
    expected = fx.attention(query, keys, values, mask=mask)
    keys[0, token, 3] = np.nan
    for softcap in (1, None):
        result = fx.attention(query, keys, values, mask=mask, softcap=softcap)
        assert np.isnan(result[0, 0]).all()
    assert_same_bits(result[0, 1], expected[0, 1])
