"""Attention against float64 on the decoded arrays, and a cache against the CPU's."""

import copy
import pickle

import cupy
import ml_dtypes
import numpy as np
import pytest
from check_linear import weights
from devices import IS_EMULATED, SOME_FORMATS, assert_same, captured, gpu, host
from numpy.testing import assert_allclose, assert_array_equal

import floatx as fx
from floatx._ops.attention import history
from floatx.cuda.ops import attention as launcher
from oracles.attention import attention as reference


def floats(shape, rng, dtype=np.float32):
    return rng.normal(size=shape).astype(dtype)


def moved(value):
    if isinstance(value, fx.QArray):
        return value.to("cuda")
    return gpu(value) if isinstance(value, np.ndarray) else value


def assert_attends(query, keys, values, **options):
    there = {name: moved(value) for name, value in options.items()}
    results = fx.attention(*map(moved, (query, keys, values)), return_lse=True, **there)
    dense = [np.nan_to_num(np.asarray(x, np.float64)) for x in (query, keys, values)]
    for actual, expected in zip(results, reference(*dense, **options), strict=True):
        assert_allclose(host(actual), expected, rtol=1e-4, atol=1e-4 * abs(dense[2]).max(initial=1))


@pytest.mark.parametrize("name", fx.formats() if IS_EMULATED else SOME_FORMATS)
def test_every_format(name, rng):
    q = weights(name, 128, rng)
    arrays, description = q.to_parts()
    if "view" in description["options"]:  # a checkpoint's matrix, as a stack of one
        first, axes = description["options"]["view"]
        description["options"]["view"] = first, [(1, 1), *axes]
    else:
        arrays = {k: a[None] if a.ndim == 2 else a for k, a in arrays.items()}
        description["options"] |= {"shape": None, "block": None}
    tokens = fx.QArray.from_parts(arrays, description)
    query = floats((2, 1, q.shape[1]), rng) / np.float32(abs(np.asarray(q)).max())
    assert_attends(query, tokens, tokens)


@pytest.mark.parametrize(("size", "value_size"), [(1, 7), (20, 32), (64, 132), (260, 6)])
def test_shapes(size, value_size, rng):
    query = floats((2, 6, 3, size), rng, ml_dtypes.bfloat16)
    keys, values = floats((2, 2, 131, size), rng, np.float16), floats((2, 2, 131, value_size), rng)
    assert_attends(query, keys, values, causal=True)


def test_masks_and_caps(rng):
    query, (keys, values) = floats((4, 3, 32), rng), floats((2, 2, 140, 32), rng)
    keys[0, 5] = np.nan  # which every mask hides
    seen = rng.random((4, 3, 140)) < 0.5
    seen[..., 5] = seen[1, 2] = seen[2, :, :128] = False
    added = np.where(seen, floats(seen.shape, rng), -np.inf)
    for mask in (seen, seen[0, 0], added.astype(np.float16), added[:1], np.zeros((3, 1), bool)):
        assert_attends(query, keys, values, mask=mask, softcap=3.0, scale=0.7)
    assert np.isnan(host(fx.attention(*map(gpu, (query, keys, values))))[:2]).all()


def test_views_outputs_and_rounds(monkeypatch, rng):
    query, q = floats((4, 5, 128), rng), fx.quantize(floats((2, 140, 128), rng), "tcq2")
    expected, there = fx.attention(query, q[:, :130], q[:, 10:]), q.to("cuda")
    monkeypatch.setattr(launcher, "_WORK_BYTES", 30_000)
    out = gpu(np.zeros((5, 4, 128), np.float16)).transpose(1, 0, 2)
    assert fx.attention(gpu(query, 1), there[:, :130], there[:, 10:], out=out) is out
    assert_allclose(host(out), expected, atol=1e-3)
    assert_attends(query, floats((2, 0, 128), rng), floats((2, 0, 4), rng))
    assert fx.attention(gpu(query[:, :0]), there, there).shape == (4, 0, 128)
    with pytest.raises(ValueError, match="values is on cpu"):
        fx.attention(gpu(query), there, q)


def test_an_infinite_last_value_stays_infinite(rng):
    query, keys, values = floats((1, 1, 32), rng), *floats((2, 1, 5, 32), rng)
    values[0, -1, 0] = np.inf
    assert host(fx.attention(gpu(query), gpu(keys), gpu(values)))[0, 0, 0] == np.inf


def assert_same_caches(on_gpu, cache, rng):
    for actual, expected in zip(on_gpu.dequantize(), cache.dequantize(), strict=True):
        assert_array_equal(host(actual), expected)
    query = floats((*cache.shape[:-3], 2 * cache.shape[-3], 1, cache.shape[-1]), rng)
    assert_allclose(host(on_gpu.attend(gpu(query))), cache.attend(query), atol=1e-4)


def filled(shape, rng, dtype=np.float16, **options):
    *leading, n, size = shape
    caches = [fx.KVCache(leading, size, like=like, **options) for like in (gpu(np.zeros(1)), None)]
    keys, values = (floats(shape, rng) + floats(size, rng)).astype(dtype), floats(shape, rng, dtype)
    for part in (slice(3), slice(3, n - 1), slice(n - 1, n)):
        caches[0].append(gpu(keys)[..., part, :], gpu(values)[..., part, :])
    caches[1].append(keys, values)
    return caches


@pytest.mark.parametrize(
    ("size", "format", "value_format"),
    [
        (128, "tcq3", "q4_0"),
        (32, "q8_0", "tcq2"),
        (64, "tcq2", "nvfp4"),
        (96, "tcq2", "uint8"),
        (160, "bfloat16", "rowwise4"),
    ],
)
def test_a_cache_holds_what_the_cpus_does(size, format, value_format, rng):
    assert_same_caches(*filled((1, 170, size), rng, format=format, value_format=value_format), rng)


@pytest.mark.parametrize("window", [None, 100])
def test_pages_crops_beams_and_copies(window, monkeypatch, rng):
    monkeypatch.setattr(history, "_PAGE_TILES", 2)
    monkeypatch.setattr(history, "_GPU_PAGE_TILES", 2)
    both = filled((2, 1, 560, 32), rng, ml_dtypes.bfloat16, format="mxfp8", window=window)
    assert_same_caches(*both, rng)
    token = floats((3, 1, 1, 32), rng)
    for cache, place in zip(both, (gpu, np.asarray), strict=True):
        cache.select(place(np.array([1, 0, 1])))
        cache.append(place(token), place(token))
        cache.crop(390)
    for other in (copy.copy(both[0]), pickle.loads(pickle.dumps(both[0]))):
        assert_same_caches(other, both[1], rng)
    both[0].crop(0)
    assert_same(both[0].attend(gpu(token)), np.zeros_like(token))


@pytest.mark.skipif(not IS_EMULATED, reason="it takes two devices")
def test_a_cache_is_unpickled_on_its_own_device(rng):
    with cupy.cuda.Device(1):
        on_gpu, cache = filled((1, 170, 32), rng, format="q8_0")
    other = pickle.loads(pickle.dumps(on_gpu))
    with cupy.cuda.Device(1):
        assert_same_caches(other, cache, rng)


def test_a_cache_refuses_what_it_cannot_hold(rng):
    on_gpu, cache = filled((2, 5, 32), rng, np.float32, format="q4_0")
    keys = floats((2, 3, 32), rng)
    with pytest.raises(ValueError, match=r"values\[1, 2, 0\] is inf"):
        on_gpu.append(gpu(keys), gpu(np.where(keys == keys[1, 2, 0], np.float32("inf"), keys)))
    with pytest.raises(ValueError, match="keys is on cpu"):
        on_gpu.append(keys, keys)
    with pytest.raises(TypeError, match="q4_k, which floatx encodes on the CPU only"):
        fx.KVCache(2, 32, "q4_k", like=gpu(keys))
    assert_same_caches(on_gpu, cache, rng)


def test_an_unchecked_step_can_be_captured_in_a_graph(rng):
    (first, _), token = filled((1, 163, 32), rng, format="q8_0"), gpu(floats((1, 1, 32), rng, "f2"))
    second = copy.copy(first)
    first.append(token, token)  # which packs a tile
    expected = host(first.attend(token))
    with captured():
        second.append(token, token, check=False)
        result = second.attend(token)
    assert_same(result, expected)
