"""The arguments of `quantize` for element formats."""

import ml_dtypes
import numpy as np
import pytest

import floatx as fx
from floatx._ops.quantize.elements import nvfp4_global_scale
from support import assert_same_bits

E4M3 = "float8_e4m3fn"


@pytest.fixture
def x(rng):
    return rng.standard_normal((6, 64), np.float32)


def test_float64_is_rounded_once():
    x = np.array([1.0625 + 1e-12, 1.0625, 1.1875 - 1e-12, -1e300, 1e-300, np.nan])
    expected = np.array([1.125, 1, 1.125, -448, 0, np.nan], np.float32)
    assert_same_bits(np.asarray(fx.quantize(x, E4M3)), expected)
    assert np.asarray(fx.quantize(1.0625 + 1e-12, E4M3)) == 1.125


@pytest.mark.parametrize("recipe", ["modelopt", "compressed-tensors"])
def test_nvfp4_in_pieces_equals_nvfp4_whole(x, recipe):
    whole = fx.quantize(x, "nvfp4", recipe=recipe)
    shared = nvfp4_global_scale(abs(x).max(), recipe)
    assert shared == whole.global_scale
    for rows in (slice(0, 2), slice(2, 6)):
        piece = fx.quantize(x[rows], "nvfp4", recipe=recipe, global_scale=shared)
        assert_same_bits(np.asarray(piece), np.asarray(whole[rows]))
    again = fx.quantize(x, "nvfp4", recipe=recipe, scale=whole.scale, global_scale=shared)
    assert_same_bits(np.asarray(again), np.asarray(whole))


@pytest.mark.parametrize("options", [{}, {"block": (4, 16)}, {"scale": 0.01}])
def test_any_layout_gives_the_same_bytes(x, options):
    fp8 = fx.quantize(x, "float8_e5m2", block=-1)
    for source in (x.T, x[::-2], x[:, ::2], x.astype(">f4"), np.broadcast_to(x, (2, 6, 64)), fp8):
        expected = fx.quantize(np.array(source, np.float32, order="C"), E4M3, **options)
        assert_same_bits(fx.quantize(source, E4M3, **options).data, expected.data)


@pytest.mark.parametrize("shape", [(0, 32), (3, 0), (0,)])
def test_empty_arrays(shape):
    for name, options in ((E4M3, {}), ("uint8", {"block": -1}), ("mxfp4", {}), ("nvfp4", {})):
        q = fx.quantize(np.zeros(shape, np.float32), name, **options)
        assert np.asarray(q).shape == shape


def test_pytorch_in_and_out(x):
    torch = pytest.importorskip("torch")
    tensor = torch.from_numpy(x).bfloat16()
    assert fx.quantize(tensor, E4M3).data.equal(tensor.to(torch.float8_e4m3fn).view(torch.uint8))
    assert fx.quantize(tensor, "nvfp4").scale.dtype == torch.float8_e4m3fn


def test_flush_to_zero_changes_nothing(x):
    torch = pytest.importorskip("torch")
    x = x * np.float32(1e-39)
    cases = (("mxfp8", {}), ("nvfp4", {}), (E4M3, {"block": 8}), ("uint8", {"block": 8}))
    expected = [np.asarray(fx.quantize(x, name, **options)) for name, options in cases]
    torch.set_flush_denormal(True)
    try:
        found = [np.asarray(fx.quantize(x, name, **options)) for name, options in cases]
    finally:
        torch.set_flush_denormal(False)
    assert_same_bits(np.stack(found), np.stack(expected))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        (E4M3, {"recipe": "ue8m0"}, "needs block="),
        (E4M3, {"block": 8, "recipe": "ocp"}, "no recipe 'ocp', only modelopt, transformers"),
        (E4M3, {"block": 8, "saturate": False}, "recipes saturate"),
        (E4M3, {"block": 8, "global_scale": 2.0}, "only beside a given scale"),
        (E4M3, {"block": 0}, "positive size"),
        (E4M3, {"scale": [1, 1, 0, 1, 1, 1]}, r"not zero, but is 0.0 at \[2, 0\]"),
        (E4M3, {"scale": 1e-30, "global_scale": 1e-30}, "not zero"),
        (E4M3, {"scale": np.array(np.nan, ml_dtypes.bfloat16)}, "must be finite"),
        (E4M3, {"scale": np.ones((4, 1))}, "does not divide"),
        ("float8_e8m0fnu", {"block": 8}, "no recipe scales it"),
        ("mxfp4", {"block": 16}, "for every 32 values"),
        ("nvfp4", {"global_scale": 0.0}, "must lie between"),
        ("nvfp4", {"global_scale": [1.0, 2.0]}, "one number"),
    ],
)
def test_bad_options(x, name, options, message):
    with pytest.raises(ValueError, match=message):
        fx.quantize(x, name, **options)


def test_bad_values():
    with pytest.raises(ValueError, match="multiple of 2 values, not 3"):
        fx.quantize(np.zeros(3, np.float32), "mxfp4")
    with pytest.raises(ValueError, match=r"range of block \[0\] is too large"):
        fx.quantize(np.array([-3e38, 3e38], np.float32), "uint8", block=-1)
    with pytest.raises(ValueError, match=r"x\[1\] is 1e\+300, which is too large"):
        fx.quantize([0, 1e300], "mxfp8")
