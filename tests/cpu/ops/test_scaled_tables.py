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


@pytest.mark.parametrize("block", [(1, 128), (8, 128), (1, 256), (1, 300), (1, 1088), (3, 1088)])
def test_e4m3_under_any_scale(isa, block, rng):
    shape = (64, 1088)
    data = random_codes("uint8", shape, rng)
    data[data & 0x7F == 0x7F] = 0x7E
    data[rng.integers(64, size=9), rng.integers(1088, size=9)] = [0x7F, 0xFF, 0x7F] * 3
    scale = random_scales((-(-shape[0] // block[0]), -(-shape[1] // block[1])), rng)
    # Zero, a tie, and both sides of where the look-up gives way.
    scale.flat[:8] = [0, -0.0, 1 + 2**-8, 2**-100, 2**-99.99, 2**-118, 2**99.99, 2**120]
    q = fx.QArray(guarded(data), "float8_e4m3fn", scale=guarded(scale), block=block)
    values, scales = code_values(data, "float8_e4m3fn"), expanded(scale, block, shape)
    assert_both_roundings(q, values, scales, "bfloat16")
    rows = rng.integers(64, size=64)
    expected = rounded(values * scales, "bfloat16")[rows]
    assert_same_bits(fx.get_rows(q, rows, dtype="bfloat16"), expected)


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
