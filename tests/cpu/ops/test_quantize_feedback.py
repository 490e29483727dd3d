"""Error feedback, against GPTQ as its paper gives it, and against encoding without it."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import floatx as fx
from support import EMULATED, assert_same_bits, misaligned

GGUF = [n for n, f in fx.formats().items() if f.family == "gguf" and "quantize" in f.verbs]
SCALED = [
    ("float8_e4m3fn", {}),
    ("float8_e4m3fn", {"block": (16, 128), "recipe": "transformers"}),
    ("float8_e5m2", {"block": -1, "recipe": "compressed-tensors"}),
    ("float8_e4m3fnuz", {"scale": np.float32(0.01)}),
    ("float8_e5m2fnuz", {"block": 100}),
    ("float4_e2m1fn_x2", {"block": 32}),
    ("mxfp8", {}),
    ("mxfp4", {}),
    ("nvfp4", {}),
    ("nvfp4", {"recipe": "compressed-tensors"}),
    ("int8", {"block": -1}),
    ("uint8", {"block": 64}),
    ("uint4_x2", {"block": 64}),
    ("packed_int", {}),
    ("packed_int", {"bits": 3, "block": 48, "symmetric": False, "scale_dtype": "bfloat16"}),
    ("packed_int", {"bits": 5, "symmetric": False, "recipe": "mlx"}),
]
EVERY = pytest.mark.parametrize(("format", "options"), [(name, {}) for name in GGUF] + SCALED)
NATIVE = pytest.mark.skipif(EMULATED, reason="BLAS and the searches are slow to emulate")


def layer(rng, rows=19, cols=256):
    """Weights, and the Hessian of inputs that lie near a few directions."""
    mixing = rng.standard_normal((cols // 8 + 1, cols)) * rng.lognormal(0, 0.5, cols)
    hessian = mixing.T @ mixing / len(mixing) + 0.03 * np.eye(cols)
    return (rng.standard_normal((rows, cols)) * 0.05).astype("f4"), hessian.astype("f4")


def output_error(w, q, hessian):
    e = w - np.asarray(q, np.float64)
    return ((e @ hessian) * e).sum()


def gptq(w, hessian, nearest):
    """In float64, with columns by falling diagonal."""
    diagonal = hessian.diagonal().astype(np.float64)
    order = np.argsort(-diagonal, kind="stable")
    damped = hessian + np.diag(0.02 * diagonal + 0.01 * np.median(diagonal))
    upper = np.linalg.cholesky(np.linalg.inv(damped[np.ix_(order, order)])).T
    left, out = w[:, order].astype(np.float64), np.empty(w.shape)
    for j, column in enumerate(order):
        out[:, column] = nearest(left[:, j], column)
        left[:, j:] -= np.outer((left[:, j] - out[:, column]) / upper[j, j], upper[j, j:])
    return out


@pytest.mark.parametrize("cols", [7, 130 if EMULATED else 450])
def test_integers_are_those_of_gptq(isa, cols, rng):
    """A value that falls on the other side of a tie changes the rest of its row."""
    w, hessian = layer(rng, 50, cols)
    q = fx.quantize(w, "packed_int", block=32, hessian=hessian)

    def nearest(x, column):
        scale = q.scale[:, column // 32]
        return np.clip(np.rint(x / scale), -8, 7) * scale

    assert np.isclose(np.asarray(q), gptq(w, hessian, nearest)).all(1).mean() > 0.9


@pytest.mark.parametrize("format", [name for name, _ in SCALED[1:5]])
def test_floats_are_those_of_gptq(isa, format, rng):
    dtype, (w, hessian) = getattr(ml_dtypes, format), layer(rng, 50, 64)
    top = float(ml_dtypes.finfo(dtype).max)
    w *= np.geomspace(1e-4, 10 * top, len(w), dtype="f4")[:, None]
    expected = gptq(w, hessian, lambda x, _: np.clip(x, -top, top).astype(dtype))
    assert (np.asarray(fx.quantize(w, format, hessian=hessian)) == expected).all(1).mean() > 0.9


@NATIVE
@EVERY
def test_the_output_errs_less_in_the_same_bytes(format, options, rng):
    w, hessian = layer(rng)
    plain, q = (fx.quantize(w, format, hessian=h, **options) for h in (None, hessian))
    assert (q.format, q.shape, q.nbytes) == (plain.format, plain.shape, plain.nbytes)
    assert output_error(w, q, hessian) < 0.45 * output_error(w, plain, hessian)


@NATIVE
@pytest.mark.parametrize("format", GGUF)
def test_no_feedback_costs_little(format, rng):
    w = layer(rng)[0]
    plain = fx.quantize(w, format, importance=np.ones(256))
    q = fx.quantize(w, format, hessian=np.eye(256))
    assert output_error(w, q, np.eye(256)) < 1.08 * output_error(w, plain, np.eye(256))


@pytest.mark.parametrize("format", ["q4_k", "iq4_nl", "iq3_xxs"])
def test_each_isa_gains(isa, format, rng):
    w, hessian = layer(rng, 9)
    plain, q = (fx.quantize(w, format, hessian=h) for h in (None, hessian))
    assert output_error(w, q, hessian) < 0.45 * output_error(w, plain, hessian)


@NATIVE
@pytest.mark.parametrize("format", ["q4_k", "q5_1", "iq4_nl", "iq3_xxs", "mxfp4", "packed_int"])
def test_rows_are_independent(isa, format, rng):
    w, hessian = layer(rng, 102)
    whole = np.asarray(fx.quantize(w, format, hessian=hessian, threads=1))
    for rows in (3, slice(40, 91), slice(None, None, -7)):
        assert_same_bits(np.asarray(fx.quantize(w[rows], format, hessian=hessian)), whole[rows])
    stacked = fx.quantize(misaligned(w).reshape(2, 51, 256), format, hessian=hessian, threads=2)
    assert_same_bits(np.asarray(stacked).reshape(w.shape), whole)


@NATIVE
@settings(max_examples=25, deadline=None)
@given(
    st.sampled_from(["q4_k", "q4_0", "iq2_xs", "nvfp4", "packed_int"]),
    st.sampled_from([0, 1, 5, 300]),
    st.sampled_from([0, 0.3, 0.9]),
    st.sampled_from([1e-36, 1, 1e30]),
    st.integers(0, 1000),
)
def test_singular_hessians_and_dead_columns(format, n_inputs, dead, size, seed):
    rng = np.random.default_rng(seed)
    w = layer(rng, 8)[0]
    x = rng.standard_normal((n_inputs, 256)) * (rng.random(256) >= dead)
    q, plain = fx.quantize(w, format, hessian=size * x.T @ x), fx.quantize(w, format)
    assert output_error(w, q, x.T @ x) <= 1.1 * output_error(w, plain, x.T @ x)
    assert output_error(w, q, np.eye(256)) < 0.7 * np.square(w).sum()
