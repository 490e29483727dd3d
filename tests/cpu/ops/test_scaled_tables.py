"""Tensors large and regular enough for the table look-ups that stand in for float arithmetic."""

import ml_dtypes
import numpy as np
import pytest

import floatx as fx
from oracles.element import code_values, expanded, random_codes, random_scales
from support import assert_same_bits, guarded, rounded

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def assert_both_roundings(q, values, scale, dtype, operate=np.multiply):
    assert_same_bits(fx.dequantize(q, dtype=dtype), rounded(operate(values, scale), dtype))
    narrow = (rounded(x, dtype).astype(np.float32) for x in (values, scale))
    actual = fx.dequantize(q, dtype=dtype, round_operands=True)
    assert_same_bits(actual, rounded(operate(*narrow), dtype))


every_fp8 = pytest.mark.parametrize(
    "name", ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
)


@every_fp8
@pytest.mark.parametrize("block", [(1, 128), (8, 128), (1, 256), (1, 300), (3, 1088), (32, 1)])
def test_fp8_under_any_scale(isa, name, block, rng):
    shape = (32, 1088)
    data = random_codes("uint8", shape, rng)
    scale = random_scales((-(-shape[0] // block[0]), -(-shape[1] // block[1])), rng)
    # Zero, a tie, and both sides of where the look-up gives way.
    scale.flat[:8] = [0, -0.0, 1 + 2**-8, 2**-100, 2**-99.99, 2**-118, 2**99.99, 2**120]
    values, scales = code_values(data, name), expanded(scale, block, shape)
    for divide, operate in ((True, np.divide), (False, np.multiply)):
        q = fx.QArray(guarded(data), name, scale=guarded(scale), block=block, divide=divide)
        assert_both_roundings(q, values, scales, "bfloat16", operate)
    assert_both_roundings(q, values, scales, "float16")
    rows = rng.integers(32, size=40)
    expected = rounded(values * scales, "bfloat16")[rows]
    assert_same_bits(fx.get_rows(q, rows, dtype="bfloat16"), expected)


@every_fp8
def test_fp8_under_no_scale_and_every_scale_byte(isa, name, rng):
    shape = (64, 1088)
    data = random_codes("uint8", shape, rng)
    values = code_values(data, name)
    assert_same_bits(fx.dequantize(data, name, dtype="bfloat16"), rounded(values, "bfloat16"))
    for scale_type in (ml_dtypes.float8_e8m0fnu, ml_dtypes.float8_e4m3fn):
        scale = np.resize(np.arange(256, dtype=np.uint8), (64, 34)).view(scale_type)
        q = fx.QArray(guarded(data), name, scale=guarded(scale), global_scale=np.float32(3))
        scales = expanded(scale, (1, 32), shape) * np.float32(3)
        assert_both_roundings(q, values, scales, "bfloat16")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("divide", [False, True])
@pytest.mark.parametrize(
    ("block", "scale_type"),
    [((1, 16), "float8_e4m3fn"), ((1, 32), "float8_e8m0fnu"), ((2, 16), "float8_e5m2")],
)
def test_fp4_under_every_scale_byte(isa, block, scale_type, divide, dtype, rng):
    shape, global_scale = (64, 1088), np.float32(0.0137)
    data = random_codes("float4_e2m1fn_x2", shape, rng)
    grid = (shape[0] // block[0], shape[1] // block[1])
    scale = np.resize(rng.permutation(256).astype(np.uint8), grid).view(
        getattr(ml_dtypes, scale_type)
    )
    scaling = {"scale": guarded(scale), "global_scale": global_scale, "divide": divide}
    q = fx.QArray(guarded(data), "float4_e2m1fn_x2", block=block, **scaling)
    values, scales = code_values(data, q.format), expanded(scale, block, shape) * global_scale
    assert_both_roundings(q, values, scales, dtype, np.divide if divide else np.multiply)
