"""embedding_bag's kernels on each ISA. tests/ops/test_embedding_bag.py has the verb's arguments."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import floatx as fx
from oracles import sample, whole_blocks
from oracles.bags import assert_pooled
from oracles.element import fused_multiply_add
from oracles.rowwise import BITS, FBGEMM_BITS, decode, encode
from support import EMULATED, OUTPUTS, assert_same_bits, guarded, misaligned

MODES = ["sum", "mean", "max"]
WIDTHS = [1, 3, 7, 16, 21, 100, 258] if EMULATED else [*range(1, 200), *range(240, 290), 520]
FEW_WIDTHS = [4, 36] if EMULATED else [4, 12, 16, 36, 100, 132, 300]

# The tables that have loops of their own, and int8 for all that go through the reader.
TABLES = [*OUTPUTS, *BITS, *FBGEMM_BITS, "uint8", "int8"]
every_table = pytest.mark.parametrize("name", TABLES)


def make_table(name, rows, cols, rng, place=np.asarray):
    """A table, with each of its arrays passed through `place`, and its values."""
    x = rng.standard_normal((rows, whole_blocks(name, cols)), np.float32)
    if name in OUTPUTS:
        x = x.astype(OUTPUTS[name])
        return place(x), x.astype(np.float32)
    if bits := (BITS | FBGEMM_BITS).get(name):
        data = encode(x, bits, name in FBGEMM_BITS)
        return fx.QArray(place(data), name), decode(data, bits, name in FBGEMM_BITS)
    codes = rng.integers(0, 256, x.shape, np.uint8).view(name)
    numbers = place(rng.standard_normal((rows, 2), np.float32))
    scale, bias = numbers[:, :1], numbers[:, 1:]
    q = fx.QArray(place(codes), name, scale=scale, bias=bias)
    return q, fused_multiply_add(codes, scale, bias)


def check(table, values, indices, lengths, out=None, threads=None, **options):
    actual = fx.embedding_bag(table, indices, lengths=lengths, out=out, threads=threads, **options)
    if (name := getattr(table, "format", None)) == "rowwise8" and "weights" not in options:
        options["biases"] = table.data[:, -4:].copy().view(np.float32)
    if name == "fbgemm8" and "weights" not in options:
        options["biases"] = table.data[:, 2:4].copy().view(np.float16).astype(np.float32)
    assert_pooled(actual, values, indices, lengths, f"{values.shape=}", **options)


def check_modes(table, values, indices, lengths, rng, **options):
    weights = rng.standard_normal(len(indices), np.float32)
    for mode in MODES:
        check(table, values, indices, lengths, mode=mode, **options)
    for mode in ("sum", "mean"):
        check(table, values, indices, lengths, mode=mode, weights=weights, **options)


@every_table
def test_every_width_stays_inside_its_buffers(isa, name, rng):
    lengths = [0, 9, 1]
    indices, weights = guarded(np.arange(10) % 3), guarded(rng.standard_normal(10, np.float32))
    for cols in sorted({whole_blocks(name, cols) for cols in WIDTHS}):
        table, values = make_table(name, 3, cols, rng, guarded)
        out = guarded(np.ones((3, cols), np.float32))
        for options in ({}, {"weights": weights, "mode": "mean"}, {"mode": "max"}):
            check(table, values, indices, lengths, out, **options)


@every_table
@pytest.mark.parametrize("place", [partial(guarded, side="before"), misaligned])
def test_any_address(isa, name, place, rng):
    for cols in FEW_WIDTHS:
        table, values = make_table(name, 40, cols, rng, place)
        weights, out = place(np.float32(rng.random(40))), place(np.ones((2, cols), np.float32))
        for dtype in (np.int32, np.int64):
            check(table, values, place(np.arange(40, dtype=dtype)), [33, 7], out, weights=weights)


@every_table
def test_any_row_stride(isa, name, rng):
    for cols in FEW_WIDTHS:
        table, values = make_table(name, 30, cols, rng, guarded)
        for key in (slice(None, None, -1), slice(2, None, 3), slice(29, None)):
            n = len(values[key])
            check(table[key], values[key], np.arange(2 * n) % n, [n, n])


@every_table
def test_long_bags_and_many_bags(isa, name, rng):
    """The kernels take 512 indices, or 512 bags, at a time."""
    lengths = [511, 1, 512, 513, 0, 1024, 3, 1300, *[0] * 600, 2, *[1] * 40, 600]
    indices = rng.integers(0, 7, sum(lengths))
    indices[2600:3700] = 5
    for cols in (4, 132):
        table, values = make_table(name, 7, cols, rng)
        for padding_idx in (None, 5):
            check_modes(table, values, indices, lengths, rng, padding_idx=padding_idx)


@pytest.mark.parametrize("name", fx.formats())
def test_every_format(isa, name, rng):
    for cols in (whole_blocks(name, 20), whole_blocks(name, 600)):
        case = sample(name, 12, cols, rng)
        q, values = case.build(guarded), case.expected
        # Random scales can overflow, so the reference is float32 too, with two rows to a bag.
        rows = rng.integers(0, 12, (9, 2))
        with np.errstate(all="ignore"):
            assert_array_equal(fx.embedding_bag(q, rows), values[rows].sum(1))
            assert_array_equal(fx.embedding_bag(q, rows, mode="max"), values[rows].max(1))


@every_table
def test_sums_are_those_of_decoded_rows_in_order(isa, name, rng):
    for cols in FEW_WIDTHS:
        table, values = make_table(name, 50, cols, rng)
        indices = rng.integers(0, 50, (3, 601))
        expected = values[indices].cumsum(1)[:, -1]
        assert_same_bits(fx.embedding_bag(table, indices, weights=np.ones((3, 601))), expected)
        if name not in ("rowwise8", "fbgemm8"):
            assert_same_bits(fx.embedding_bag(table, indices), expected)


def test_rowwise8_sums_four_rows_at_a_time_from_their_biases(isa, rng):
    for cols in FEW_WIDTHS:
        table, _ = make_table("rowwise8", 600, cols, rng)
        groups = table.data.reshape(150, 4, -1).swapaxes(0, 1)
        numbers = groups[..., -8:].copy().view(np.float32)
        sums = numbers[..., 1:].cumsum(0)[-1]
        for codes, scale in zip(groups[..., :-8], numbers[..., :1], strict=True):
            sums = fused_multiply_add(codes, scale, sums)
        assert_same_bits(fx.embedding_bag(table, [range(600)]), sums.cumsum(0)[-1:])


@pytest.mark.parametrize("cols", [3, 16, 200])
@pytest.mark.parametrize("dtype", [*OUTPUTS.values(), np.float64])
def test_a_nan_is_the_maximum_wherever_it_comes(isa, cols, dtype):
    table = np.repeat([[np.nan], [-np.inf], [-2], [np.inf]], cols, 1).astype(dtype)
    bags = [[0, 2, 3], [2, 0, 3], [3, 2, 0], [1, 1, 1], [1, 2, 1], [2, 3, 1]]
    expected = np.repeat([[np.nan], [np.nan], [np.nan], [-np.inf], [-2], [np.inf]], cols, 1)
    assert_array_equal(fx.embedding_bag(table, bags, mode="max"), expected)


def test_a_padding_row_adds_nothing_even_if_it_is_not_finite(isa):
    table = np.float32([[np.nan, np.inf], [1, -2]])
    for mode in MODES:
        pooled = fx.embedding_bag(table, [[0, 1, 0], [0, 0, 0]], mode=mode, padding_idx=0)
        assert_array_equal(pooled, [[1, -2], [0, 0]])


def test_the_worked_example(isa):
    table = fx.QArray(bytes.fromhex("50fa66320000 80fb443000bc"), "rowwise4", shape=(2, 4))
    expected = [
        [-2, 1.132568359375, 2.93212890625, 4.998291015625],
        [0, 0, 0, 0],
        [1, -0.06640625, -0.46630859375, -0.99951171875],
    ]
    pooled = fx.embedding_bag(table, [0, 1, 1], lengths=[2, 0, 1], weights=[1, 2, -1])
    assert_array_equal(pooled, expected)


@every_table
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_a_bad_index_is_found_anywhere_and_leaves_out_alone(isa, name, dtype, rng):
    table, _ = make_table(name, 5, 20, rng, guarded)
    limits, out = np.iinfo(dtype), np.ones((3, 20), np.float32)
    for position in (0, 7, 511, 512, 600, 1498, 1499):
        for bad in (-1, 5, limits.min, limits.max, limits.max // 2 + 2):
            indices = np.zeros(1500, dtype)
            indices[position] = bad
            for options in ({}, {"out": out}):
                with pytest.raises(IndexError, match=rf"indices\[{position}\] is {bad}, .* 5 rows"):
                    fx.embedding_bag(table, indices, [0, 10, 1400], **options)
    assert (out == 1).all()


@every_table
def test_threads_do_not_change_the_bits(name, rng):
    table, values = make_table(name, 300, 100, rng)
    lengths = [*rng.integers(0, 60, 400), 9000, *[0] * 2000, *rng.integers(0, 9, 500)]
    indices = rng.integers(0, 300, sum(lengths))
    pool = partial(fx.embedding_bag, table, indices, lengths=lengths, mode="mean", padding_idx=3)
    alone = pool(threads=1)
    check(table, values, indices, lengths, mode="mean", padding_idx=3, threads=2)
    for threads in (2, 7):
        assert_same_bits(pool(threads=threads), alone)
    indices[[5000, 20000]] = 300
    with pytest.raises(IndexError, match=r"indices\[5000\] is 300"):
        pool(threads=7)


@given(
    name=st.sampled_from(TABLES),
    rows=st.integers(1, 9),
    cols=st.integers(1, 150),
    lengths=st.lists(st.integers(0, 12) | st.integers(0, 700), max_size=6),
    padding_idx=st.sampled_from([None, 0]),
    seed=st.integers(0, 2**32),
)
def test_any_bags(name, rows, cols, lengths, padding_idx, seed):
    rng = np.random.default_rng(seed)
    table, values = make_table(name, rows, cols, rng, guarded)
    indices = guarded(rng.integers(0, rows, sum(lengths)))
    check_modes(table, values, indices, lengths, rng, padding_idx=padding_idx)


# In a long bag, pruned rows change which 8-bit rows are added up as four.
assert_regrouped = partial(assert_allclose, rtol=1e-5, atol=1e-3, strict=True)


def many_tables(names, batch, most, rng):
    """Tables of which every other has a map, with their bags and each one's own result."""
    tables, remap, indices, lengths, weights, parts = [], [], [], [], [], []
    for t, name in enumerate(names):
        rows, n_named = rng.integers(1, 9), 12
        table, _ = make_table(name, rows, rng.choice([1, 4, 16, 36, 132]), rng, guarded)
        own_map = guarded(rng.integers(-1, rows, n_named, ("i4", "i8")[t // 2 % 2]))
        own_lengths = rng.integers(0, most + 1, batch)
        own = rng.integers(0, n_named if t % 2 else rows, own_lengths.sum())
        stored = own_map[own] if t % 2 else own
        bag_of = np.repeat(np.arange(batch), own_lengths)
        own_weights, is_kept = rng.standard_normal(len(own), np.float32), stored >= 0
        kept_lengths = np.bincount(bag_of[is_kept], minlength=batch)
        parts.append((table, stored[is_kept], kept_lengths, own_weights[is_kept], own_lengths))
        tables += [table]
        remap += [own_map if t % 2 else None]
        indices, lengths, weights = (
            [*indices, *own],
            [*lengths, *own_lengths],
            [*weights, *own_weights],
        )

    def expected(mode, is_weighted):
        results = []
        for table, rows, kept, factors, whole in parts:
            options = {"weights": factors if is_weighted else None, "lengths": kept}
            y = fx.embedding_bag(table, rows, mode="max" if mode == "max" else "sum", **options)
            results += [y * (1 / np.float32(whole.clip(1)))[:, None] if mode == "mean" else y]
        return np.hstack(results)

    bags = guarded(np.int64(indices)), guarded(np.cumsum([0, *lengths], dtype=np.int32))
    return fx.Tables(tables, remap=remap), bags, guarded(np.float32(weights)), expected


@pytest.mark.parametrize(("batch", "most"), [(0, 0), (1, 1), (3, 40), (2, 1200), (600, 2)])
def test_many_tables_equal_each_alone(isa, batch, most, rng):
    tables, bags, weights, expected = many_tables([*TABLES, "int8", *TABLES], batch, most, rng)
    out = guarded(np.ones((batch, sum(tables.widths)), np.float32))
    for mode in MODES:
        assert_regrouped(tables(*bags, mode=mode), expected(mode, False))
    assert_same_bits(tables(*bags, weights, mode="mean", out=out), expected("mean", True))


def test_threads_share_many_tables(rng):
    tables, bags, weights, expected = many_tables(TABLES, 150, 40, rng)
    for threads in (2, 7):
        assert_same_bits(tables(*bags, weights, threads=threads), expected("sum", True))


@given(
    names=st.lists(st.sampled_from(TABLES), min_size=1, max_size=5),
    batch=st.integers(0, 5),
    most=st.sampled_from([0, 1, 30, 700]),
    mode=st.sampled_from(MODES),
    seed=st.integers(0, 2**32),
)
def test_any_tables(names, batch, most, mode, seed):
    tables, bags, _, expected = many_tables(names, batch, most, np.random.default_rng(seed))
    assert_regrouped(tables(*bags, mode=mode), expected(mode, False))
