"""Outputs large enough to be streamed past the cache and shared among threads."""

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


@pytest.mark.skipif(EMULATED, reason="only AVX-512 streams GGUF values from registers")
@pytest.mark.parametrize("name", [n for n, f in fx.formats().items() if f.family == "gguf"])
def test_gguf_streaming_at_any_alignment(name, rng):
    case = sample(name, 8, whole_blocks(name, 2080), rng)
    rows = rng.integers(0, 8, 1024)
    q, expected = fx.QArray(case.q.data[rows], name), case.expected[rows]
    room = np.full(expected.nbytes + 256, 0xA5, np.uint8)
    for offset, threads in ((0, 1), (4 * rng.integers(1, 16), 2), (61, 1)):
        start = 64 - room.ctypes.data % 64 + offset
        out = room[start : start + expected.nbytes].view(np.float32).reshape(q.shape)
        room[:] = 0xA5
        assert_same_bits(fx.dequantize(q, out=out, threads=threads), expected)
        assert (room[:start] == 0xA5).all() and (room[start + expected.nbytes :] == 0xA5).all()
