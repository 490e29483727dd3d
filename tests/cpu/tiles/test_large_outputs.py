"""Outputs large enough to be streamed past the cache and shared among threads."""

import ml_dtypes
import numpy as np
import pytest

import floatx as fx
from oracles import sample, whole_blocks
from oracles.element import code_values, expanded, random_codes
from support import EMULATED, OUTPUTS, assert_same_bits, rounded

SHAPES = [(4201, 1001)] if EMULATED else [(4201, 1001), (1, 4_200_007), (600_001, 7)]


@pytest.mark.parametrize("shape", SHAPES)
def test_streaming_at_any_alignment(isa, shape, rng):
    data, block = random_codes("int8", shape, rng), (3, 5 if shape[1] == 7 else 96)
    scale = rng.normal(size=(-(-shape[0] // 3), -(-shape[1] // block[1]))).astype(np.float32)
    q = fx.QArray(data, "int8", scale=scale, block=block)
    values = code_values(data, "int8") * expanded(scale, block, shape)
    cases = [("bfloat16", 1, 3), ("float32", 20, 1), ("float16", 0, 2), ("float32", 63, 2)]
    for dtype, offset, threads in cases[: 1 if EMULATED else None]:
        expected = rounded(values, dtype)
        room = np.full(expected.nbytes + 256, 0xA5, np.uint8)
        start = 64 - room.ctypes.data % 64 + offset
        out = room[start : start + expected.nbytes].view(OUTPUTS[dtype]).reshape(shape)
        assert_same_bits(fx.dequantize(q, out=out, threads=threads), expected)
        assert (room[:start] == 0xA5).all() and (room[start + expected.nbytes :] == 0xA5).all()


def assert_streams(q, expected, threads_at_offset):
    room = np.empty(expected.nbytes + 256, np.uint8)
    for offset, threads in threads_at_offset:
        start = 64 - room.ctypes.data % 64 + offset
        out = room[start : start + expected.nbytes].view(expected.dtype).reshape(q.shape)
        room[:] = 0xA5
        assert_same_bits(fx.dequantize(q, out=out, threads=threads), expected)
        assert (room[:start] == 0xA5).all() and (room[start + expected.nbytes :] == 0xA5).all()


@pytest.mark.skipif(EMULATED, reason="large")
@pytest.mark.parametrize(
    "name", [n for n, f in fx.formats().items() if f.family in ("gguf", "trellis")]
)
def test_blocks_streaming_at_any_alignment(isa, name, rng):
    case = sample(name, 8, whole_blocks(name, 2080), rng)
    rows = rng.integers(0, 8, 1024)
    q = fx.QArray(case.q.data[rows], name, codebook=case.q.codebook)
    assert_streams(q, case.expected[rows], [(0, 1), (4 * rng.integers(1, 9), 2), (40, 1), (61, 1)])


@pytest.mark.parametrize(
    ("element", "block", "dtype"),
    [
        ("float8_e4m3fn", 128, "bfloat16"),
        ("float8_e4m3fn", 700, "float16"),
        ("float4_e2m1fn_x2", 16, "bfloat16"),
    ],
)
def test_scaled_tables_streaming_at_any_alignment(isa, element, block, dtype, rng):
    """Some tiles leave the short cut, for an extreme scale or at the end of a run or a row."""
    shape = (2000, 2112)
    data = random_codes(element, shape, rng)
    scale = rng.normal(size=(shape[0], -(-shape[1] // block))).astype(np.float32)
    if block == 16:
        scale = scale.astype(ml_dtypes.float8_e4m3fn)
    else:
        scale[rng.random(scale.shape) < 0.05] = 1e-38
    q = fx.QArray(data, element, scale=scale, block=(1, block))
    expected = rounded(code_values(data, element) * expanded(scale, (1, block), shape), dtype)
    assert_streams(
        q, expected, [(20, 1)] if EMULATED else [(0, 1), (20, 2), (32, 1), (44, 1), (2, 1), (63, 1)]
    )
