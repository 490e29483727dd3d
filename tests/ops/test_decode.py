"""What QArray, dequantize and get_rows accept, and how they refuse the rest."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

import floatx as fx

E4M3 = "float8_e4m3fn"


def codes(*shape):
    return np.zeros(shape, np.uint8)


def ones(*shape):
    return np.ones(shape, np.float32)


BAD_QARRAYS = [
    (codes(4), None, {}, TypeError, "needs a format"),
    (codes(4), "q4k", {}, ValueError, "did you mean q4_k"),
    (codes(4), 12, {}, TypeError, "format must be a name"),
    ("text", E4M3, {}, TypeError, "data must be an array or a buffer, not str"),
    (ones(4), E4M3, {}, TypeError, "must be uint8 or float8_e4m3fn, not float32"),
    (codes(4).view(ml_dtypes.float8_e5m2), E4M3, {}, TypeError, "not float8_e5m2"),
    (codes(4).view(ml_dtypes.float4_e2m1fn), "mxfp4", {}, TypeError, "two values to a byte"),
    (np.ma.array(codes(4)), E4M3, {}, TypeError, "masked"),
    (codes(35), "q8_0", {}, ValueError, "multiple of 34 bytes, not 35"),
    (codes(34), "q8_0", {"shape": (33,)}, ValueError, "multiple of 32 values, not 33"),
    (codes(1, 3), "rowwise8", {}, ValueError, "8 bytes plus"),
    (bytes(24), "rowwise8", {}, ValueError, "needs shape="),
    (bytes(10), E4M3, {"shape": (3, 4)}, ValueError, "takes 12 bytes, not 10"),
    (bytes(4), E4M3, {"shape": (-2, -2)}, ValueError, "negative"),
    (codes(64, 34), "q8_0", {"shape": (32, 64)}, ValueError, r"is stored as \(32, 68\)"),
    (codes(34), "q8_0", {"scale": 2.0}, ValueError, "scale is for element formats"),
    (codes(4), E4M3, {"codebook": ones(512)}, ValueError, "codebook is for trellis"),
    (codes(52), "turbo3_tcq", {}, ValueError, "codebook"),
    (codes(2, 16), "nvfp4", {}, ValueError, "needs a scale for every 16"),
    (codes(2, 16), "mxfp4", {"scale": codes(2, 2)}, ValueError, r"scale of shape \(2, 1\)"),
    (codes(4, 4), E4M3, {"scale": codes(4)}, TypeError, "float8_e8m0fnu"),
    (codes(4, 4), E4M3, {"scale": ones(1, 2, 2)}, ValueError, "grid of rank 2"),
    (codes(4, 4), E4M3, {"scale": ones(5)}, ValueError, "does not fit"),
    (codes(576, 128), E4M3, {"scale": ones(5, 1)}, ValueError, "pass block="),
    (codes(192, 8), E4M3, {"scale": ones(2, 1)}, ValueError, "blocks of 96, or of 128"),
    (codes(4, 4), E4M3, {"scale": ones(2, 2), "block": (1, 2)}, ValueError, r"shape \(4, 2\)"),
    (codes(4, 4), E4M3, {"scale": ones(2, 2), "block": (0, 2)}, ValueError, "positive size"),
    (codes(4, 4), E4M3, {"scale": ones(2, 2), "block": 2.0}, TypeError, "block must be"),
    (codes(4, 4), E4M3, {"scale": ones(4), "axis": 2}, ValueError, "axis 2 is out of range"),
    (codes(4, 4), E4M3, {"block": 2}, ValueError, "block needs a scale"),
    (codes(4, 4), E4M3, {"scale": 1, "global_scale": ones(2)}, ValueError, "one number"),
    (codes(4, 4), E4M3, {"scale": 1, "global_divide": True}, ValueError, "needs a global_scale"),
    (codes(4, 4), "uint8", {"scale": ones(4), "bias": ones(2)}, ValueError, "bias has shape"),
    (codes(4, 4), "uint8", {"scale": 1, "bias": 1, "divide": True}, ValueError, "combined"),
]


@pytest.mark.parametrize(("data", "format", "options", "error", "message"), BAD_QARRAYS)
def test_bad_qarray(data, format, options, error, message):
    with pytest.raises(error, match=message):
        fx.QArray(data, format, **options)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dtype": "float64"}, ValueError, "dtype must be float32, float16 or bfloat16"),
        ({"dtype": "half-precision"}, ValueError, "dtype must be"),
        ({"out": ones(32, 2)}, ValueError, r"out has shape \(32, 2\), not \(2, 32\)"),
        ({"out": np.ones((2, 32))}, TypeError, "out must be float32.*not float64"),
        ({"out": ones(2, 32), "dtype": "float16"}, ValueError, "but out is float32"),
        ({"out": np.broadcast_to(ones(32), (2, 32))}, ValueError, "read-only"),
        ({"out": [0.0]}, TypeError, "out must be an array"),
        ({"threads": -1}, ValueError, "threads must be from 1"),
        ({"threads": 1.5}, TypeError, "threads must be an integer"),
        ({"scale": 2.0}, TypeError, "no scale= with a QArray"),
        ({"round_operands": True}, ValueError, "for element formats, not q8_0"),
    ],
)
def test_bad_dequantize(options, error, message):
    with pytest.raises(error, match=message):
        fx.dequantize(fx.QArray(codes(2, 34), "q8_0"), **options)


@pytest.mark.parametrize(
    ("indices", "error", "message"),
    [
        ([0, -1], IndexError, r"indices\[1\] is -1, out of range for 3 rows"),
        ([[0], [3]], IndexError, r"indices\[1, 0\] is 3"),
        ([0] * 40 + [2**32 + 1], IndexError, r"indices\[40\] is 4294967297"),
        (np.uint64([2**63]), IndexError, "is 9223372036854775808"),
        ([1.0], TypeError, "must be integers"),
        ([True], TypeError, "must be integers"),
    ],
)
@pytest.mark.parametrize("check", [True, False])
def test_bad_indices(indices, error, message, check):
    with pytest.raises(error, match=message):
        fx.get_rows(fx.QArray(codes(3, 34), "q8_0"), indices, check=check)


def test_the_directions_of_a_global_scale():
    six, two = np.full(8, 0x77, np.uint8), np.uint8([0x40])
    assert fx.dequantize(six, "nvfp4", scale=two, global_scale=4)[0] == 48
    assert fx.dequantize(six, "nvfp4", scale=two, global_scale=4, global_divide=True)[0] == 3


@pytest.mark.parametrize("dtype", ["i1", "u2", "i4", ">i8", "u8"])
@pytest.mark.parametrize("shape", [(), (0,), (5,), (2, 3, 1)])
def test_a_matrix_takes_indices_of_any_shape_and_type(shape, dtype, rng):
    q = fx.QArray(rng.integers(0, 256, (7, 9), np.uint8), "int8", scale=rng.random(7))
    indices = rng.integers(0, 7, shape).astype(dtype)
    np.testing.assert_array_equal(fx.get_rows(q, indices), np.asarray(q)[indices])


@given(array_shapes(min_dims=3, max_dims=5, max_side=4), st.integers(0, 2**32))
def test_indices_broadcast_against_leading_axes(shape, seed):
    rng = np.random.default_rng(seed)
    block = tuple(int(rng.integers(1, size + 1)) for size in shape)
    scale = rng.random([-(-size // run) for size, run in zip(shape, block, strict=True)])
    q = fx.QArray(rng.integers(0, 256, shape, np.uint8), "int8", scale=scale, block=block)
    leading = [int(rng.choice([1, size])) for size in shape[:-2]]
    indices = rng.integers(0, shape[-2], (*leading, 3))
    expected = np.take_along_axis(np.asarray(q), indices[..., None], axis=-2)
    np.testing.assert_array_equal(fx.get_rows(q, indices), expected)


def test_rows_need_fitting_axes():
    with pytest.raises(ValueError, match="at least two axes"):
        fx.get_rows(fx.QArray(codes(4), "int8"), [0])
    with pytest.raises(ValueError, match="do not broadcast"):
        fx.get_rows(fx.QArray(codes(2, 4, 4), "int8"), [[0]] * 3)


@pytest.mark.parametrize(
    ("key", "error"), [((0, 0), IndexError), (3, IndexError), ([0], TypeError), (None, TypeError)]
)
def test_bad_keys(key, error):
    with pytest.raises(error):
        fx.QArray(codes(3, 34), "q8_0")[key]


def test_attributes():
    q = fx.QArray(codes(3, 16), "NVFP4", scale=codes(3, 2), global_scale=np.float32(2))
    assert (q.format, q.shape, q.block, q.nbytes, len(q)) == ("nvfp4", (3, 32), (1, 16), 58, 3)
    assert (q.data.shape, q.scale.shape, q.global_scale) == ((3, 16), (3, 2), 2)
    assert repr(q) == "QArray('nvfp4', shape=(3, 32), block=(1, 16), nbytes=58)"


def test_iteration_gives_rows_and_never_an_empty_row():
    q = fx.QArray(np.arange(6, dtype=np.uint8).reshape(3, 2), "uint8")
    assert [np.asarray(row).tolist() for row in q] == [[0, 1], [2, 3], [4, 5]]
    with pytest.raises(TypeError, match="has no rows"):
        sum(q[1])
    assert np.asarray(fx.QArray(np.uint8(7), "uint8")[...]) == 7


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("q4_0", {"axis": 0}, "axis is for element formats"),
        ("int8", {"axis": 0}, "axis is for a 1-D scale"),
        ("int8", {"axis": 1, "scale": np.ones((2, 1))}, "axis is for a 1-D scale"),
        ("int8", {"axis": 7, "scale": [1.0], "block": 2}, "axis 7 is out of range"),
        ("mxfp8", {"axis": 0, "scale": np.ones(2, np.uint8)}, "takes no axis"),
        ("int8", {"dtype": "a,,"}, "dtype must be"),
        ("int8", {"scale": [[1.0], [1.0, 2.0]]}, "scale does not make an array"),
    ],
)
def test_arguments_that_would_be_ignored_or_misread(name, options, message):
    with pytest.raises(ValueError, match=message):
        fx.dequantize(np.zeros((2, 18), np.uint8), name, **options)
