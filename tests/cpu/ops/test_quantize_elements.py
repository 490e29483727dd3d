"""Encoding the element formats, against ml_dtypes and the recipes' own libraries."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import floatx as fx
from floatx._ops.quantize.recipes import _RECIPES
from floatx._registry.formats import REGISTRY
from oracles.element import code_values, expanded
from support import DATA, EMULATED, assert_same_bits, guarded, misaligned

FP8 = ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"]
FP4 = "float4_e2m1fn_x2"
INTEGERS = {"int8": (-128, 127), "uint8": (0, 255), "uint4_x2": (0, 15)}
EVERY_RECIPE = [(name, recipe) for name, recipes in _RECIPES.items() for recipe in recipes]


def pack(codes, name):
    return codes[..., ::2] | codes[..., 1::2] << 4 if name.endswith("_x2") else codes


def cast(x, name, saturate=True):
    with np.errstate(all="ignore"):
        if name in INTEGERS:
            codes = np.rint(x.astype(np.float32)).clip(*INTEGERS[name]).astype(np.int16)
            return pack(codes.astype(np.int8 if name == "int8" else np.uint8), name)
        dtype = getattr(ml_dtypes, name.removesuffix("_x2"))
        if saturate:
            largest, x = np.float32(ml_dtypes.finfo(dtype).max), x.astype(np.float32)
            x = np.where(abs(x) > largest, np.copysign(largest, x), x)
        return pack(x.astype(dtype).view(np.uint8), name)


def boundaries():
    """Every bfloat16, as all ties are, with the float32 on either side."""
    bits = np.arange(1 << 16, dtype=np.uint32) << 16
    return np.concatenate([bits - 1, bits, bits + 1]).view(np.float32)


@pytest.mark.parametrize("name", [*FP8, FP4, *INTEGERS])
def test_casts_equal_ml_dtypes(isa, name):
    halves = np.arange(1 << 16, dtype=np.uint16)
    for x in (halves.view(np.float16), halves.view(ml_dtypes.bfloat16), boundaries()):
        if name not in FP8:
            with np.errstate(invalid="ignore"):
                x = np.where(np.isnan(x), np.zeros_like(x), x)
        for saturate in (True,) if name in INTEGERS else (True, False):
            q = fx.quantize(x, name, saturate=saturate)
            assert_same_bits(q.data, cast(x, name, saturate), f"{x.dtype} {saturate=}")


@pytest.mark.parametrize("name", ["float8_e4m3fn", FP4, "int8"])
def test_every_tail_stays_inside_its_buffers(isa, name, rng):
    for cols in [2, 18, 258] if EMULATED else [*range(2, 70, 2), 254, 256, 258, 544]:
        for dtype in (np.float32, np.float16):
            x = rng.normal(0, 4, (3, cols)).astype(dtype)
            for place in (guarded, misaligned):
                assert_same_bits(fx.quantize(place(x)[::-1], name).data, cast(x[::-1], name))
                scaled = fx.quantize(place(x), name, block=(2, 5))
                assert_same_bits(scaled.data, fx.quantize(x, name, block=(2, 5)).data)


@pytest.mark.parametrize(
    ("file", "name", "options"),
    [
        ("fp8-block", "float8_e4m3fn", {"block": (128, 128), "recipe": "transformers"}),
        ("fp8-block-ue8m0", "float8_e4m3fn", {"block": (32, 32), "recipe": "ue8m0"}),
        ("ct-fp8-block", "float8_e4m3fn", {"block": (128, 128), "recipe": "compressed-tensors"}),
        ("modelopt-fp8", "float8_e4m3fn", {"block": (-1, -1)}),
        ("ct-mxfp8", "mxfp8", {}),
        ("ct-mxfp4", "mxfp4", {}),
        ("ct-nvfp4", "nvfp4", {"recipe": "compressed-tensors"}),
        ("modelopt-nvfp4", "nvfp4", {}),
    ],
)
def test_recipes_reproduce_their_libraries(isa, file, name, options):
    vectors = dict(np.load(DATA / "recipes" / f"{file}.npz"))
    q = fx.quantize(vectors.pop("source").view(ml_dtypes.bfloat16), name, **options)
    for key, expected in vectors.items():
        ours = getattr(q, "data" if key == "codes" else key)
        assert_same_bits(ours.reshape(-1).view(np.uint8), expected, key)


@pytest.mark.parametrize(
    ("name", "recipe", "threshold", "inclusive"),
    [
        ("mxfp8", "ocp", 2, True),
        ("mxfp4", "ocp", 2, True),
        ("mxfp8", "rceil", 1.75, False),
        ("mxfp4", "rceil", 1.5, False),
        ("mxfp8", "even", 1.9375, True),
        ("mxfp4", "even", 1.75, True),
        ("mxfp8", "compressed-tensors", 1.75, True),
    ],
)
def test_mx_exponents(isa, name, recipe, threshold, inclusive):
    amax = boundaries()
    amax = amax[(amax > 0) & (amax < 2.0**127)][:: 37 if EMULATED else 1]
    half, exponent = np.frexp(amax)
    exponent += (2 * half >= threshold if inclusive else 2 * half > threshold) - 1
    expected = np.maximum(exponent - (8 if name == "mxfp8" else 2) + 127, 0)
    q = fx.quantize(np.stack([-amax, amax / 2], -1), name, recipe=recipe)
    np.testing.assert_array_equal(q.scale.view(np.uint8)[:, 0], expected)


def reduce_blocks(ufunc, x, block):
    for axis, size in enumerate(block):
        x = ufunc.reduceat(x, range(0, x.shape[axis], size), axis)
    return x


@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 9), st.integers(1, 600)),
    block=st.tuples(*[st.sampled_from([-1, 1, 2, 3, 16, 32, 100, 256, 300])] * 3),
    name=st.sampled_from(["float8_e4m3fn", "int8", "uint8"]),
)
def test_computed_and_given_scales(isa, shape, block, name):
    x = np.random.default_rng(shape).normal(-1, 1, shape).astype(np.float32)
    q = fx.quantize(x, name, block=block)
    if name == "uint8":
        least = reduce_blocks(np.minimum, x, q.block)
        assert_same_bits(q.bias, least)
        x = x - expanded(least, q.block, shape)
    amax = reduce_blocks(np.maximum, abs(x), q.block)
    scale = np.where(amax, amax / {"int8": 127, "uint8": 255}.get(name, 448), 1)
    assert_same_bits(q.scale, scale)
    assert_same_bits(q.data, cast(x / expanded(scale, q.block, shape), name))
    assert_same_bits(fx.quantize(x, name, scale=scale, block=block).data, q.data)


@pytest.mark.parametrize(("name", "recipe"), EVERY_RECIPE)
def test_zero_constant_tiny_and_huge_blocks(isa, name, recipe):
    block = None if "fp" in name else 32
    ramp = np.linspace(0, 1, 32)
    for amax in (0, 1e-45, 1e-40, 1e-37, 1e-30, 0.3, 1e30, 3.1e38, np.finfo(np.float32).max):
        x = (amax * np.stack([0 * ramp, ramp, -ramp, 1 + 0 * ramp])).astype(np.float32)
        y = np.asarray(fx.quantize(x, name, block=block, recipe=recipe))
        assert not y[0].any()
        np.testing.assert_allclose(y, x, rtol=0, atol=max(0.26 * amax, 1e-36), err_msg=f"{amax=}")


@pytest.mark.parametrize(("name", "recipe"), EVERY_RECIPE)
def test_same_bytes_as_the_scalar_code(isa, name, recipe):
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(40, 96)) * 10.0 ** rng.integers(-44, 37, (40, 1))).astype(np.float32)
    options = {"block": None if "fp" in name else 32, "recipe": recipe}
    q = fx.quantize(x, name, **options)
    fx._cpu.force_isa("scalar")
    expected = fx.quantize(x, name, **options)
    assert (q.data.tobytes(), q.scale.tobytes()) == (
        expected.data.tobytes(),
        expected.scale.tobytes(),
    )


@pytest.mark.skipif(EMULATED, reason="large")
@pytest.mark.parametrize("shape", [(1, 1_300_000), (1300, 1000)])
def test_threads_share_blocks(shape, rng):
    x = rng.standard_normal(shape, np.float32)
    for block in ((-1, -1), (700, 300), (1, 16)):
        q = fx.quantize(x, "float8_e4m3fn", block=block, threads=3)
        scale = reduce_blocks(np.maximum, abs(x), q.block) / 448
        assert_same_bits(q.scale, scale)
        assert_same_bits(q.data, cast(x / expanded(scale, q.block, shape), "float8_e4m3fn"))
    x.flat[[600_001, 1_200_000]] = np.nan
    with pytest.raises(ValueError, match=r"x\[(0, 600001|600, 1)\] is nan"):
        fx.quantize(x, "int8", threads=3)


@pytest.mark.parametrize(
    ("value", "name", "options"),
    [
        (np.nan, FP4, {}),
        (np.nan, "uint8", {}),
        (127.5, "int8", {"saturate": False}),
        (-0.51, "uint4_x2", {"saturate": False}),
        (np.inf, "float8_e5m2", {"scale": 2.0}),
        (np.nan, "float8_e4m3fn", {"block": -1}),
        (-np.inf, "mxfp4", {}),
        (np.inf, "nvfp4", {"global_scale": 1.0}),
    ],
)
def test_unencodable_values_are_located(isa, value, name, options):
    x = np.full((2, 3, 300), -0.5, np.float32)
    assert code_values(fx.quantize(x, name, **options).data, REGISTRY[name].kernel).max() <= 0
    x[1, 2, 277] = x[1, 2, 290] = value
    with pytest.raises(ValueError, match=rf"x\[1, 2, 277\] is {value}"):
        fx.quantize(x, name, **options)
