"""What `quantize` takes for a Hessian."""

import ml_dtypes
import numpy as np
import pytest

import floatx as fx

FORMATS = pytest.mark.parametrize("format", ["q4_0", "mxfp4", "float8_e4m3fn", "packed_int"])
W, EYE = np.linspace(-1, 1, 96, dtype="f4").reshape(3, 32), np.eye(32)


def with_entry(index, value):
    hessian = EYE.copy()
    hessian[index] = value
    return hessian


@FORMATS
@pytest.mark.parametrize(
    ("hessian", "kind", "message"),
    [
        (np.eye(31), ValueError, r"shape \(3, 32\), but has shape \(31, 31\)"),
        (np.ones(32), ValueError, r"but has shape \(32,\)"),
        (with_entry((2, 5), np.nan), ValueError, r"hessian\[2, 5\] is nan"),
        (with_entry((4, 4), 1e300), ValueError, r"hessian\[4, 4\] is 1e\+300"),
        (with_entry((4, 4), -1), ValueError, r"hessian\[4, 4\] is -1.0"),
        (np.triu(EYE + 0.5), ValueError, "must be symmetric"),
        (3 - 2 * EYE, ValueError, "far from positive semi-definite"),
        (EYE.astype(complex), TypeError, "real numbers|complex"),
    ],
)
def test_a_bad_hessian(format, hessian, kind, message):
    with pytest.raises(kind, match=message):
        fx.quantize(W, format, hessian=hessian)


@FORMATS
def test_a_value_that_is_not_finite(format):
    w = W.copy()
    w[2, 7] = np.inf
    with pytest.raises(ValueError, match=r"x\[2, 7\] is inf"):
        fx.quantize(w, format, hessian=EYE)


@pytest.mark.parametrize(
    ("format", "options", "kind", "message"),
    [
        ("q4_0", {"importance": np.ones(32)}, ValueError, "not both"),
        ("packed_int", {"importance": np.ones(32)}, ValueError, "not both"),
        ("float8_e5m2", {"saturate": False}, ValueError, "saturates"),
        ("float8_e8m0fnu", {}, TypeError, "no use for hessian="),
        ("rowwise4", {}, TypeError, "no use for hessian="),
        ("tcq3", {}, TypeError, "no use for hessian="),
    ],
)
def test_what_it_does_not_go_with(format, options, kind, message):
    with pytest.raises(kind, match=message):
        fx.quantize(W, format, hessian=EYE, **options)


@FORMATS
@pytest.mark.parametrize("shape", [(0, 32), (2, 0), (32,)])
def test_odd_shapes(format, shape):
    q = fx.quantize(np.ones(shape, "f4"), format, hessian=np.eye(shape[-1]))
    assert np.asarray(q) == pytest.approx(np.ones(shape), 0.01)


@FORMATS
def test_any_kind_of_input(format, rng):
    x = rng.integers(-2, 3, (20, 32))
    hessian, half = x.T @ x, W.astype(ml_dtypes.bfloat16)
    options = {"scale_dtype": "float32"} if format == "packed_int" else {}
    expected = np.asarray(fx.quantize(half.astype("f4"), format, hessian=hessian, **options))
    kept = hessian.astype("f4").T
    for w, given in [(half, kept), (np.asfortranarray(half, "f8"), hessian.astype("f2"))]:
        assert (np.asarray(fx.quantize(w, format, hessian=given, **options)) == expected).all()
    assert (kept == hessian).all()


def test_pytorch_tensors():
    torch = pytest.importorskip("torch")
    q = fx.quantize(torch.from_numpy(W), "q4_0", hessian=torch.eye(32) + 1)
    assert (
        fx.dequantize(q).numpy().tolist()
        == np.asarray(fx.quantize(W, "q4_0", hessian=EYE + 1)).tolist()
    )
