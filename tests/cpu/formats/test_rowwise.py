"""Encoding to fused rows, and PyTorch's word on both directions."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import floatx as fx
from oracles import whole_blocks
from oracles.rowwise import BITS, FBGEMM_BITS, decode, encode
from support import EMULATED, assert_same_bits, guarded, misaligned

every_format = pytest.mark.parametrize("name", BITS)

WIDTHS = [1, 3, 16, 21, 100, 258] if EMULATED else range(1, 521)


def widths(name, wanted=WIDTHS):
    return sorted({whole_blocks(name, cols) for cols in wanted})


def awkward_rows(cols, rng):
    """Ordinary, tiny, far from zero, constant, zero, full of ties and subnormal."""
    normal = rng.normal(size=(8, cols))
    ties = rng.integers(0, 2 * np.array([[255], [15], [3]]), (3, cols)) / 2
    ties[:, 0], ties[:, -1] = 0, [255, 15, 3]
    rows = [
        normal,
        normal * 10.0 ** rng.integers(-12, 4, (8, 1)),
        normal[:3] * 1e-3 + [[2051], [-700.3], [0.3]],
        np.full((5, cols), [[0.3], [2051], [-1], [0.0], [-0.0]]),
        ties,
        normal[:2] * 1e-40,
    ]
    return np.vstack(rows).astype(np.float32)


def torch_operator(name, verb):
    kind = {"rowwise8": "byte", "rowwise4": "4bit", "rowwise2": "2bit"}[name]
    return getattr(pytest.importorskip("torch").ops.quantized, f"embedding_bag_{kind}_{verb}")


@every_format
def test_equals_pytorch_at_every_width(isa, name, rng):
    torch = pytest.importorskip("torch")
    for cols in widths(name):
        x = torch.from_numpy(awkward_rows(cols, rng))
        theirs = torch_operator(name, "prepack")(x)
        assert_array_equal(fx.quantize(x, name).data, theirs, f"{cols=}")
        values = fx.dequantize(theirs, name).numpy()
        assert_same_bits(values, torch_operator(name, "unpack")(theirs).numpy(), f"{cols=}")


@pytest.mark.parametrize(("name", "bits"), FBGEMM_BITS.items())
def test_rows_with_their_scale_first(isa, name, bits, rng):
    for cols in widths(name, [1, 3, 16, 21, 100, 258]):
        x = awkward_rows(cols, rng)
        assert_array_equal(fx.quantize(guarded(x), name).data, encode(x, bits, fbgemm=True))
    with pytest.raises(ValueError, match="too large for the float16 scale and bias"):
        fx.quantize(np.float32([-65520, 0, 0, 0]), name)


@pytest.mark.parametrize("bits", FBGEMM_BITS.values())
def test_the_oracle_equals_fbgemm(bits, rng):
    torch, _ = pytest.importorskip("torch"), pytest.importorskip("fbgemm_gpu")
    x, ops = awkward_rows(104, rng), torch.ops.fbgemm
    theirs = ops.FloatToFusedNBitRowwiseQuantizedSBHalf(torch.from_numpy(x), bits)
    data = np.roll(theirs.numpy(), 4, 1)
    assert_array_equal(encode(x, bits, fbgemm=True), data)
    expected = ops.FusedNBitRowwiseQuantizedSBHalfToFloat(theirs, bits).numpy()
    assert_same_bits(decode(data, bits, fbgemm=True), expected)


@every_format
def test_the_oracle_equals_pytorch(name, rng):
    torch = pytest.importorskip("torch")
    x = awkward_rows(100, rng)
    theirs = torch_operator(name, "prepack")(torch.from_numpy(x))
    assert_array_equal(encode(x, BITS[name]), theirs)
    expected = torch_operator(name, "unpack")(theirs).numpy()
    assert_same_bits(decode(theirs.numpy(), BITS[name]), expected)


@pytest.mark.parametrize(
    ("name", "row", "stored"),
    [
        ("rowwise8", [-1, 0, 0.5, 1], "0080bfff 8180003c 000080bf"),
        ("rowwise8", [0, 0.5, 1.5, 255], "000002ff 0000803f 00000000"),
        ("rowwise8", [0.3] * 4, "00000000 00000000 9a99993e"),
        ("rowwise8", [0, 1e-8, 0, 0], "00800000 f0782c2e 00000000"),
        ("rowwise4", [0, 1, 2, 3], "50fa 6632 0000"),
        ("rowwise4", [0] * 4, "0000 003c 0000"),
        ("rowwise4", [0.3] * 4, "ffff 3780 cd34"),
        ("rowwise2", [-1, 0, 0.5, 1], "e8 5539 00bc"),
        ("rowwise2", [2051] * 4, "ff 55b5 0268"),
    ],
)
def test_rows_that_pytorch_packed(isa, name, row, stored):
    assert fx.quantize(np.float32(row), name).data.tobytes() == bytes.fromhex(stored)


@every_format
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16, np.float64])
def test_every_tail_stays_inside_its_input(isa, name, dtype, rng):
    for cols in widths(name, WIDTHS if EMULATED else [*range(1, 35), 255, 256, 257, 272, 520]):
        x = awkward_rows(cols, rng).astype(dtype)
        expected = encode(x.astype(np.float32), BITS[name])
        for placed in (guarded(x), guarded(x, "before"), misaligned(x)):
            assert_array_equal(fx.quantize(placed, name).data, expected, f"{cols=}")


@every_format
def test_zeros_of_both_signs_give_the_same_bytes_in_any_order(isa, name):
    x = np.where(np.eye(40, dtype=bool), np.float32(-0.0), np.float32(0.0))
    data = fx.quantize(np.vstack([x, -x]), name).data
    assert_array_equal(data, encode(x[:1], BITS[name]).repeat(80, 0))


@every_format
def test_any_rank_strides_and_source(name, rng):
    x = rng.normal(size=(4, 6, 48)).astype(np.float32)
    sources = (x, x[::-1, ::2], x[..., 4:28], x[..., ::2], x.T, x[0, 0], x.astype(">f4"))
    for source in (*sources, fx.quantize(x, "rowwise8")):
        q, values = fx.quantize(source, name), np.asarray(source, np.float32)
        expected = encode(values.reshape(-1, values.shape[-1]), BITS[name])
        assert q.shape == source.shape
        assert_array_equal(q.data, expected.reshape(*source.shape[:-1], -1))


@every_format
def test_threads_change_neither_bytes_nor_the_first_fault(name, rng):
    x = rng.standard_normal((9001, 64), np.float32)
    assert_array_equal(fx.quantize(x, name, threads=3).data, encode(x, BITS[name]))
    x[4090, 7] = x[4097, 0] = x[9000, 1] = np.nan
    with pytest.raises(ValueError, match=r"x\[4090, 7\] is nan"):
        fx.quantize(x, name, threads=3)


@every_format
@pytest.mark.parametrize("value", [np.nan, -np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_is_named(isa, name, value):
    for cols, col in ((4, 3), (20, 0), (20, 19), (260, 258)):
        for dtype in (np.float32, np.float16):
            x = np.ones((2, 19, cols), dtype)
            x[1, 17, col] = value
            with pytest.raises(ValueError, match=rf"x\[1, 17, {col}\] is {value}"):
                fx.quantize(x, name)


@pytest.mark.parametrize(
    ("name", "fits", "overflows"),
    [
        ("rowwise8", (-1.7e38, 1.7e38), (-2e38, 2e38)),
        ("rowwise4", (-65519, 0), (-65520, 0)),
        ("rowwise4", (65519, 65519), (65520, 65520)),
        ("rowwise4", (0, 65519 * 15), (0, 65520 * 15)),
        ("rowwise2", (0, 65519 * 3), (0, 65520 * 3)),
    ],
)
def test_a_row_too_large_for_its_scale_or_bias_is_named(isa, name, fits, overflows):
    x = np.float32([fits * 2, overflows * 2])
    assert np.isfinite(fx.dequantize(fx.quantize(x[:1], name))).all()
    with pytest.raises(ValueError, match=r"x\[1, :\] runs from .* too large"):
        fx.quantize(x, name)


def test_shapes_that_have_no_rows_or_no_whole_bytes():
    assert fx.quantize(np.zeros((0, 32), np.float32), "rowwise4").data.shape == (0, 20)
    for shape in ((3, 0), ()):
        with pytest.raises(ValueError, match="at least one value"):
            fx.quantize(np.zeros(shape, np.float32), "rowwise8")
    with pytest.raises(ValueError, match="multiple of 4 values, not 6"):
        fx.quantize(np.zeros((2, 6), np.float32), "rowwise2")
    with pytest.raises(ValueError, match="4 bytes plus"):
        fx.QArray(np.zeros((2, 3), np.uint8), "rowwise4")
