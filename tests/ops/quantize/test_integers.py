"""The arguments of `quantize` for packed integers, and what the other verbs make of its result."""

import numpy as np
import pytest

import floatx as fx
from support import OUTPUTS, assert_same_bits


def test_defaults(rng):
    x = rng.normal(size=(4, 576))
    q = fx.quantize(x.astype(OUTPUTS["bfloat16"]), "packed_int")
    assert (q.format, q.data.shape, q.scale.shape, q.bias) == ("packed_int", (4, 72), (4, 5), None)
    assert q.scale.dtype == OUTPUTS["bfloat16"]
    affine = fx.quantize(x, "packed_int", symmetric=False)
    assert (affine.bias.shape, affine.bias.dtype) == ((4, 9), np.float32)


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("shape", [(70,), (2, 3, 70), (0, 70), (3, 0), (0,)])
def test_any_rank_is_saved_and_loaded(shape, symmetric, rng, tmp_path):
    x = rng.normal(size=shape[::-1]).astype(np.float32).T
    q = fx.quantize(x, "packed_int", bits=7, block=32, symmetric=symmetric)
    assert q.shape == shape and np.allclose(q, x, atol=0.05)
    fx.save(tmp_path / "q.safetensors", {"q": q})
    assert_same_bits(np.asarray(fx.load(tmp_path / "q.safetensors")["q"]), np.asarray(q))


def test_each_expert_has_its_own_importance(rng):
    x, importance = rng.normal(size=(3, 4, 128)), rng.lognormal(size=(3, 1, 128))
    q = fx.quantize(x, "packed_int", importance=importance)
    for i in range(3):
        alone = fx.quantize(x[i], "packed_int", importance=importance[i, 0])
        assert_same_bits(np.asarray(q[i]), np.asarray(alone))


@pytest.mark.parametrize("symmetric", [True, False])
def test_linear_on_a_qarray_that_is_encoded_afresh(symmetric, rng):
    source, x = fx.quantize(rng.normal(size=(16, 576)), "q8_0"), rng.normal(size=(3, 576))
    q, direct = (
        fx.quantize(w, "packed_int", symmetric=symmetric) for w in (source, np.asarray(source))
    )
    expected = x @ np.asarray(direct).T
    assert np.allclose(fx.linear(x, q), expected, atol=1e-3)
    assert np.allclose(fx.linear(x, q, activations="int8"), expected, atol=1)


def test_it_makes_no_cache():
    verbs = {name: set(fx.formats()[name].verbs) for name in ("packed_int", "gptq", "awq")}
    assert verbs["packed_int"] - verbs["gptq"] == verbs["packed_int"] - verbs["awq"] == {"quantize"}
    x = np.ones((2, 32))
    with pytest.raises(ValueError, match="cannot encode rows of packed_int"):
        fx.set_rows(fx.quantize(x, "packed_int"), [0, 1], x)
    with pytest.raises(ValueError, match="cannot encode rows of packed_int"):
        fx.zeros((2, 32), "packed_int")
    with pytest.raises(ValueError, match="cannot encode a cache"):
        fx.KVCache((1,), 32, "packed_int")
    with pytest.raises(ValueError, match="does not encode it"):
        fx.quantize(x, "gptq")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"bits": 1}, ValueError, "from 2 to 8, not 1"),
        ({"bits": 9}, ValueError, "from 2 to 8, not 9"),
        ({"bits": 4.0}, TypeError, "bits must be an integer"),
        ({"symmetric": "no"}, TypeError, "True or False"),
        ({"block": (2, 32)}, ValueError, "within one row"),
        ({"block": 0}, ValueError, "positive size"),
        ({"scale_dtype": "float64"}, ValueError, "scale_dtype must be"),
        ({"recipe": "mlx"}, ValueError, "symmetric=True has no recipe 'mlx'"),
        ({"recipe": "compressed-tensors", "importance": np.ones(32)}, ValueError, "no use for"),
        ({"importance": np.ones(31)}, ValueError, "each of the 32 columns"),
        ({"scale": 1.0}, TypeError, "no use for scale="),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        fx.quantize(np.ones((4, 32)), "packed_int", **options)


@pytest.mark.parametrize(
    ("value", "dtype", "message"),
    [
        (np.nan, "float32", "nan; encoding"),
        (-np.inf, "bfloat16", "-inf; encoding"),
        (1e5, "float16", "100000, which is too large for packed_int with float16 scales"),
        (-1e31, "float32", r"-1e\+31, which is too large"),
    ],
)
def test_bad_values(value, dtype, message):
    x = np.ones((4, 300), np.float32)
    x[2, 290] = x[3, 1] = value
    with pytest.raises(ValueError, match=rf"x\[2, 290\] is {message}"):
        fx.quantize(x, "packed_int", scale_dtype=dtype)
