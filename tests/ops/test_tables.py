"""Tables' arguments, and FBGEMM's and PyTorch's word on its results."""

import copy
import pickle
import re

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import floatx as fx
from oracles import sample, whole_blocks

A, B = np.arange(12, dtype=np.float32).reshape(4, 3), -np.arange(4, dtype=np.float16).reshape(2, 2)
REMAP = [None, [1, -1, 0]]
INDICES, OFFSETS = [3, 0, 1, 0, 1, 1], [0, 1, 3, 5, 6]
SUMS = [[9, 10, 11, -2, -3], [3, 5, 7, 0, 0]]


def random_bags(heights, batch, rng):
    lengths = rng.integers(0, 9, (len(heights), batch))
    indices = [rng.integers(0, n, total) for n, total in zip(heights, lengths.sum(1), strict=True)]
    bags = np.concatenate(indices), np.cumsum([0, *lengths.flat])
    return [torch.from_numpy(array).int() for array in bags]


@pytest.mark.parametrize("row_alignment", [1, 16])
@pytest.mark.parametrize("is_pruned", [False, True])
@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_fbgemms_own_tables_in_place(mode, is_pruned, row_alignment, rng):
    inference = pytest.importorskip("fbgemm_gpu.split_table_batched_embeddings_ops_inference")
    kinds = {"INT8": "fbgemm8", "INT4": "fbgemm4", "INT2": "fbgemm2", "FP16": "float16"}
    widths, rows, n_named = (24, 200, 48, 20), 30, 50 if is_pruned else 30
    remap = [torch.from_numpy(rng.integers(-1, rows, n_named)).int() for _ in kinds]
    remap = [torch.where(m % 3 == 0, -1, m) for m in remap] if is_pruned else None
    theirs = inference.IntNBitTableBatchedEmbeddingBagsCodegen(
        [
            ("", rows, width, inference.SparseType[kind], inference.EmbeddingLocation.HOST)
            for kind, width in zip(kinds, widths, strict=True)
        ],
        index_remapping=remap,
        pooling_mode=inference.PoolingMode[mode.upper()],
        output_dtype=inference.SparseType.FP32,
        row_alignment=row_alignment,
        device="cpu",
    )
    theirs.initialize_weights()
    stored, matrices = theirs.split_embedding_weights(split_scale_shifts=False), []
    for (data, _), name, width in zip(stored, kinds.values(), widths, strict=True):
        x = torch.from_numpy(rng.standard_normal((rows, width), np.float32))
        own = x.half().view(torch.uint8) if name == "float16" else fx.quantize(x, name).data
        matrices.append(fx.QArray(data[:, : own.shape[1]], name))
        matrices[-1].data.copy_(own)

    ours, bags = fx.Tables(matrices, remap=remap), random_bags([n_named] * 4, 7, rng)
    weights = torch.from_numpy(rng.standard_normal(len(bags[0]), np.float32))
    for factors in (None, weights):
        assert_allclose(ours(*bags, factors, mode=mode), theirs(*bags, factors), atol=1e-5)


def test_pytorchs_pruned_tables(rng):
    ops = torch.ops.quantized
    packed = ops.embedding_bag_4bit_prepack(torch.from_numpy(rng.random((9, 32), np.float32)))
    remap, (indices, offsets) = torch.arange(-1, 9).int().repeat(2), random_bags([20], 9, rng)
    theirs = ops.embedding_bag_4bit_rowwise_offsets(
        packed, indices, offsets[:-1], pruned_weights=True, compressed_indices_mapping=remap
    )
    ours = fx.Tables([fx.QArray(packed, "rowwise4")], remap=[remap])(indices, offsets)
    torch.testing.assert_close(ours, theirs)


def test_every_format_at_once(rng):
    cases = [sample(name, 3, whole_blocks(name, 40), rng) for name in fx.formats()]
    tables, rows = fx.Tables([case.q for case in cases]), rng.integers(0, 3, (len(cases), 2))
    expected = np.hstack([case.expected[r] for case, r in zip(cases, rows, strict=True)])
    assert_array_equal(tables(rows.ravel(), np.arange(rows.size + 1)), expected)


def test_pruned_rows_count_in_a_mean_and_not_in_a_maximum():
    tables = fx.Tables([A, B], remap=REMAP)
    assert (len(tables), tables.widths) == (2, (3, 2))
    assert repr(tables) == "Tables(2 of float32, float16, width=5)"
    assert_array_equal(tables(INDICES, OFFSETS), SUMS)
    assert_array_equal(tables(INDICES, OFFSETS, mode="mean")[:, 3:], [[-1, -1.5], [0, 0]])
    assert_array_equal(tables(INDICES, OFFSETS, mode="max")[:, 3:], [[-2, -3], [0, 0]])


def test_tables_without_rows_or_columns():
    tables = fx.Tables([np.zeros((0, 3), np.float32), A[:, :0], B], remap=[[-1], None, None])
    assert_array_equal(tables([0, 3, 1], [0, 1, 2, 3]), [[0, 0, 0, -2, -3]])
    assert tables([], [0]).shape == (0, 5)
    with pytest.raises(IndexError, match="4 rows of table 1"):
        tables([0, 4, 1], [0, 1, 2, 3])


def test_copies_and_pickles():
    tables = fx.Tables([A, torch.from_numpy(B)], remap=REMAP)
    for other in (copy.copy(tables), copy.deepcopy(tables), pickle.loads(pickle.dumps(tables))):
        assert torch.equal(other(INDICES, OFFSETS), torch.tensor(SUMS).float())


def test_it_follows_writes_and_moves():
    dense, remap = torch.tensor(A), torch.tensor([1, -1, 0])
    packed = fx.quantize(torch.zeros(2, 2), "fbgemm4")
    tables = fx.Tables([dense, packed], remap=[None, remap])
    for moved in (dense, remap, packed.data):
        tables(INDICES, OFFSETS)
        moved.share_memory_()
    dense += 1
    remap[1] = 0
    fx.set_rows(packed, [0, 1], np.float32([[1, 1], [2, 2]]))
    assert tables(INDICES, OFFSETS).tolist() == [[10, 11, 12, 3, 3], [5, 7, 9, 1, 1]]


def test_a_map_that_was_copied_stays_so():
    dense, remap = torch.tensor(A), np.int16([2, 1])
    tables = fx.Tables([dense], remap=[remap])
    remap[0] = 3
    dense.share_memory_()
    for same in (tables, copy.copy(tables)):
        assert_array_equal(same([0], [0, 1]), A[2:3])


def test_an_entry_that_goes_bad_later_is_found_and_leaves_out_alone():
    remap, out = np.array([1, -1, 0]), np.ones((2, 5), np.float32)
    tables = fx.Tables([A, B], remap=[None, remap])
    for bad in (2, -2, 2**63 - 1, -(2**63)):
        remap[1] = bad
        with pytest.raises(IndexError, match=rf"remap\[1\]\[1\] is {bad}, .* 2 rows of table 1"):
            tables(INDICES, OFFSETS, out=out)
    assert (out == 1).all()
    tables = fx.Tables([B, A], remap=[remap := np.array([0, 0]), None])
    remap[1] = 7  # which no index names
    with pytest.raises(IndexError, match=r"indices\[1\] is 9"):
        tables([0, 9], [0, 1, 2])


def test_out_may_be_strided_a_tensor_or_a_table():
    memory = np.zeros(12, np.float32)
    tables = fx.Tables([memory.reshape(4, 3), B], remap=REMAP)
    for out in (np.ones((5, 2), np.float32).T, torch.ones(2, 5), memory[:10].reshape(2, 5)):
        memory[:] = A.ravel()
        assert tables(INDICES, OFFSETS, out=out) is out
        assert_array_equal(out, SUMS)


@pytest.mark.parametrize(
    ("error", "message", "tables", "remap"),
    [
        (ValueError, "tables is empty", [], None),
        (TypeError, "tables must be a list", A, None),
        (TypeError, "tables must be a list", {"a": A}, None),
        (ValueError, "tables[1] must be a matrix", [A, A[0]], None),
        (TypeError, "tables[0] must be float32", [A.astype(np.uint8)], None),
        (ValueError, "tables[1] would be copied", [A, A.T], None),
        (ValueError, "remap has 1 entries, but there are 2", [A, B], [None]),
        (TypeError, "remap must be a list", [A], np.array([0])),
        (TypeError, "remap[0] must be integers", [A], [[0.0]]),
        (ValueError, "remap[0] must be 1-D", [A], [[[0]]]),
        (IndexError, "remap[1][2] is 2, out of range for the 2 rows", [A, B], [None, [0, -1, 2]]),
        (IndexError, f"remap[0][0] is {2**64 - 1}", [A], [np.uint64([2**64 - 1])]),
    ],
)
def test_bad_tables_are_named(error, message, tables, remap):
    with pytest.raises(error, match=re.escape(message)):
        fx.Tables(tables, remap=remap)


@pytest.mark.parametrize(
    ("error", "message", "changes"),
    [
        (IndexError, "indices[2] is 4, out of range for the 4 rows of table 0", {2: 4}),
        (IndexError, "is -1, out of range for the 3 entries of table 1's remap", {5: -1}),
        (IndexError, "it is in that table's bag 1", {5: 3}),
        (ValueError, "offsets has 4 entries, but 2 tables", {"offsets": OFFSETS[:-1]}),
        (ValueError, "offsets has 0 entries", {"offsets": []}),
        (ValueError, "offsets[4] is 5, but the last", {"offsets": [0, 1, 3, 5, 5]}),
        (ValueError, "offsets[2] is 0, less than", {"offsets": [0, 1, 0, 5, 6]}),
        (ValueError, "offsets[0] is 0, but the last", {"offsets": [0], "out": None}),
        (ValueError, "must both be 1-D", {"offsets": [OFFSETS]}),
        (ValueError, "weights has shape (1,)", {"weights": [1]}),
        (ValueError, "mode must be", {"mode": "none"}),
    ],
)
def test_bad_calls_are_named_and_leave_out_alone(error, message, changes):
    indices, out = [changes.get(i, index) for i, index in enumerate(INDICES)], np.float32(SUMS) + 1
    options = {"offsets": OFFSETS, "out": out} | {k: changes[k] for k in changes if type(k) is str}
    with pytest.raises(error, match=re.escape(message)):
        fx.Tables([A, B], remap=REMAP)(indices, **options)
    assert_array_equal(out - 1, SUMS)
