import numpy as np
import pytest
from devices import IS_EMULATED, IS_SANITIZED, assert_same, assert_same_error, gpu, host

import floatx as fx
from oracles.trellis import random_levels
from support import DATA, third_party

pytestmark = pytest.mark.parametrize("name", ["tcq3", "tcq2"])


def groups(rng):
    """Ordinary ones, and those with ties, subnormal scales or nothing to normalise."""
    x = rng.normal(size=(9 if IS_EMULATED or IS_SANITIZED else 4099, 128)).astype(np.float32)
    x[:6] *= np.array([0, 1e-41, 1e-12, 1e-6, 1, 1e3], np.float32)[:, None]
    x[4], x[6] = np.eye(128)[3], 1
    return x


def test_same_bytes(name, rng):
    x = groups(rng)
    assert_same(fx.quantize(gpu(x), name).data, fx.quantize(x, name).data)


@pytest.mark.parametrize("accumulate", ["float32", "float64"])
def test_options(name, accumulate, rng):
    x, levels = groups(rng), random_levels(int(name[-1]), rng)
    for codebook in (levels, np.round(levels * 8) / 8):  # the second is full of ties
        options = {"alpha": 1.04, "accumulate": accumulate}
        expected = fx.quantize(x, name, codebook=codebook, **options)
        actual = fx.quantize(gpu(x), name, codebook=gpu(codebook), **options)
        assert_same(actual.data, expected.data)
        assert_same(fx.dequantize(actual), fx.dequantize(expected))


@pytest.mark.parametrize("largest", [0.89, 0.91, 1e6])
def test_costs_at_the_ends_of_the_narrow_range(name, largest, rng):
    """Levels so large that costs pass 2^8, and one so near a value that they stay below 2^-56."""
    x, n_levels = groups(rng), 64 << int(name[-1])
    large = np.float32(largest) * rng.uniform(0.99, 1, n_levels).astype(np.float32)
    exact = rng.choice(fx.tcq.whiten(x[8])[:3], n_levels)
    for codebook in (large, exact):
        expected = fx.quantize(x, name, codebook=codebook)
        assert_same(fx.quantize(gpu(x), name, codebook=codebook).data, expected.data)


def test_golden_vectors(name):
    codebook = np.load(third_party("tcq-upstream.npz"))[f"codebook{name[-1]}"]
    vectors, rows = np.load(DATA / "tcq" / f"{name}.npz"), slice(0, 62, 4)
    q = fx.quantize(gpu(vectors["x"][rows]), f"turbo{name[-1]}_tcq", codebook=codebook)
    assert_same(q.data, vectors["packed"][rows])
    assert_same(fx.dequantize(q), vectors["expected"][rows])


def test_strided_half_precision_rows_of_several_groups(name, rng):
    x = rng.normal(size=(2, 3, 1160)).astype(np.float16)
    key = np.s_[::-1, 1, 3:1155]
    assert_same(fx.quantize(gpu(x)[key], name).data, fx.quantize(x[key], name).data)


def test_rotations(name, rng):
    x = groups(rng)
    for transform in (fx.tcq.rotate, fx.tcq.unrotate, fx.tcq.whiten):
        assert_same(transform(gpu(x)), transform(x), transform.__name__)
    q = fx.quantize(x, name)
    assert_same(fx.tcq.decode_rotated(q.to("cuda"), [8, 3]), fx.tcq.decode_rotated(q, [8, 3]))


@pytest.mark.parametrize("bad", [np.nan, -np.inf, 1e9, 1e30])
def test_groups_that_cannot_be_encoded(name, bad, rng):
    x = rng.normal(size=(2, 256)).astype(np.float32)
    x[1, [5, 200]] = bad
    assert_same_error(fx.quantize, x, name)
    decoded = host(fx.dequantize(fx.quantize(gpu(x), name, check=False)))
    assert np.isnan(decoded[1]).all()
    assert (decoded[0] == fx.dequantize(fx.quantize(x[0], name))).all()


def test_training(name, rng):
    x = rng.normal(size=(8, 128)).astype(np.float32)
    assert fx.tcq.train(gpu(x), name, iterations=2) == fx.tcq.train(x, name, iterations=2)
