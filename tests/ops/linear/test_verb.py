import ml_dtypes
import numpy as np
import pytest
import torch

import floatx as fx


@pytest.fixture
def q(rng):
    return fx.quantize(rng.normal(size=(5, 64)), "float8_e4m3fn", block=(2, 32))


@pytest.mark.parametrize("leading", [(), (1,), (2, 3), (40,), (2, 0)])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16, np.float64, ">f4"])
def test_any_leading_shape_and_float_type(q, leading, dtype, rng):
    x, bias = rng.normal(size=(*leading, 64)).astype(dtype), rng.normal(size=5).astype(dtype)
    actual = fx.linear(x, q, bias)
    assert actual.dtype == np.float32
    expected = x.astype(np.float64) @ np.asarray(q).T + bias.astype(np.float64)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("n_rows", [3, 50])
def test_strided_arguments(q, n_rows, rng):
    x = rng.normal(size=(64, 2 * n_rows)).astype(np.float32).T[::-2]
    out = np.zeros((3, n_rows), np.float32).T
    assert fx.linear(x, q[::-2], out=out) is out
    np.testing.assert_allclose(out, x @ np.asarray(q)[::-2].T, atol=1e-4)


def test_a_narrow_out_is_rounded_once(q, rng):
    x, bias = rng.normal(size=(2, 64)), rng.normal(size=5)
    out = fx.linear(x, q, bias, out=np.empty((2, 5), np.float16))
    np.testing.assert_array_equal(out, fx.linear(x, q, bias).astype(np.float16))


@pytest.mark.parametrize("dtype", [np.float16, "bfloat16", "float32"])
def test_dtype_is_rounded_once(q, dtype, rng):
    x, bias = rng.normal(size=(2, 64)), rng.normal(size=5)
    actual = fx.linear(x, q, bias, dtype=dtype)
    assert actual.dtype == dtype
    np.testing.assert_array_equal(actual, fx.linear(x, q, bias).astype(dtype))
    with pytest.raises(ValueError, match="dtype is float16, but out is float32"):
        fx.linear(x, q, dtype="float16", out=np.empty((2, 5), np.float32))


def test_out_may_be_an_input(rng):
    q = fx.quantize(rng.normal(size=(64, 64)), "mxfp8")
    x = rng.normal(size=64).astype(np.float32)
    expected = fx.linear(x, q, x)
    np.testing.assert_array_equal(fx.linear(x, q, x, out=x), expected)
    bias = np.ones(64, np.float32)
    expected = fx.linear(x, q, bias)
    np.testing.assert_array_equal(fx.linear(x, q, bias, out=bias), expected)


def test_no_inputs_gives_the_bias():
    q = fx.QArray(np.zeros((2, 0), np.uint8), "q4_k")
    assert fx.linear(np.zeros((3, 0)), q, [1.0, 2.0]).tolist() == [[1, 2]] * 3


def test_int8_falls_back_to_float32_outside_gguf(q, rng):
    x = rng.normal(size=64)
    np.testing.assert_array_equal(fx.linear(x, q, activations="int8"), fx.linear(x, q))


@pytest.mark.parametrize("name", ["mxfp4", "tcq3"])
@pytest.mark.parametrize("n_rows", [2, 64])
def test_a_tensor_in_gives_a_tensor_out(name, n_rows, rng):
    torch = pytest.importorskip("torch")
    q = fx.quantize(rng.normal(size=(5, 128)).astype(np.float32), name)
    x = torch.from_numpy(rng.normal(size=(n_rows, 128))).bfloat16()
    expected = torch.nn.functional.linear(x.float(), torch.from_numpy(np.asarray(q)))
    torch.testing.assert_close(fx.linear(x, q), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": np.ones(63)}, ValueError, r"x has shape \(63,\).*needs \[\.\.\., 64\]"),
        ({"x": np.float32(1)}, ValueError, r"x has shape \(\)"),
        ({"x": np.ones(64, int)}, TypeError, "x must be float32.*not int64"),
        ({"q": np.ones((5, 64))}, TypeError, "q must be a QArray"),
        ({"q": fx.QArray(np.ones((2, 5, 64), "u1"), "int8")}, ValueError, "must be a matrix"),
        ({"bias": np.ones(4)}, ValueError, r"bias has shape \(4,\), not \(5,\)"),
        ({"activations": "int4"}, ValueError, "activations must be"),
        ({"out": np.ones((1, 5), "f4")}, ValueError, r"out has shape \(1, 5\), not \(5,\)"),
        ({"threads": 0}, ValueError, "threads must be"),
    ],
)
def test_bad_arguments(q, change, error, message):
    with pytest.raises(error, match=message):
        fx.linear(**{"x": np.ones(64), "q": q, **change})


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("activations", ["float32", "int8"])
@pytest.mark.parametrize("shape", [(64,), (1, 64), (2, 3, 64), (70, 64), (0, 64)])
def test_the_usual_call_gives_the_bits_of_any_other(shape, activations, dtype, rng):
    q = fx.quantize(rng.standard_normal((19, 64), np.float32), "q8_0")
    x, bias = (torch.from_numpy(rng.standard_normal(s)).to(dtype) for s in (shape, 38))
    out = torch.empty((*shape[:-1], 19), dtype=dtype)
    fx.linear(x, q, bias[::2], activations=activations, out=out)
    for same in (x, x.clone().requires_grad_(), torch.nn.Parameter(x), torch._neg_view(-x)):
        y = fx.linear(same, q, bias[::2], activations=activations, dtype=dtype)
        assert y.dtype == dtype and torch.equal(y, out)


def test_tensors_without_plain_memory_are_refused():
    q, freed = fx.zeros((2, 32), "q8_0"), torch.ones(3, 32)[1:]
    freed.untyped_storage().resize_(0)
    for x in (freed, torch.ones(1, 32).to_sparse(), torch.ones(1, 32, device="meta")):
        with pytest.raises((TypeError, ValueError), match="^x is"):
            fx.linear(x, q)


@pytest.mark.parametrize("rows", [slice(None), slice(1, None)])
def test_a_tensor_that_is_only_traced_is_refused(rows):
    q = fx.zeros((2, 32), "q8_0")
    with pytest.raises((TypeError, ValueError), match="^x is"):
        torch.func.functionalize(lambda x: fx.linear(x[rows], q))(torch.ones(3, 32))
