"""A recommender's 26 tables in one call, against a PyTorch loop and FBGEMM's batched operator."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_inference import (
    IntNBitTableBatchedEmbeddingBagsCodegen,
)

import floatx as fx
import floatx.torch as fxt

from .bench_embeddings import make_table
from .harness import Result, race

N_TABLES, ROUNDS, KEPT = 26, 21, 0.7
HEIGHTS = np.geomspace(10, 500_000, N_TABLES).round().astype(int).tolist()
WIDTHS = [(16, 32, 64, 128)[t % 4] for t in range(N_TABLES)]

rng = np.random.default_rng(0)

Batch = tuple[torch.Tensor, torch.Tensor]
Contender = tuple[Callable[..., torch.Tensor], Callable[[Batch], tuple]]
"""A look-up, and what makes its arguments out of a batch. Only the first is timed."""


class Model:
    """The same rows for all contenders. FBGEMM has a copy, with scale and bias first."""

    def __init__(self, pruned: bool) -> None:
        self.remap = [_pruning(rows) for rows in HEIGHTS] if pruned else None
        heights = [int(m.max()) + 1 for m in self.remap] if self.remap else HEIGHTS
        self.packed = [
            make_table("rowwise4", -(-rows // 10_000) * 10_000, cols)[:rows].clone()
            for rows, cols in zip(heights, WIDTHS, strict=True)
        ]
        self.qarrays = [fx.QArray(table, "rowwise4") for table in self.packed]
        host = EmbeddingLocation.HOST
        self.fbgemm = IntNBitTableBatchedEmbeddingBagsCodegen(
            [("", *q.shape, SparseType.INT4, host) for q in self.qarrays],
            index_remapping=self.remap,
            device="cpu",
            weight_lists=[(table[:, :-4], table[:, -4:]) for table in self.packed],
            output_dtype=SparseType.FP32,
        )

    def floatx(self, threads: int) -> Contender:
        tables = fx.Tables(self.qarrays, remap=self.remap)
        return lambda indices, offsets: tables(indices, offsets, threads=threads), tuple

    def pytorch(self) -> Contender:
        """Each table's indices and offsets are cut out beforehand."""
        pool = torch.ops.quantized.embedding_bag_4bit_rowwise_offsets.default
        maps = self.remap or [None] * N_TABLES

        def apart(batch: Batch) -> tuple:
            indices, offsets = batch[0].view(N_TABLES, -1), batch[1]
            own = offsets[: len(offsets) // N_TABLES]
            return tuple(
                (table, i, own, False, 0, m is not None, None, m)
                for table, i, m in zip(self.packed, indices, maps, strict=True)
            )

        return lambda *calls: torch.cat([pool(*call) for call in calls], 1), apart

    def operator(self) -> Contender:
        """FBGEMM's operators without its module, and so without its bounds check."""
        m, ops = self.fbgemm, torch.ops.fbgemm
        pool = ops.int_nbit_split_embedding_codegen_lookup_function.default
        before = (m.weights_host, m.weights_uvm, m.weights_placements, m.weights_offsets)
        before += (m.weights_tys, m.D_offsets, m.total_D, 0, m.max_int4_D, 0, 0, 0)
        after = (int(m.pooling_mode), None, m.output_dtype, None, None, m.row_alignment)
        prune = ops.pruned_array_lookup.default
        maps = m.index_remappings_array, m.index_remappings_array_offsets

        def look_up(indices: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
            rows = prune(indices, offsets, *maps) if self.remap else indices
            return pool(*before, rows, offsets, *after)

        return look_up, tuple


def _pruning(rows: int) -> torch.Tensor:
    is_kept = rng.random(rows) < KEPT
    return torch.from_numpy(np.where(is_kept, is_kept.cumsum() - 1, -1).astype(np.int32))


def _batch(batch: int, length: int) -> Batch:
    indices = np.concatenate([rng.integers(0, rows, batch * length) for rows in HEIGHTS])
    offsets = np.arange(N_TABLES * batch + 1) * length
    return torch.from_numpy(indices).int(), torch.from_numpy(offsets).int()


def look_up(
    case: str, contenders: dict[str, Contender], batch: int, length: int, targets: dict[str, float]
) -> Result:
    sample, calls = _batch(batch, length), max(2000 // (batch * length), 4) if batch > 1 else 100
    ours, *theirs = (run(*prepare(sample)) for run, prepare in contenders.values())
    for other in theirs:
        torch.testing.assert_close(ours, other, rtol=1e-4, atol=1e-4)

    def with_fresh_indices(run: Callable[..., object], prepare: Callable) -> Callable[[], object]:
        batches = iter([prepare(_batch(batch, length)) for _ in range((ROUNDS + 1) * calls)])
        return lambda: run(*next(batches))

    timed = {name: with_fresh_indices(*contender) for name, contender in contenders.items()}
    return Result(case, race(1e6, timed, ROUNDS, calls), targets, "k calls/s")


def one_thread() -> Iterator[Result]:
    torch.set_num_threads(1)
    whole, pruned = Model(pruned=False), Model(pruned=True)
    for case, model, batch, length, against_loop, against_fbgemm in (
        ("batch 1", whole, 1, 1, 4, 2),
        ("batch 128", whole, 128, 1, 2, 1.5),
        ("batch 512 of 10", whole, 512, 10, 1.4, 1.2),
        ("batch 512 of 10, pruned", pruned, 512, 10, 1.4, 1.2),
    ):
        contenders = {
            "floatx": model.floatx(threads=1),
            "PyTorch": model.pytorch(),
            "FBGEMM": (model.fbgemm, tuple),
            "FBGEMM, unchecked": model.operator(),
            "fxt.Tables": (fxt.Tables(model.qarrays, remap=model.remap), tuple),
        }
        targets = {
            "PyTorch": against_loop,
            "FBGEMM": against_fbgemm,
            "FBGEMM, unchecked": against_fbgemm,
        }
        yield look_up(case, contenders, batch, length, targets)


def two_threads() -> Iterator[Result]:
    model = Model(pruned=False)
    for batch, length in ((128, 1), (512, 10)):
        contenders = {"floatx": model.floatx(threads=2), "one thread": model.floatx(threads=1)}
        yield look_up(f"batch {batch} of {length}, two threads", contenders, batch, length, {})


CASES = (one_thread, two_threads)
