"""embedding_bag's arguments, and PyTorch's word on its results."""

import mmap
import re
import sys
import tracemalloc
from functools import partial

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import floatx as fx
from oracles.bags import assert_pooled, pool
from oracles.rowwise import BITS
from support import guarded, misaligned

MODES = ["sum", "mean", "max"]
TABLE = np.arange(12, dtype=np.float32).reshape(4, 3)


@pytest.fixture
def bags(rng):
    """Indices below 50, with their lengths and offsets."""
    lengths = np.array([0, 3, 1, 0, 40, 7, 0])
    return rng.integers(0, 50, lengths.sum()), lengths, lengths.cumsum() - lengths


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("padding_idx", [None, 4, -46])
def test_every_form_equals_pytorch(mode, padding_idx, bags, rng):
    values = rng.standard_normal((50, 37), np.float32)
    indices, lengths, offsets = bags
    indices[3:9] = 4
    table, i, o = map(torch.from_numpy, (values, indices, offsets))
    with_last = torch.cat([o, torch.tensor([len(i)])])
    options = {"mode": mode, "padding_idx": padding_idx}
    for args, extra in (
        ((i, o), {}),
        ((i.int(), o.int()), {}),
        ((i, with_last), {"include_last_offset": True}),
        ((i.reshape(3, 17),), {}),
    ):
        theirs = torch.nn.functional.embedding_bag(args[0], table, *args[1:], **options, **extra)
        torch.testing.assert_close(fx.embedding_bag(table, *args, **options, **extra), theirs)

    theirs = torch.nn.functional.embedding_bag(i, table.double(), o, **options)
    oracle, _ = pool(values, indices, lengths, mode=mode, padding_idx=padding_idx and 4)
    assert_allclose(oracle, theirs, atol=1e-13)


@pytest.mark.parametrize("name", BITS)
@pytest.mark.parametrize("cols", [16, 100, 520])
def test_pytorchs_packed_tables(name, cols, bags, rng):
    kind = {"rowwise8": "byte", "rowwise4": "4bit", "rowwise2": "2bit"}[name]
    prepack, look_up = (
        getattr(torch.ops.quantized, f"embedding_bag_{kind}_{verb}")
        for verb in ("prepack", "rowwise_offsets")
    )
    packed = prepack(torch.from_numpy(rng.standard_normal((50, cols), np.float32)))
    indices, _, offsets = map(torch.from_numpy, bags)
    for weights in (None, torch.from_numpy(rng.standard_normal(len(indices), np.float32))):
        ours = fx.embedding_bag(fx.QArray(packed, name), indices, offsets, weights=weights)
        theirs = look_up(packed, indices, offsets, per_sample_weights=weights)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)


def test_a_weighted_mean_divides_by_the_length():
    pooled = fx.embedding_bag(TABLE, [1, 2, 3], lengths=[2, 1], weights=[3, 1, 0.5], mode="mean")
    assert_array_equal(pooled, [(3 * TABLE[1] + TABLE[2]) / 2, TABLE[3] / 2])


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u4", "u8", ">i4", ">i8"])
def test_any_integers_and_strides(dtype):
    indices = np.array([3, 9, 1, 9, 0, 9], dtype)[::2]
    weights = np.array([4, 2, 1], ">f8")[::-1]
    expected = [TABLE[3], 2 * TABLE[1] + 4 * TABLE[0]]
    for name, cuts in (("offsets", [1, 0]), ("lengths", [2, 1])):
        cut = {name: np.array(cuts, dtype)[::-1]}
        assert_array_equal(fx.embedding_bag(TABLE, indices, weights=weights, **cut), expected)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("place", [guarded, misaligned, torch.from_numpy])
def test_arrays_that_need_no_converting_give_the_same_as_lists(mode, dtype, place, bags, rng):
    q = fx.quantize(rng.standard_normal((50, 20), np.float32), "rowwise4")
    indices, _, offsets = (array.astype(dtype) for array in bags)
    weights = None if mode == "max" else rng.standard_normal(len(indices), np.float32)
    for cuts, has_last in ((offsets, False), (np.append(offsets, dtype(len(indices))), True)):
        pool = partial(fx.embedding_bag, q, mode=mode, include_last_offset=has_last)
        ours = pool(place(indices), place(cuts), weights=None if mode == "max" else place(weights))
        assert_array_equal(
            ours, pool(indices.tolist(), cuts.tolist(), weights=weights), strict=True
        )


def test_weights_may_need_a_gradient_or_be_lazily_negated():
    indices, offsets, weights = torch.tensor([1, 2]), torch.tensor([0]), torch.tensor([2.0, -1.0])
    for lazy in (torch.nn.Parameter(weights), torch._neg_view(-weights), weights.bfloat16()):
        pooled = fx.embedding_bag(TABLE, indices, offsets, weights=lazy)
        assert_array_equal(pooled, [2 * TABLE[1] - TABLE[2]])


def test_transposed_indices_keep_their_weights(rng):
    indices, weights = rng.integers(0, 4, (2, 5, 3))
    pooled = fx.embedding_bag(TABLE, indices.T, weights=weights.T)
    assert_array_equal(pooled, (TABLE[indices] * weights[..., None]).sum(0))


def test_any_float_table(bags, rng):
    indices, lengths, _ = bags
    x = rng.standard_normal((50, 50), np.float32)
    repeated = np.broadcast_to(x[0, :5], (50, 5))
    for table in (x.T, x[:, ::2], x[:, 3:20], x.astype(">f2"), x.astype(np.float64), repeated):
        pooled = fx.embedding_bag(table, indices, lengths=lengths)
        assert_pooled(pooled, table.astype(np.float32), indices, lengths)
    parameter = torch.nn.Parameter(torch.from_numpy(x).bfloat16())
    pooled = fx.embedding_bag(parameter, indices, lengths=lengths).numpy()
    assert_pooled(pooled, parameter.detach().float().numpy(), indices, lengths)


def test_every_way_to_scale_uint8_codes(bags, rng):
    indices, lengths, _ = bags
    codes = rng.integers(0, 256, (50, 20), np.uint8)
    a, b = rng.standard_normal((2, 50), np.float32)
    for scaling in (
        {},
        {"scale": a},
        {"scale": a, "bias": b},
        {"scale": a[::-1], "bias": b[0]},
        {"scale": a[0], "bias": b[0]},
        {"scale": 0.1, "bias": -3},
        {"scale": a.astype(np.float16), "bias": b},
        {"scale": a.astype(">f4"), "bias": b.astype(">f4")},
        {"scale": a[:25], "bias": b[:25]},
        {"scale": a[:20], "bias": b[:20], "axis": -1},
        {"scale": a, "zero_point": codes[:, 0]},
        {"scale": a, "divide": True},
        {"scale": a, "global_scale": 3.0},
    ):
        q = fx.QArray(codes, "uint8", **scaling)
        assert_pooled(fx.embedding_bag(q, indices, lengths=lengths), np.asarray(q), *bags[:2])


def test_strided_tables_and_scales_are_not_copied():
    rows = 100_000
    numbers, codes = np.ones((rows, 2), np.float32), np.ones((rows, 20), np.uint8)
    tables = [np.ones((rows, 20), dtype)[:, :16] for dtype in (np.float32, np.float16)]
    tables.append(fx.QArray(codes[:, :16], "uint8", scale=numbers[:, 0], bias=numbers[:, 1]))
    tracemalloc.start()
    try:
        pooled = [fx.embedding_bag(table, [[0, rows - 1]])[0, 15] for table in tables]
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert pooled == [2, 2, 4]
    assert peak < rows


def test_a_look_up_sees_what_set_rows_wrote(rng):
    for name in BITS:
        q, x = fx.quantize(np.zeros((9, 8), np.float32), name), np.float32(rng.random((1, 8)))
        assert not fx.embedding_bag(q, [[7]]).any()
        fx.set_rows(q, [7], x)
        assert_array_equal(fx.embedding_bag(q, [[7, 6]]), fx.dequantize(fx.quantize(x, name)))


@pytest.mark.skipif(sys.platform == "win32", reason="needs a sparse file")
@pytest.mark.parametrize("name", ["rowwise8", "rowwise4", "float16", "q8_0"])
def test_a_mapped_table_beyond_4_gib(isa, name, tmp_path, rng):
    import resource

    stored = {"rowwise8": 72, "rowwise4": 36, "float16": 128, "q8_0": 68}[name]
    n_rows = 5 * 2**30 // stored
    rows = [0, 2**31 // stored, 2**32 // stored, 2**32 // stored + 1, n_rows - 1]
    data = rng.integers(0, 60, (len(rows), stored), np.uint8)
    with open(tmp_path / "table", "w+b") as file:
        for row, row_bytes in zip(rows, data, strict=True):
            file.seek(row * stored)
            file.write(row_bytes)
        file.flush()
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    (tmp_path / "table").unlink()

    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    q, values = fx.QArray(memory, name, shape=(n_rows, 64)), fx.dequantize(data, name)
    assert_array_equal(fx.get_rows(q, rows), values)
    for dtype in (np.int32, np.int64):
        assert_array_equal(fx.embedding_bag(q, np.array(rows, dtype)[:, None]), values)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 1.2 * before


@pytest.mark.skipif(sys.platform == "win32", reason="needs a sparse file")
@pytest.mark.parametrize("name", ["rowwise2", "mxfp8", "uint8"])
def test_rows_and_scales_set_in_mapped_files_beyond_4_gib(name, tmp_path, rng):
    x = rng.random((3, 128), np.float32)
    small = fx.quantize(x, name, **({"block": (1, -1)} if name == "uint8" else {}))
    n_rows = 2**32 // small.data.shape[1] + 1000
    rows = np.array([0, n_rows // 2, n_rows - 1])

    def mapped(part):
        if (array := getattr(small, part)) is None:
            return None
        large = np.memmap(tmp_path / part, array.dtype, "w+", shape=(n_rows, array.shape[1]))
        (tmp_path / part).unlink()
        if name != "rowwise2":
            large[rows] = array
        return large

    parts = {part: mapped(part) for part in ("data", "scale", "zero_point", "bias")}
    tracemalloc.start()
    try:
        q = fx.QArray(format=name, **parts)
        if name == "rowwise2":
            fx.set_rows(q, rows, x)
        pooled = fx.embedding_bag(q, rows, np.arange(3))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert_array_equal(pooled, fx.dequantize(small))
    assert peak < 2**22


@pytest.mark.parametrize("mode", MODES)
def test_nothing_to_pool(mode):
    for table in (TABLE, TABLE[:0], TABLE[:, :0]):
        cols = table.shape[1]
        for indices, cut, n_bags in (
            ([], {"offsets": []}, 0),
            ([], {"offsets": [0], "include_last_offset": True}, 0),
            ([], {"offsets": [0, 0]}, 2),
            ([], {"lengths": []}, 0),
            ([], {"lengths": [0]}, 1),
            (np.zeros((0, 4), int), {}, 0),
            (np.zeros((2, 0), int), {}, 2),
        ):
            pooled = fx.embedding_bag(table, indices, mode=mode, **cut)
            assert_array_equal(pooled, np.zeros((n_bags, cols), np.float32), strict=True)


def test_out_may_be_strided_a_tensor_or_the_table():
    bags, expected = [[3, 2], [0, 0], [1, 0], [0, 3]], TABLE[[3, 0, 1, 0]] + TABLE[[2, 0, 0, 3]]
    table = TABLE.copy()
    for out in (np.ones((3, 4), np.float32).T, torch.ones(4, 3), table):
        assert fx.embedding_bag(table, bags, out=out) is out
        assert_array_equal(out, expected)


FAULTS = [
    (IndexError, "indices[1] is 4, out of range for 4 rows", {"indices": [0, 4, -1]}),
    (IndexError, "indices[2] is 4294967297", {"indices": [0, 1, 2**32 + 1]}),
    (IndexError, f"indices[0] is {2**64 - 1}", {"indices": np.uint64([2**64 - 1, 0, 0])}),
    (IndexError, "indices[1, 0] is -1", {"indices": [[0], [-1]], "offsets": None}),
    (IndexError, "indices[0] is -1", {"indices": [-1, 0, 0], "padding_idx": -1}),
    (IndexError, "indices[0] is 9", {"indices": [9, 0, 0], "check": False}),
    (IndexError, "indices[0] is 0, out of range for 0 rows", {"table": TABLE[:0]}),
    (IndexError, "indices[2] is 2", {"table": TABLE[:2, :0]}),
    (TypeError, "indices must be integers", {"indices": [0.0, 1.0, 2.0]}),
    (TypeError, "indices must be integers", {"indices": [True, False, True]}),
    (ValueError, "offsets[0] is 1, not 0", {"offsets": [1, 2]}),
    (ValueError, "offsets[2] is 1, less than the 3 before it", {"offsets": [0, 3, 1]}),
    (ValueError, "offsets[1] is -1, less than the 0", {"offsets": [0, -1], "check": False}),
    (ValueError, "offsets[1] is 4, beyond the 3 indices", {"offsets": [0, 4]}),
    (ValueError, f"offsets[1] is {2**63}, beyond", {"offsets": np.uint64([0, 2**63])}),
    (ValueError, "offsets[1] is 2, but the last offset", {"include_last_offset": True}),
    (ValueError, "leaves the 3 indices in no bag", {"offsets": []}),
    (ValueError, "needs at least [0]", {"offsets": [], "include_last_offset": True}),
    (ValueError, "needs offsets", {"offsets": None, "lengths": [3], "include_last_offset": True}),
    (ValueError, "must both be 1-D", {"offsets": [[0]]}),
    (ValueError, "must both be 1-D", {"indices": [[0, 1, 2]]}),
    (TypeError, "offsets must be integers", {"offsets": [0.0]}),
    (ValueError, "need offsets or lengths", {"offsets": None}),
    (ValueError, "not both", {"lengths": [2, 1]}),
    (ValueError, "lengths[1] is -1", {"offsets": None, "lengths": [2, -1, 2]}),
    (ValueError, f"lengths[0] is {2**62}", {"offsets": None, "lengths": [*[2**62] * 4, 3]}),
    (ValueError, "lengths add up to 2, but there are 3", {"offsets": None, "lengths": [1, 1]}),
    (ValueError, "lengths[1] is 2, and runs past", {"offsets": None, "lengths": [2, 2, 1]}),
    (ValueError, "weights has shape (2,)", {"weights": [1, 2]}),
    (ValueError, "not 'max'", {"weights": [1, 2, 3], "mode": "max"}),
    (TypeError, "weights must be floats", {"weights": [1j, 2, 3]}),
    (ValueError, "mode must be", {"mode": "average"}),
    (IndexError, "padding_idx is 4", {"padding_idx": 4}),
    (TypeError, "padding_idx must be an integer", {"padding_idx": 1.0}),
    (ValueError, "table must be a matrix", {"table": TABLE[0]}),
    (TypeError, "QArray(table, format)", {"table": np.zeros((4, 12), np.uint8)}),
    (TypeError, "out must be float32, not float16", {"out": np.zeros((2, 3), np.float16)}),
    (TypeError, "out must be float32, not float64", {"out": np.zeros((2, 3))}),
    (ValueError, "out has shape (3, 3)", {"out": np.zeros((3, 3), np.float32)}),
]


@pytest.mark.parametrize("as_arrays", [False, True])
@pytest.mark.parametrize(("error", "message", "changes"), FAULTS, ids=[f[1] for f in FAULTS])
def test_faults_are_named(error, message, changes, as_arrays):
    arguments = {"table": TABLE, "indices": [0, 1, 2], "offsets": [0, 2]} | changes
    for name, value in arguments.items():
        if as_arrays and isinstance(value, list):
            is_weights = name == "weights" and np.isrealobj(value)
            arguments[name] = np.array(value, np.float32 if is_weights else None if value else int)
    with pytest.raises(error, match=re.escape(message)):
        fx.embedding_bag(**arguments)
