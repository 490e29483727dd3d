"""A call costs what its rows do, whatever the size of the table and however that lies in memory."""

import mmap
import os
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

import floatx as fx
from oracles.adjusted import adjusted
from support import assert_same_bits

ROWS = 100_000


def numbers(rng, *shape, dtype=np.float32):
    return rng.uniform(1, 2, shape).astype(dtype)


def codes(rng, *shape):
    return rng.integers(0, 100, shape, np.uint8)


def in_columns(rng, *names):
    grid = numbers(rng, ROWS, len(names))
    return fx.QArray(codes(rng, ROWS, 32), "uint8", **dict(zip(names, grid.T, strict=True)))


def scaled(rng, scale, name="int8", **others):
    return fx.QArray(codes(rng, ROWS, 32), name, scale=scale, **others)


TABLES = {
    "a column of scales": lambda r: scaled(r, numbers(r, ROWS, 2)[:, 0]),
    "scale and bias in one array": lambda r: in_columns(r, "scale", "bias"),
    "and zero points": lambda r: in_columns(r, "scale", "bias", "zero_point"),
    "every other row": lambda r: fx.quantize(numbers(r, 2 * ROWS, 32), "mxfp4")[::2],
    "backwards": lambda r: scaled(r, numbers(r, ROWS, 2))[::-1],
    "broadcast scales": lambda r: scaled(r, np.broadcast_to(numbers(r, 2), (ROWS, 2))),
    "transposed scales": lambda r: scaled(r, numbers(r, 2, ROWS).T),
    "transposed blocks": lambda r: scaled(r, numbers(r, 2, ROWS // 4).T, block=(4, 16)),
    "byte-swapped scales": lambda r: scaled(r, numbers(r, ROWS, dtype=">f4")),
    "scales in odd records": lambda r: scaled(r, np.ones(ROWS, "u1, f4")["f1"]),
    "a bias that lies otherwise": lambda r: scaled(
        r, numbers(r, ROWS), "uint8", bias=numbers(r, ROWS, 3)[:, 1]
    ),
    "transposed data": lambda r: fx.QArray(codes(r, 32, ROWS).T, "uint8"),
    "byte-swapped data": lambda r: fx.QArray(numbers(r, ROWS, 32, dtype=">f2"), "float16"),
    "row factors": lambda r: adjusted("int8", (2 * ROWS, 32), r, row_scale=True).q[::2],
}
UNSETTABLE = ("and zero points", "broadcast", "transposed blocks", "byte-swapped data", "row f")


def within_budget(call):
    """Its result. It may allocate less than a byte for every two rows of a table."""
    tracemalloc.start()
    try:
        result = call()
        assert tracemalloc.get_traced_memory()[1] < ROWS // 2
    finally:
        tracemalloc.stop()
    return result


@pytest.mark.parametrize("name", TABLES)
def test_a_few_rows_of_a_large_table(name, rng):
    q = TABLES[name](rng)
    dense, indices = np.asarray(q[:]), np.array([ROWS - 1, 7, 0, 7, 50_001])
    assert_same_bits(within_budget(lambda: fx.get_rows(q, indices)), dense[indices])
    for options in ({}, {"padding_idx": 7, "mode": "mean"}, {"padding_idx": 8}):
        arguments = {"indices": indices, "offsets": np.array([0, 2]), **options}
        pooled = within_budget(lambda: fx.embedding_bag(q, **arguments))  # noqa: B023
        assert_same_bits(pooled, fx.embedding_bag(dense, **arguments))
    assert fx.get_rows(q, []).shape == (0, 32)
    assert not fx.embedding_bag(q, [], [0]).any()
    for bad in (-1, ROWS):
        with pytest.raises(IndexError, match=rf"indices\[0, 1\] is {bad}"):
            fx.embedding_bag(q, [[0, bad]])
    if not name.startswith(UNSETTABLE):
        fx.set_rows(q, [8], dense[:1])  # for what is done only once
        within_budget(lambda: fx.set_rows(q, [7], np.zeros((1, 32), np.float32)))
        assert not fx.get_rows(q, [7]).any()


@pytest.mark.parametrize(("name", "block"), [("nvfp4", None), ("uint8", 16), ("int8", -1)])
def test_the_filled_part_of_a_cache(name, block, rng):
    cache, x = fx.zeros((4, ROWS, 32), name, block=block), numbers(rng, 4, 1, 32)
    fx.set_rows(cache, [9], x)
    within_budget(lambda: fx.set_rows(cache[:, :-1], [5], x))
    row = within_budget(lambda: fx.get_rows(cache[:, :-1], [5]))
    assert_same_bits(row, fx.get_rows(cache, [9]))
    out = np.empty((4, ROWS // 2, 32), np.float16)
    within_budget(lambda: fx.dequantize(cache[:, : ROWS // 2], out=out))
    assert_same_bits(out[:, 5:6], row.astype(np.float16))


@st.composite
def placements(draw, rank):
    """A function that copies an array into a wider one, and gives the view that shows it."""
    steps = [draw(st.sampled_from([1, 1, 1, 2, -1, -3])) for _ in range(rank)]
    spare = [draw(st.integers(0, 1)) for _ in range(rank)]
    order = draw(st.one_of(st.just(range(rank)), st.permutations(range(rank))))

    def place(array):
        sizes = [n * abs(step) + k for n, step, k in zip(array.shape, steps, spare, strict=True)]
        wide = np.zeros([sizes[a] for a in order], array.dtype).transpose(np.argsort(order))
        view = wide[tuple(np.s_[::step] for step in steps)][tuple(map(slice, array.shape))]
        view[...] = array
        return view

    return place


@given(leading=array_shapes(max_dims=3, max_side=4), data=st.data())
def test_scales_may_lie_in_any_way(leading, data):
    rng, shape = np.random.default_rng(0), (*leading, 64)
    block = (*(data.draw(st.integers(1, n)) for n in leading), data.draw(st.sampled_from([16, 64])))
    grid = [-(-n // b) for n, b in zip(shape, block, strict=True)]
    names = data.draw(st.sampled_from([(), ("bias",), ("zero_point", "bias")]))
    operands = {name: numbers(rng, *grid) for name in ("scale", *names)}
    places = st.sampled_from([data.draw(placements(len(shape))) for _ in range(2)])
    placed = {name: data.draw(places)(array) for name, array in operands.items()}
    stored = codes(rng, *shape)
    plain, q = (fx.QArray(stored, "uint8", block=block, **o) for o in (operands, placed))

    assert_same_bits(fx.dequantize(q), fx.dequantize(plain))
    assert_same_bits(fx.get_rows(q, [leading[-1] - 1]), fx.get_rows(plain, [leading[-1] - 1]))
    if len(leading) == 1:
        x, bags = numbers(rng, 2, 64), [range(len(q))]
        assert_same_bits(fx.embedding_bag(q, bags), fx.embedding_bag(np.asarray(plain), bags))
        for activations in ("float32", "int8"):
            products = (fx.linear(x, w, activations=activations) for w in (q, plain))
            np.testing.assert_allclose(*products, rtol=1e-5)


def test_scales_in_a_tensor_are_not_taken_apart():
    torch = pytest.importorskip("torch")
    data, scale = torch.zeros(ROWS, 4, dtype=torch.int8), torch.ones(ROWS)
    assert within_budget(lambda: fx.QArray(data, "int8", scale=scale)).block == (1, 4)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize(("name", "block"), [("tcq3", None), ("uint8", 32)])
def test_one_token_leaves_the_rest_of_a_cache_untouched(name, block):
    token = np.ones((32, 8, 1, 128), np.float32)
    fx.set_rows(fx.zeros(token.shape, name, block=block), [0], token)
    before = resident_bytes()
    cache = fx.zeros((32, 8, 32768, 128), name, block=block)
    fx.set_rows(cache, [0], token)
    assert resident_bytes() - before < 3 * 256 * mmap.PAGESIZE + cache.nbytes // 20


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_has_its_own_cache():
    cache = fx.zeros((8192, 512), "int8")
    if not (child := os.fork()):
        cache.data[0] = 1
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert not cache.data[0].any()


def test_a_cache_too_large_for_any_machine():
    with pytest.raises(MemoryError):
        fx.zeros((2**40, 2**20), "int8")
