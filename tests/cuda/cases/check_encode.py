import ml_dtypes
import numpy as np
import pytest
from devices import IS_EMULATED, assert_same, assert_same_error, assert_same_qarray, gpu, host

import floatx as fx
from floatx._ops.quantize.recipes import _RECIPES
from floatx._registry.formats import REGISTRY
from oracles.element import PLAIN

ROWWISE = ["rowwise8", "rowwise4", "rowwise2", "fbgemm8", "fbgemm2"]
DIRECT = ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0"]
EVERY_HALF = np.arange(2**16, dtype=np.uint16)


def values(shape, rng):
    """Rows of every size, down to subnormals, with a zero and a constant row."""
    sizes = np.array([1, 0, 1e-40, 1e-30, 300, 1e-3, 1][: shape[0]])[:, None]
    x = (rng.normal(size=shape) * sizes).astype(np.float32)
    x[-1] = 0.3
    return x


def compare(x, name, **options):
    moved = {k: gpu(v) if isinstance(v, np.ndarray) else v for k, v in options.items()}
    assert_same_qarray(fx.quantize(gpu(x), name, **moved), fx.quantize(x, name, **options))


@pytest.mark.parametrize("name", PLAIN)
def test_casts_of_every_half(name):
    for dtype in (np.float16, ml_dtypes.bfloat16):
        x = EVERY_HALF.view(dtype)
        with np.errstate(all="ignore"):
            x = x if "float8" in name else np.where(np.isnan(x), dtype(0), x)
        compare(x, name)
    if "float8" in name:
        compare(x, name, saturate=False)


def test_float64_is_rounded_once():
    ties = np.array([17, 19, -17, 2.0**-10, 3 * 2.0**-10, 464, 1e-300, 1e300, np.nan])
    x = np.stack([ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties), -ties])
    compare(x, "float8_e4m3fn", saturate=False)


@pytest.mark.parametrize(
    ("name", "recipe"), [(name, recipe) for name in _RECIPES for recipe in _RECIPES[name]]
)
def test_recipes(name, recipe, rng):
    block = {} if REGISTRY[name].scale_dtype else {"block": (1, 128)}
    compare(values((7, 1152), rng), name, recipe=recipe, **block)


@pytest.mark.parametrize("name", ["float8_e4m3fn", "uint4_x2"] if IS_EMULATED else ["uint8"])
@pytest.mark.parametrize("block", [(-1, -1), (1, -1), (2, 128), (3, 24), (1, 5), (4, 1)])
def test_blocks(name, block, rng):
    for cols in (6, 40, 1030) if IS_EMULATED else (1030,):
        compare(values((7, cols), rng), name, block=block)
    compare(rng.normal(size=(3, 5, 2048)).astype(ml_dtypes.bfloat16), name, block=block)


def test_given_scales(rng):
    x = values((7, 64), rng)
    compare(x, "float8_e5m2", scale=0.37)
    compare(x, "int8", scale=np.array([1, 2, 1e-42, 1e-31, 5, 1, 3], np.float32))
    compare(x, "nvfp4", global_scale=0.01)
    compare(x, "mxfp8", scale=rng.integers(0, 255, (7, 2), np.uint8))


@pytest.mark.parametrize("name", ["q6_k", "tcq2"])
def test_from_another_format(name, rng):
    q = fx.quantize(rng.normal(size=(3, 256)).astype(np.float32), name)
    for target in ("mxfp8", "rowwise4", "q8_0"):
        assert_same_qarray(fx.quantize(q.to("cuda"), target), fx.quantize(q, target))


@pytest.mark.parametrize("name", ROWWISE)
def test_fused_rows(name, rng):
    for cols in (4, 100, 1100, *([1, 7] if name == "rowwise8" else [])):
        compare(values((7, cols), rng), name)


@pytest.mark.parametrize("name", DIRECT)
def test_gguf_blocks(name, rng):
    compare(values((7, 1056), rng), name)
    compare(rng.integers(-16, 17, (40, 32)).astype(ml_dtypes.bfloat16) / 2, name)  # with ties
    x = values((7, 64), rng)
    x[2, 40] = 7e4  # beyond float16, and yet within reach
    compare(x, name)
    x[4, [37, 50]] = -3e8
    assert_same_error(fx.quantize, x, name)


@pytest.mark.parametrize("name", [*ROWWISE[:3], "q5_1", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_values_that_are_not_finite(name, bad, rng):
    x = values((7, 96), rng)
    x[4, 70] = x[5, 2] = bad
    assert_same_error(fx.quantize, x, name)
    unchecked = host(fx.dequantize(fx.quantize(gpu(x), name, check=False)))
    if name in ROWWISE:
        assert np.isnan(unchecked[4:6]).all()


def test_other_refusals():
    x = np.array([[1, 2, 3, 4], [-3e38, 0, 3e38, 0]], np.float32)
    assert_same_error(fx.quantize, x, "rowwise4")
    assert_same_error(fx.quantize, x, "uint8", block=(1, -1))
    assert_same_error(fx.quantize, x, "int8", saturate=False)
    assert_same_error(fx.quantize, x, "int8", scale=np.array([1, 0], np.float32))
    with pytest.raises(TypeError, match="CPU only"):
        fx.quantize(gpu(np.ones(32, np.float32)), "iq4_nl")
    with pytest.raises(TypeError, match="importance= on the CPU only"):
        fx.quantize(gpu(np.ones(32, np.float32)), "q8_0", importance=np.ones(32))


@pytest.mark.parametrize("name", ["float8_e4m3fn", "nvfp4", "rowwise8", "q4_0", "tcq3"])
def test_no_rows(name):
    x = np.empty((0, 128), np.float32)
    assert_same(fx.dequantize(fx.quantize(gpu(x), name)), x)
