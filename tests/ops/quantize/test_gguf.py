"""The arguments of `quantize` for GGUF formats."""

import gguf
import ml_dtypes
import numpy as np
import pytest

import floatx as fx
from support import assert_same_bits


@pytest.fixture
def x(rng):
    return rng.standard_normal((2, 3, 256), np.float32)


def test_any_source_gives_the_bytes_of_its_values(x):
    square = np.resize(x, (256, 256))
    sources = (square.T, x[::-1, ::2], x.astype(">f4"), x.astype("f8"), x.astype("f2"))
    for source in (*sources, x.astype(ml_dtypes.bfloat16), fx.quantize(x, "q8_0")):
        expected = fx.quantize(np.array(source, np.float32, order="C"), "q4_k")
        q = fx.quantize(source, gguf.GGMLQuantizationType.Q4_K)
        assert (q.format, q.shape) == ("q4_k", source.shape)
        assert_same_bits(q.data, expected.data)


def test_any_importance_gives_the_bytes_of_its_values(x, rng):
    w = rng.integers(0, 100, 256)
    expected = fx.quantize(x, "iq4_k", importance=w.astype(np.float32)).data
    assert (expected != fx.quantize(x, "iq4_k").data).any()
    forms = (w.tolist(), w.astype(">f8"), w.astype(ml_dtypes.bfloat16), np.repeat(w, 2)[::2])
    for importance in (*forms, w, w[None], np.broadcast_to(w, x.shape)):
        assert_same_bits(fx.quantize(x, "iq4_k", importance=importance).data, expected)


def test_each_expert_has_its_own_importance(x, rng):
    w = rng.random((2, 1, 256))
    each = [fx.quantize(x[e], "q4_0", importance=w[e, 0]).data for e in range(2)]
    assert_same_bits(fx.quantize(x, "q4_0", importance=w).data, np.stack(each))


def test_set_rows_takes_importance(x, rng):
    q, w = fx.quantize(x[0], "iq3_xxs"), rng.random(256)
    fx.set_rows(q, [2, 0, 1], x[1], importance=w)
    assert_same_bits(q.data[[2, 0, 1]], fx.quantize(x[1], "iq3_xxs", importance=w).data)


@pytest.mark.parametrize("shape", [(0, 256), (3, 0), (0,)])
def test_empty_arrays(shape):
    for importance in (None, np.ones(shape[-1])):
        q = fx.quantize(np.zeros(shape, np.float32), "q6_k", importance=importance)
        assert np.asarray(q).shape == shape


def test_pytorch_in_and_out_whatever_its_float_mode(x, rng):
    torch = pytest.importorskip("torch")
    for w in (rng.random(256), rng.random(256) * 1e-38):
        expected = fx.quantize(x, "q5_k", importance=w.astype("f4")).data
        tensors = torch.from_numpy(x), torch.from_numpy(w).float()
        torch.set_flush_denormal(True)
        try:
            q = fx.quantize(tensors[0], "q5_k", importance=tensors[1])
        finally:
            torch.set_flush_denormal(False)
        assert_same_bits(q.data.numpy(), expected)


@pytest.mark.parametrize("bad", [-1e-60, -1, np.nan, np.inf, 1e300])
def test_bad_importance_is_located(x, bad):
    w = np.ones(256)
    w[[17, 90]] = bad
    with pytest.raises(ValueError, match=r"importance\[17\] is"):
        fx.quantize(x, "q8_0", importance=w)


@pytest.mark.parametrize("shape", [(), (1,), (255,), (256, 1), (2, 256), (1, 2, 3, 256)])
def test_importance_of_the_wrong_shape(x, shape):
    with pytest.raises(ValueError, match="for each of the 256 columns"):
        fx.quantize(x, "q4_k", importance=np.ones(shape))


def test_bad_arguments(x):
    with pytest.raises(ValueError, match="multiple of 32 values, not 33"):
        fx.quantize(x[..., :33], "q8_0")
    with pytest.raises(ValueError, match="not one number"):
        fx.quantize(1.0, "q8_0")
    with pytest.raises(TypeError, match="real numbers, not complex"):
        fx.quantize(x, "q8_0", importance=np.ones(256, complex))
    with pytest.raises(TypeError, match="no use for block="):
        fx.quantize(x, "q8_0", block=32)
    with pytest.raises(TypeError, match="no use for importance="):
        fx.quantize(x, "nvfp4", importance=np.ones(256))
