"""linear against a float64 product with the weights that each format's oracle decodes."""

import tracemalloc
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import floatx as fx
from floatx import _cpu
from oracles import sample, whole_blocks
from oracles.element import SCHEMES
from support import DATA, EMULATED, assert_same_bits, guarded

GGUF = [name for name, format in fx.formats().items() if format.family == "gguf"]
AVAILABLE = fx.cpu_info().available
# One row, a few, more than one batch, and for float32, panels.
BATCHES = (1, 3) if EMULATED else (1, 3, 17, 130)


@pytest.fixture(params=[*AVAILABLE[-1 if EMULATED else 0 :], "without dot product"])
def int8_isa(request):
    """Each ISA, and the best one again as on a CPU that lacks VNNI or SDOT."""
    if request.param in AVAILABLE:
        _cpu.force_isa(request.param)
    elif _cpu.host()["dot_product"]:
        _cpu.disable_dot_product()
    else:
        pytest.skip("this CPU has no dot-product instruction, so those kernels were not run")
    yield
    _cpu.force_isa(None)
    _cpu.enable_dot_product()


def is_tame(rows):
    largest = abs(rows).max(axis=1)
    return (largest > 1e-25) & (largest < 1e25)


def ordinary_scales(shape, rng):
    return rng.normal(size=shape).astype(np.float32)


def weights(name, rows, cols, rng):
    """A matrix and its values in float64. Rows that would overflow a sum are NaN."""
    format = fx.formats()[name]
    family = format.family
    if family == "gguf" and not format._row_extra_bytes:
        blocks = sample(name, 256, format.block, rng)
        picks = rng.choice(np.flatnonzero(is_tame(blocks.expected)), (rows, cols // format.block))
        q = fx.QArray(guarded(blocks.q.data[picks].reshape(rows, -1)), name)
        return q, blocks.expected[picks].reshape(rows, cols).astype(np.float64)
    if family in ("dense", "element"):  # random bytes would leave no row finite
        values = rng.normal(size=(rows, cols)).astype(np.float32)
        if family == "dense":
            q = fx.QArray(values.astype(getattr(ml_dtypes, name, name)), name)
        elif name in SCHEMES:
            q = fx.quantize(values, name)
        else:
            q = fx.quantize(abs(values) if "e8m0" in name else values, name, scale=0.37)
        return q, fx.dequantize(q).astype(np.float64)
    with mock.patch("oracles.checkpoint.random_scales", ordinary_scales):
        case = sample(name, rows, cols, rng)
    with np.errstate(all="ignore"):
        dense = case.expected.astype(np.float64)
    dense[~is_tame(dense)] = np.nan
    return case.build(guarded), dense


def assert_product(actual, x, dense, tolerance=1e-5):
    """Each weight row's error, against the size that a sum of its terms typically has."""
    usable = ~np.isnan(dense).any(axis=1)
    assert usable.sum() >= 3
    x, dense = x.astype(np.float64), dense[usable]
    error = abs(actual[:, usable] - x @ dense.T)
    typical = np.linalg.norm(x, axis=1, keepdims=True) * np.linalg.norm(dense, axis=1)
    assert (error / typical * dense.shape[1] ** 0.5).max() < tolerance


def exact_in_int8(shape, rng):
    """Activations that rounding to 8 bits in blocks of 32 does not change."""
    codes = rng.integers(-127, 128, (*shape[:-1], shape[-1] // 32, 32))
    codes[..., 5] = 127
    return np.ldexp(codes, rng.integers(-3, 3, (*codes.shape[:-1], 1))).reshape(shape).astype("f4")


@pytest.mark.parametrize("name", fx.formats())
def test_float32(isa, name, rng):
    for cols in (38, 600):
        q, dense = weights(name, 37, whole_blocks(name, cols), rng)
        for n_rows in BATCHES:
            x = guarded(rng.normal(size=(n_rows, q.shape[1])).astype(np.float32))
            out = guarded(np.zeros((n_rows, 37), np.float32))
            assert_product(fx.linear(x, q, out=out), x, dense)


@pytest.mark.parametrize("name", GGUF)
def test_int8_adds_no_error_of_its_own(int8_isa, name, rng):
    for cols in (32, 600):
        q, dense = weights(name, 37, whole_blocks(name, cols), rng)
        for n_rows in BATCHES:
            x = guarded(exact_in_int8((n_rows, q.shape[1]), rng))
            assert_product(fx.linear(x, q, activations="int8"), x, dense)


@pytest.mark.parametrize("name", GGUF)
def test_int8_on_real_blocks(isa, name, rng):
    q = fx.QArray(np.load(DATA / "gguf" / f"{name}.npz")["packed"][:4], name)
    x = rng.normal(size=(32, q.shape[1])).astype(np.float32)
    expected = x.astype(np.float64) @ fx.dequantize(q).T
    for actual in (
        fx.linear(x, q, activations="int8"),
        np.stack([fx.linear(row, q, activations="int8") for row in x]),
    ):
        assert np.linalg.norm(actual - expected) < 0.012 * np.linalg.norm(expected)


@pytest.mark.parametrize("name", GGUF)
def test_extreme_levels_never_saturate(int8_isa, name):
    """Blocks of one repeated byte reach each extreme level throughout; x then follows its signs."""
    format = fx.formats()[name]
    repeated = np.repeat(np.arange(256, dtype=np.uint8)[:, None], format._row_bytes(256), axis=1)
    if format.name in ("q8_0", "iq4_nl", "iq4_k", "iq5_k", "iq4_xs", "q6_k"):
        d = 208 if name == "q6_k" else 0  # a scale of one, so that 0x00, 0x7F and 0xFF count too
        repeated.reshape(256, -1, format._unit_bytes)[..., d : d + 2] = (0x00, 0x3C)
    q = fx.QArray(repeated, name)
    with np.errstate(all="ignore"):
        dense = fx.dequantize(q).astype(np.float64)
    rows = np.flatnonzero(is_tame(dense))
    assert len(rows) > 64
    x = np.float32([[127] * 256, [-127] * 256, [127, -127] * 128])
    for batch in (x[:1], x[1:2], x):
        actual = fx.linear(batch, q, activations="int8")[:, rows]
        assert (abs(actual - batch @ dense[rows].T) <= 1e-5 * 127 * abs(dense[rows]).sum(1)).all()


@pytest.mark.parametrize("size", [1e-30, 1e7, 1e30])
@pytest.mark.parametrize("name", ["q8_0", "q4_k", "q4_1", "iq4_k"])
def test_int8_takes_activations_of_any_size(isa, name, size, rng):
    q = fx.QArray(np.load(DATA / "gguf" / f"{name}.npz")["packed"][:4], name)
    x = exact_in_int8((2, q.shape[1]), rng) / 1024 * np.float32(size)
    assert_product(fx.linear(x, q, activations="int8"), x, fx.dequantize(q).astype(np.float64))


@pytest.mark.parametrize("activations", ["float32", "int8"])
@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_a_non_finite_activation_spoils_its_own_row_only(isa, activations, fault):
    q = fx.QArray(np.load(DATA / "gguf" / "q4_k.npz")["packed"][:4], "q4_k")
    x = np.ones((3, q.shape[1]), np.float32)
    x[1, 70] = fault
    finite = np.isfinite(fx.linear(x, q, activations=activations))
    assert finite[[0, 2]].all() and not finite[1].any()


@pytest.mark.parametrize("activations", ["float32", "int8"])
def test_threads_change_no_bit(isa, activations, rng):
    q = sample("q4_k", 70 if EMULATED else 1500, 2048, rng).q
    for n_rows in (1, 5):
        x = rng.normal(size=(n_rows, 2048)).astype(np.float32)
        one, three = (fx.linear(x, q, activations=activations, threads=n) for n in (1, 3))
        assert_same_bits(three, one)


@pytest.mark.skipif(EMULATED, reason="too slow")
@pytest.mark.parametrize("n_rows", [1, 128])
def test_memory_does_not_grow_with_the_weights(n_rows):
    def peak(n_outputs):
        q = fx.QArray(np.zeros((n_outputs, 576), np.uint8), "q4_k")
        x, out = np.ones((n_rows, 1024), np.float32), np.empty((n_rows, n_outputs), np.float32)
        tracemalloc.start()
        fx.linear(x, q, out=out)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(32768) < peak(8192) + 65536
