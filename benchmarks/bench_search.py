"""`topk` against faiss' scalar quantiser of as many bits, on one thread."""

import tracemalloc
from collections.abc import Iterator
from functools import partial

import faiss
import numpy as np

import floatx as fx

from .harness import Result, race

SHAPE, K = (500_000, 384), 10
PEERS = {"q8_0": faiss.ScalarQuantizer.QT_8bit, "q4_0": faiss.ScalarQuantizer.QT_4bit}


def recall(found: np.ndarray, true: np.ndarray) -> float:
    return (found[:, :, None] == true[:, None, :]).any(axis=1).mean()


def search() -> Iterator[Result]:
    faiss.omp_set_num_threads(1)
    rng = np.random.default_rng(0)
    vectors, queries = (rng.standard_normal((n, SHAPE[1]), np.float32) for n in (SHAPE[0], 32))
    true = np.argpartition(queries @ vectors.T, -K)[:, -K:]
    for name, kind in PEERS.items():
        index = faiss.IndexScalarQuantizer(SHAPE[1], kind, faiss.METRIC_INNER_PRODUCT)
        index.train(vectors)
        index.add(vectors)
        ours = partial(fx.topk, q=fx.quantize(vectors, name), k=K, activations="int8", threads=1)

        tracemalloc.start()
        found = ours(queries)[1]
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert most < 16 << 20
        assert recall(found, true) > recall(index.search(queries, K)[1], true) - 0.02

        for n, target in ((1, 1.5), (32, 5)):
            contenders = {
                "floatx": partial(ours, queries[:n]),
                "faiss": partial(index.search, queries[:n], K),
            }
            speeds = race(n * vectors.size, contenders, 9 if n == 1 else 3)
            yield Result(f"{name}, {n} x 384, top {K}", speeds, {"faiss": target}, "G products/s")


CASES = (search,)
