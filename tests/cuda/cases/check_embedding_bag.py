import numpy as np
import pytest
from devices import IS_EMULATED, SOME_FORMATS, assert_same, assert_same_error, gpu, host, pair

import floatx as fx

LENGTHS = np.array([3, 0, 9, 1, 4, 0])
ROWS = 11


def compare(table, on_gpu, indices, **options):
    moved = {k: gpu(v) if isinstance(v, np.ndarray) else v for k, v in options.items()}
    expected = fx.embedding_bag(table, indices, **options)
    actual = fx.embedding_bag(on_gpu, gpu(indices), **moved)
    if getattr(table, "format", None) in ("rowwise8", "fbgemm8") and "weights" not in options:
        np.testing.assert_allclose(host(actual), expected, atol=1e-5)  # the CPU regroups this sum
    else:
        assert_same(actual, expected)


def random_indices(rng, dtype=np.int64):
    return rng.integers(0, ROWS, LENGTHS.sum()).astype(dtype)


@pytest.mark.parametrize("name", fx.formats() if IS_EMULATED else SOME_FORMATS)
def test_every_format(name, rng):
    weights = rng.normal(size=LENGTHS.sum()).astype(np.float32)
    compare(*pair(name, ROWS, 260, rng), random_indices(rng), lengths=LENGTHS, weights=weights)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("name", ["rowwise8", "rowwise4", "rowwise2"])
def test_fused_rows(name, mode, rng):
    for cols in (4, 16, 36, 100, 520, 1100) if IS_EMULATED else (16, 100):
        q = fx.quantize(rng.normal(size=(ROWS, cols)).astype(np.float32), name)
        compare(q, q.to("cuda"), random_indices(rng), lengths=LENGTHS, mode=mode, padding_idx=2)


@pytest.mark.parametrize("cols", [1, 7, 130])
def test_tables_with_a_row_stride(cols, rng):
    table = rng.normal(size=(ROWS, 133)).astype(np.float16)
    table[3, 1] = np.nan
    key, indices = np.s_[::-1, 1 : 1 + cols], random_indices(rng)
    for mode in ("sum", "max"):
        compare(table[key], gpu(table)[key], indices, lengths=LENGTHS, mode=mode)


def test_ways_to_tell_the_bags(rng):
    codes, numbers = rng.integers(0, 256, (ROWS, 24), np.uint8), rng.random((ROWS, 2), np.float32)
    q = fx.QArray(codes, "uint8", scale=numbers[:, 0], bias=numbers[:, 1])
    on_gpu = fx.QArray(gpu(codes), "uint8", scale=gpu(numbers)[:, 0], bias=gpu(numbers)[:, 1])
    ends = np.concatenate([[0], LENGTHS.cumsum()]).astype(np.int32)
    for dtype in (np.int32, np.uint8):
        indices = random_indices(rng, dtype)
        compare(q, on_gpu, indices, offsets=ends[:-1])
        compare(q, on_gpu, indices, offsets=ends, include_last_offset=True)
        compare(q, on_gpu, indices, lengths=LENGTHS, weights=rng.random(17), mode="mean")
        compare(q, on_gpu, indices[:16].reshape(4, 4))
    compare(q, on_gpu, indices[:0], lengths=[0, 0])


@pytest.mark.parametrize(
    ("indices", "bags", "spoilt"),
    [
        ([1, -1, 2], {"lengths": [1, 2]}, [1]),
        ([2**32, 1, 2], {"lengths": [1, 2]}, [0]),
        ([1, 2, 3], {"lengths": [1, 3]}, [1]),
        ([1, 2, 3], {"lengths": [-1, 4]}, [0, 1]),
        ([1, 2, 3], {"offsets": [0, 3, 1]}, [1]),
        ([1, 2, 3], {"offsets": [0, 2**40]}, [0, 1]),
    ],
)
def test_bad_bags(indices, bags, spoilt):
    table, indices = np.ones((ROWS, 16), np.float32), np.array(indices)
    assert_same_error(fx.embedding_bag, table, indices, **{k: np.array(v) for k, v in bags.items()})
    unchecked = host(fx.embedding_bag(gpu(table), gpu(indices), **bags, check=False))
    assert np.flatnonzero(np.isnan(unchecked).all(axis=1)).tolist() == spoilt


def test_many_tables(rng):
    x = rng.normal(size=(ROWS, 36)).astype(np.float32)
    matrices = [
        fx.quantize(x, "fbgemm4"),
        fx.QArray(x[:, :7], "float32"),
        fx.quantize(x, "fbgemm4"),
    ]
    remap = [None, rng.integers(-1, ROWS, 20), rng.integers(-1, 2, ROWS).astype(np.int32)]
    tables = fx.Tables(matrices, remap=remap)
    on_gpu = fx.Tables([q.to("cuda") for q in matrices], remap=[None, *map(gpu, remap[1:])])
    indices, offsets = random_indices(rng), np.concatenate([[0], LENGTHS.cumsum()])
    for mode in ("mean", "max"):
        expected = tables(indices, offsets, mode=mode)
        assert_same(on_gpu(gpu(indices), gpu(offsets), mode=mode), expected)
    indices[14], out = ROWS, gpu(expected)
    with pytest.raises(IndexError, match=r"indices\[14\] is 11, .* table 2's remap"):
        on_gpu(gpu(indices), gpu(offsets), out=out)
    assert_same(out, expected)
