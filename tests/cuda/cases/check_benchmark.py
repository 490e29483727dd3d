"""The benchmark at a tiny size. It asserts by itself that its contenders agree."""

import functools

import numpy as np
import pytest
from devices import IS_EMULATED, assert_same, gpu

import floatx as fx
from benchmarks import bench_cuda, tcq_gpu

pytestmark = pytest.mark.skipif(not IS_EMULATED, reason="a device runs the benchmark itself")


@pytest.mark.parametrize("baseline", [tcq_gpu.block_per_group, tcq_gpu.warp_per_group])
@pytest.mark.parametrize("name", ["tcq3", "tcq2"])
def test_baselines_are_true_encoders(baseline, name, rng):
    x = rng.normal(size=(9, 128)).astype(np.float32)
    assert_same(baseline(gpu(x), name)(), fx.quantize(x, name).data)


def test_every_case_runs(monkeypatch):
    monkeypatch.setattr(bench_cuda, "CALLS", 1)
    monkeypatch.setattr(bench_cuda, "N_LAYERS", 1)
    monkeypatch.setattr(bench_cuda, "seconds", functools.partial(bench_cuda.seconds, rounds=1))
    sizes = [(32, 256), (4, 256), (2, 256), (8, 16), (1, 20, 32), (1, 2, 128), (2, 1)]
    for case, size in zip(bench_cuda.CASES, sizes, strict=True):
        results = list(case(size))
        assert results
        assert all(result.ratios().keys() >= result.targets.keys() for result in results)
