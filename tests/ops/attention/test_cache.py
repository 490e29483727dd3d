"""`KVCache`: what it holds, after any appends, crops and failures."""

import copy
import itertools
import pickle

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import floatx as fx
from oracles.attention import assert_attends
from support import assert_same_bits, is_interrupted

UNFIT = ("float8_e8m0fnu", "turbo3_tcq", "turbo2_tcq")
FORMATS = [n for n, f in fx.formats().items() if "set_rows" in f.verbs and n not in UNFIT]


def tokens(rng, n, leading=(2,), size=32, dtype=np.float32):
    """Keys and values, whose channels have means of their own."""
    noise, means = (rng.standard_normal((2, *leading, m, size)) for m in (n, 1))
    return (noise + 2 * means).astype(dtype)


def filled(x, format="q4_0", cuts=(), **options):
    cache = fx.KVCache(x.shape[1:-2], x.shape[-1], format, **options)
    for part in np.split(x, cuts, axis=-2):
        cache.append(*part.copy())
    return cache


def contents(cache):
    return np.stack(cache.dequantize())


def error(cache, x):
    return np.sqrt(np.mean((contents(cache).astype(float) - x) ** 2))


@pytest.mark.parametrize("format", [*FORMATS, "float16", "bfloat16", "float32"])
def test_every_format(format, rng):
    x = tokens(rng, 300, (2, 1), 96)
    cache = filled(x, format, [200])
    assert error(cache, x) < max(3 * 2 ** -fx.formats()[format].bits, 0.07)
    cache.crop(200)
    cache.select([1, 1, 0])
    query = rng.standard_normal((3, 2, 4, 96))
    actual = cache.attend(query, causal=True, return_lse=True)
    assert_attends(actual, query, *cache.dequantize(), causal=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_the_first_and_recent_tokens_are_exact(dtype, rng):
    x = tokens(rng, 300, dtype=dtype)
    for n, n_packed in ((3, 0), (163, 0), (164, 128), (291, 128), (292, 256)):
        is_changed = (contents(filled(x[..., :n, :], "tcq2")) != x[..., :n, :]).any(axis=(0, 1, 3))
        assert np.flatnonzero(is_changed).tolist() == list(range(4, 4 + n_packed))


def test_mixed_dtypes_stay_exact(rng):
    parts = [tokens(rng, 9, dtype=dtype) for dtype in (np.float16, ml_dtypes.bfloat16, ">f4")]
    cache = filled(parts[0])
    cache.append(*parts[1])
    cache.append(parts[2][0], parts[0][1])
    parts[2][1] = parts[0][1]
    assert_same_bits(contents(cache), np.concatenate([p.astype("f4") for p in parts], axis=-2))


@pytest.mark.parametrize("size", [32, 64, 96, 128])
def test_centring_leaves_the_error_of_gaussian_values(size, rng):
    x = tokens(rng, 512, size=size)
    assert 0.12 < error(filled(x, "tcq3", sinks=0, recent=0), x) < 0.14  # 17.6 dB


@pytest.mark.parametrize("format", ["tcq3", "q4_0", "nvfp4", "rowwise4"])
@pytest.mark.parametrize("exponent", [-50, 40, 120])
def test_any_magnitude(format, exponent, rng):
    x = tokens(rng, 200)
    cache = filled(np.ldexp(x, exponent), format)
    assert_same_bits(contents(cache), np.ldexp(contents(filled(x, format)), exponent))
    query = np.ldexp(rng.standard_normal((2, 1, 32)), -exponent)
    assert_attends(cache.attend(query, return_lse=True), query, *cache.dequantize())


@settings(max_examples=60)
@given(st.data())
def test_batching_and_recent_crops_leave_no_trace(data):
    rng = np.random.default_rng(data.draw(st.integers(0, 99)))
    options = {"sinks": data.draw(st.sampled_from([0, 4, 150]))}
    options["recent"] = recent = data.draw(st.sampled_from([0, 32, 200]))
    options["window"] = data.draw(st.sampled_from([None, None, 1, 100, 700]))
    cache, x = filled(tokens(rng, 0), **options), tokens(rng, 0)
    for n in data.draw(st.lists(st.integers(0, 140) | st.integers(900, 1200), max_size=6)):
        n_extra = data.draw(st.integers(0, min(recent, 128)))
        cache.append(*(new := tokens(rng, n + n_extra)))
        x = np.concatenate([x, new[..., :n, :]], axis=-2)
        cache.crop(x.shape[-2])
    whole, query = filled(x, **options), rng.standard_normal((4, 1, 32))
    assert cache.shape == x.shape[1:]
    assert_same_bits(contents(cache), contents(whole))
    assert_same_bits(cache.attend(query), whole.attend(query))
    assert_attends(cache.attend(query, return_lse=True), query, *cache.dequantize())


@pytest.mark.parametrize("n", [0, 2, 4, 5, 131, 132, 133, 700, 1028, 1100, 1300, 5000])
def test_a_deep_crop_keeps_what_was_held(n, rng):
    x = tokens(rng, 1400)
    cache = filled(x, "tcq3")
    before = contents(cache)
    cache.crop(n)
    assert_same_bits(contents(cache), before[..., :n, :])
    cache.append(*x[..., n:, :])
    assert len(cache) == 1400 and error(cache, x) < 0.15


def test_a_window_frees_the_past(rng):
    x, query = tokens(rng, 5000), rng.standard_normal((2, 500, 32))
    cuts = range(500, 5000, 500)
    cache, whole = filled(x, cuts=cuts, window=300), filled(x)
    assert len(cache) == 5000 and cache.nbytes < 0.5 * whole.nbytes
    mask = rng.random(5000) < 0.9
    actual = cache.attend(query, mask=mask, causal=True, return_lse=True)
    assert_attends(actual, query, *whole.dequantize(), mask=mask, causal=True, window=300)
    with pytest.raises(ValueError, match="left the window"):
        cache.attend(np.ones((2, 2000, 32)), causal=True)
    with pytest.raises(ValueError, match="left the window"):
        cache.crop(1000)


@pytest.mark.parametrize(("format", "bits"), [("tcq3", 3.7), ("tcq2", 2.7)])
def test_memory_follows_the_tokens(format, bits, rng):
    x = tokens(rng, 8192, (1,), 64, np.float16)
    assert filled(x[..., :0, :], format).nbytes == 0
    cache = filled(x, format, range(8000, 8192))
    assert 8 * cache.nbytes / x.size < bits
    cache.crop(1)
    assert cache.nbytes <= x[..., :32, :].nbytes


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e300])
def test_a_failed_append_changes_nothing(bad, rng):
    cache, new = filled(tokens(rng, 150)), tokens(rng, 1500, dtype=float)
    before, new[1, 0, 1400, 7] = contents(cache), bad
    with pytest.raises(ValueError, match=r"values\[0, 1400, 7\] is (nan|inf)"):
        cache.append(*new)
    assert_same_bits(contents(cache), before)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_single_tokens_are_checked_too(dtype, rng):
    x = tokens(rng, 8, dtype=dtype)
    x[0, 0, :, :2] = ml_dtypes.finfo(dtype).max
    cache = filled(x, cuts=range(1, 8))
    for side, channel, bad in itertools.product((0, 1), (0, 31), (-np.inf, np.nan)):
        new = x[..., :1, :].copy()
        new[side, 1, 0, channel] = bad
        with pytest.raises(ValueError, match=rf"s\[1, 0, {channel}\] is {bad}"):
            cache.append(*new)
    assert_same_bits(contents(cache), x.astype(np.float32))


def test_an_interrupted_append_is_whole_or_nothing(rng):
    x = tokens(rng, 330)
    cache = filled(x[..., :290, :])
    before = contents(cache)
    for n_lines in itertools.count():
        if not is_interrupted(n_lines, "attention", cache.append, *x[..., 290:, :]):
            break
        assert_same_bits(contents(cache), before)
    assert n_lines > 50
    assert_same_bits(contents(cache), contents(filled(x)))


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda c: pickle.loads(pickle.dumps(c))]
)
def test_copies_and_selections_go_their_own_ways(clone, rng):
    x, y = tokens(rng, 400, (3, 2)), tokens(rng, 1, (3, 2))
    cache = filled(x[..., :290, :], "tcq3", value_format="int8")
    other = clone(cache)
    cache.append(*x[..., 290:291, :])
    other.append(*y)
    cache.select([2, 0])
    cache.append(*x[:, [2, 0], :, 291:])
    assert_same_bits(contents(cache), contents(filled(x[:, [2, 0]], "tcq3", value_format="int8")))
    assert_same_bits(contents(other)[..., -1:, :], y)


def test_tensors(rng):
    torch = pytest.importorskip("torch")
    x = torch.from_numpy(tokens(rng, 200)).bfloat16()
    cache = fx.KVCache(2, 32, like=x)
    cache.append(*x)
    result, lse = cache.attend(x[0], dtype=torch.bfloat16, return_lse=True)
    assert (result.dtype, lse.dtype) == (torch.bfloat16, torch.float32)
    assert torch.equal(cache.dequantize()[1][:, :4], x[1, :, :4].float())


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda c: fx.KVCache((), 32), ValueError, "leading_shape must be"),
        (lambda c: fx.KVCache(2, 80), ValueError, "head_size must be a multiple of 32"),
        (lambda c: fx.KVCache(2, 32, "gptq"), ValueError, "format is gptq"),
        (lambda c: fx.KVCache(2, 32, value_format=UNFIT[0]), ValueError, "value_format is"),
        (lambda c: fx.KVCache(2, 32, "turbo3_tcq"), ValueError, "codebook"),
        (lambda c: fx.KVCache(2, 32, sinks=-1), ValueError, "sinks must be at least 0"),
        (lambda c: fx.KVCache(2, 32, recent=1.5), TypeError, "recent must be an integer"),
        (lambda c: fx.KVCache(2, 32, window=0), ValueError, "window must be at least 1"),
        (lambda c: c.append(*np.ones((2, 2, 32))), ValueError, r"keys .* takes \[2, n, 32\]"),
        (lambda c: c.append(np.ones((2, 1, 32)), np.ones((2, 2, 32))), ValueError, "values has"),
        (lambda c: c.attend(np.ones((3, 1, 32))), ValueError, "query has 3 heads"),
        (lambda c: c.crop(-1), ValueError, "n must be at least 0"),
        (lambda c: c.select([0, 2]), IndexError, r"indices\[1\] is 2"),
        (lambda c: c.select([]), ValueError, "indices must have"),
    ],
)
def test_bad_arguments(call, kind, message, rng):
    with pytest.raises(kind, match=message):
        call(filled(tokens(rng, 5)))
