"""Element formats: every code, every way of scaling."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import floatx as fx
from oracles.element import (
    PLAIN,
    code_values,
    expanded,
    fused_multiply_add,
    random_codes,
    random_scales,
)
from support import EMULATED, OUTPUTS, assert_same_bits, guarded, rounded, third_party

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

ALL_BYTES = np.arange(256, dtype=np.uint8)
EXTREME_SCALES = np.array(
    [0, 0x80000000, 1, 0x400000, 0x7FFFFF, 0x800000, 0x3F800000, 0x3F808000, 0x3F818000, 0x33000001,
     0x477FF000, 0x7B800000, 0x7F7FFFFF, 0xFF7F8000, 0x7F800000, 0x7F800001,
     0x7FFFFFFF, 0xFFFFFFFF],
    np.uint32,
).view(np.float32)  # fmt: skip


@pytest.mark.parametrize("element", PLAIN)
def test_every_code_with_extreme_scales(isa, element):
    data = np.tile(ALL_BYTES, (len(EXTREME_SCALES), 1))
    values, column = code_values(data, element), EXTREME_SCALES[:, None]
    for dtype in OUTPUTS:
        assert_same_bits(fx.dequantize(data, element, dtype=dtype), rounded(values, dtype))
        for divide, operate in ((False, np.multiply), (True, np.divide)):
            q = fx.QArray(data, element, scale=EXTREME_SCALES, divide=divide)
            assert_same_bits(fx.dequantize(q, dtype=dtype), rounded(operate(values, column), dtype))
            narrow = (rounded(x, dtype).astype(np.float32) for x in (values, column))
            actual = fx.dequantize(q, dtype=dtype, round_operands=True)
            assert_same_bits(actual, rounded(operate(*narrow), dtype))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_rounding_boundary(isa, dtype):
    exact = np.arange(2**16, dtype=np.uint16).view(OUTPUTS[dtype]).astype(np.float32)
    ties = (exact[:-1].astype(np.float64) + exact[1:]).astype(np.float64) / 2
    bits = np.concatenate([exact, ties.astype(np.float32)]).view(np.uint32)
    values = np.concatenate([bits - 1, bits, bits + 1]).view(np.float32)
    assert_same_bits(fx.dequantize(values, "float32", dtype=dtype), rounded(values, dtype))


@pytest.mark.parametrize(
    "run", [1, 3, 16, 100] if EMULATED else [*range(1, 20), 32, 48, 100, 128, 256, 700]
)
def test_every_run_length_over_many_windows(isa, run, rng):
    shape = (2, 5000)
    data = random_codes("int8", shape, rng)
    scale = guarded(random_scales((2, -(-shape[1] // run)), rng))
    expected = code_values(data, "int8") * expanded(scale, (1, run), shape)
    assert_same_bits(fx.dequantize(data, "int8", scale=scale, block=(1, run)), expected)


@st.composite
def layouts(draw):
    leading = draw(st.lists(st.integers(1, 5), max_size=3))
    shape = (*leading, 2 * draw(st.integers(1, 40) | st.sampled_from([64, 128, 288, 300])))
    runs = (st.sampled_from([1, 2, 3, 16, 32, size]) | st.integers(1, size) for size in shape)
    return shape, tuple(draw(run) for run in runs)


@given(
    layout=layouts(),
    element=st.sampled_from(PLAIN),
    dtype=st.sampled_from(list(OUTPUTS)),
    scale_dtype=st.sampled_from(["float32", "float16", "float64", "bfloat16", "float8_e5m2"]),
    arithmetic=st.sampled_from(["multiply", "divide", "bias"]),
    global_operation=st.sampled_from([None, np.multiply, np.divide]),
    has_zero_point=st.booleans(),
    round_operands=st.booleans(),
    seed=st.integers(0, 2**32),
)
def test_any_layout_and_arithmetic(
    isa, layout, element, dtype, scale_dtype, arithmetic, global_operation, has_zero_point,
    round_operands, seed,
):  # fmt: skip
    (shape, block), rng = layout, np.random.default_rng(seed)
    grid = tuple(-(-size // run) for size, run in zip(shape, block, strict=True))
    data = random_codes(element, shape, rng)
    scale = rng.normal(size=grid).astype(getattr(ml_dtypes, scale_dtype, scale_dtype))
    options = {"scale": scale, "block": block, "divide": arithmetic == "divide"}

    codes, factors = code_values(data, element), expanded(scale, block, shape)
    if has_zero_point:
        options["zero_point"] = rng.integers(-128, 128, grid, np.int8)
        codes = codes - expanded(options["zero_point"], block, shape)
    if global_operation:
        options |= {"global_scale": 0.37, "global_divide": global_operation is np.divide}
        factors = global_operation(factors, np.float32(0.37))
    if round_operands:
        codes, factors = (rounded(x, dtype).astype(np.float32) for x in (codes, factors))
    if arithmetic == "bias":
        options["bias"] = rng.normal(size=grid).astype(np.float32)
        values = fused_multiply_add(codes, factors, expanded(options["bias"], block, shape))
    else:
        values = codes / factors if arithmetic == "divide" else codes * factors

    q, expected = fx.QArray(data, element, **options), rounded(values, dtype)
    assert_same_bits(fx.dequantize(q, dtype=dtype, round_operands=round_operands), expected)
    if len(shape) > 1:
        key = tuple(slice(rng.integers(n), None, rng.choice([1, 1, 2, -1])) for n in shape[:-1])
        actual = fx.dequantize(q[key], dtype=dtype, round_operands=round_operands)
        assert_same_bits(actual, expected[key])


@pytest.mark.parametrize(
    "name",
    ["qwen3_1_7b_fine_grained", "qwen3_4b_fine_grained_f16", "llama_dynamic_per_channel",
     "nvidia_llama_per_tensor"],
)  # fmt: skip
def test_published_checkpoints(isa, name):
    vector = np.load(third_party(f"published/{name}.npz"))
    actual = fx.dequantize(vector["codes"], "float8_e4m3fn", scale=vector["scale"])
    assert_same_bits(actual, vector["expected"])
