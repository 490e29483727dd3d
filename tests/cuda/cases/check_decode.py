import itertools

import cupy
import ml_dtypes
import numpy as np
import pytest
from devices import (
    IS_EMULATED,
    SOME_FORMATS,
    assert_same,
    assert_same_error,
    gpu,
    host,
    pair,
)

import floatx as fx
from oracles.element import PLAIN, random_codes, random_scales
from support import DATA, OUTPUTS

GGUF = [name for name, format in fx.formats().items() if format.family == "gguf"]
# On a device each combination is a compilation, and the output type is independent of the format.
DTYPES = dict(zip(fx.formats(), itertools.cycle(OUTPUTS)))


@pytest.mark.parametrize("name", fx.formats())
def test_every_format(name, rng):
    q, on_gpu = pair(name, 5, 1280, rng)
    indices = np.array([4, 0, 4, 2])
    for dtype in OUTPUTS if IS_EMULATED else {"float32", DTYPES[name]}:
        expected = fx.dequantize(q, dtype=dtype)
        assert_same(fx.dequantize(on_gpu, dtype=dtype), expected, dtype)
        assert_same(fx.get_rows(on_gpu, gpu(indices), dtype=dtype), expected[indices], dtype)


@pytest.mark.parametrize("name", GGUF)
def test_golden_vectors(name):
    vectors = np.load(DATA / "gguf" / f"{name}.npz")
    assert_same(fx.dequantize(gpu(vectors["packed"]), name), vectors["expected"])


@pytest.mark.parametrize("name", fx.formats() if IS_EMULATED else SOME_FORMATS)
def test_tails_at_odd_addresses(name, rng):
    for cols, offset in ((1, 0), (7, 1), (38, 2), (1027, 3)):
        q, on_gpu = pair(name, 3, cols, rng, offset)
        expected = fx.dequantize(q, dtype=DTYPES[name])
        out = gpu(np.zeros_like(expected), offset * expected.itemsize)
        assert fx.dequantize(on_gpu, out=out) is out
        assert_same(out, expected, f"{cols=}")
        assert_same(fx.get_rows(on_gpu, [2, 0, 1], out=out), expected[[2, 0, 1]], f"{cols=}")


@pytest.mark.parametrize("name", SOME_FORMATS)
def test_slices(name, rng):
    q, on_gpu = pair(name, 9, 256, rng)
    for key in (slice(2, 7), slice(None, None, -2), slice(4, 4), 5):
        assert_same(fx.dequantize(on_gpu[key]), fx.dequantize(q[key]), f"{key=}")


@pytest.mark.parametrize("name", PLAIN)
def test_every_code_keeps_subnormal_products(name):
    codes = np.tile(np.arange(256, dtype=np.uint8), (4, 1))
    scale = np.array([1, 2.0**-127, -1e-41, 3e38], np.float32)
    expected = fx.dequantize(codes, name, scale=scale)
    assert_same(fx.dequantize(gpu(codes), name, scale=gpu(scale)), expected)


@pytest.mark.skipif(not IS_EMULATED, reason="a device has one architecture")
@pytest.mark.parametrize("arch", [750, 800, 890])
def test_instructions_of_each_architecture(arch, monkeypatch, rng):
    monkeypatch.setattr(cupy.cuda.state, "arch", arch)
    for name, dtype in itertools.product(("float8_e4m3fn", "float32"), OUTPUTS):
        q, on_gpu = pair(name, 4, 1024, rng)
        assert_same(fx.dequantize(on_gpu, dtype=dtype), fx.dequantize(q, dtype=dtype))


@pytest.mark.parametrize("case", range(200 if IS_EMULATED else 24))
def test_random_scalings(case, rng):
    name = str(rng.choice(PLAIN))
    shape = (*rng.integers(1, 4, rng.integers(3)).tolist(), int(rng.choice([2, 24, 130, 2100])))
    block = (*(int(rng.integers(1, 4)) for _ in shape[1:]), int(rng.choice([1, 3, 16, 1000, 1500])))
    grid = tuple(-(-size // run) for size, run in zip(shape, block, strict=True))
    dtypes = [*OUTPUTS.values(), np.float64, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu]
    with np.errstate(all="ignore"):
        arrays = {"scale": random_scales(grid, rng).astype(dtypes[rng.integers(len(dtypes))])}
    options = {"block": block}
    if rng.random() < 0.3:
        arrays["global_scale"] = np.array(rng.normal(), np.float32)
        options["global_divide"] = bool(rng.integers(2))
    if rng.random() < 0.3:
        arrays["zero_point"] = rng.integers(0, 16, grid if rng.integers(2) else (), np.uint8)
    if rng.random() < 0.3:
        arrays["bias"] = rng.normal(size=grid).astype(np.float16)
    else:
        options["divide"] = bool(rng.integers(2))
        options["round_operands"] = bool(rng.integers(2))
    options["dtype"] = str(rng.choice(list(OUTPUTS)))

    codes = random_codes(name, shape, rng)
    actual = fx.dequantize(gpu(codes), name, **{k: gpu(v) for k, v in arrays.items()}, **options)
    assert_same(actual, fx.dequantize(codes, name, **arrays, **options))


@pytest.mark.parametrize("key", [np.s_[:, :3], np.s_[::-1, 1::2], np.s_[1, ::-1]])
def test_scales_of_a_view(key, rng):
    q = fx.quantize(rng.normal(size=(2, 5, 64)).astype(np.float32), "uint8", block=32)
    on_gpu = q.to("cuda")[key]
    assert_same(fx.dequantize(on_gpu), fx.dequantize(q[key]))
    assert_same(fx.get_rows(on_gpu, [1]), fx.get_rows(q[key], [1]))


def test_rows_of_a_batch(rng):
    data = rng.integers(0, 256, (2, 3, 5, 34), np.uint8)
    q, on_gpu = fx.QArray(data[:, ::-1], "q8_0"), fx.QArray(gpu(data)[:, ::-1], "q8_0")
    for shape, dtype in (((4,), np.int32), ((3, 2), np.uint8), ((2, 1, 3), np.int64)):
        indices = rng.integers(0, 5, shape).astype(dtype)
        assert_same(fx.get_rows(on_gpu, gpu(indices)), fx.get_rows(q, indices))


@pytest.mark.parametrize("bad", [-1, 5, 2**32 + 1, -(2**63)])
def test_bad_indices(bad, rng):
    q = fx.QArray(rng.integers(0, 100, (2, 5, 128), np.uint8), "uint8")
    for n in (3, 40):
        indices = np.array([1] * n + [bad, 2])
        assert_same_error(fx.get_rows, q, indices)
    rows = host(fx.get_rows(q.to("cuda"), gpu(indices), check=False))
    assert np.isnan(rows[:, -2]).all()
    assert (rows[:, -1] == q.data[:, 2]).all()


def test_rows_beyond_4_gib(rng):
    n_rows = 2**32 // 136 + 1000
    table = fx.QArray(cupy.zeros((n_rows, 136), np.uint8), "rowwise8")
    x = rng.normal(size=(2, 128)).astype(np.float32)
    indices, expected = [n_rows - 1, n_rows // 2 + 9], fx.dequantize(fx.quantize(x, "rowwise8"))
    for index, row in zip(indices, x, strict=True):
        fx.set_rows(table, [index], gpu(row[None]))
    assert_same(fx.get_rows(table, indices), expected)
    assert_same(fx.embedding_bag(table, [indices]), expected.sum(0, keepdims=True))


def test_indices_are_checked_even_without_a_head():
    assert_same_error(fx.get_rows, fx.zeros((0, 6, 32), "q8_0"), np.array([9]))
