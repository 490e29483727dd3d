"""linear against a float64 product with the weights that each format's oracle decodes."""

import tracemalloc

import numpy as np
import pytest

import floatx as fx
from floatx import _cpu
from floatx._qarray.qarray import wrap
from floatx._qarray.values import rebuild
from floatx._registry.formats import REGISTRY
from oracles import sample, whole_blocks
from oracles.checkpoint import stream
from oracles.tame import is_tame, weights
from support import DATA, EMULATED, assert_same_bits, guarded

GGUF = [name for name, format in REGISTRY.items() if format.family == "gguf"]
INTEGERS = [name for name, format in REGISTRY.items() if format.has_integer_levels]
AVAILABLE = fx.cpu_info().available
# One row, a few, more than one batch, and for float32, panels.
BATCHES = (1, 3) if EMULATED else (1, 2, 17, 130)


@pytest.fixture(params=[*AVAILABLE[-1 if EMULATED else 0 :], "without dot product"])
def int8_isa(request):
    """Each ISA, and the best one again as on a CPU that lacks VNNI or SDOT."""
    if request.param in AVAILABLE:
        _cpu.force_isa(request.param)
    elif _cpu.host()["dot_products"]:
        _cpu.disable_dot_product()
    else:
        pytest.skip("this CPU has no dot-product instruction, so those kernels were not run")
    yield
    _cpu.force_isa(None)
    _cpu.enable_dot_product()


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
    codes = rng.integers(-127, 128, (shape[0], -(-shape[1] // 32), 32))
    codes[..., 0] = 127
    x = np.ldexp(codes, rng.integers(-3, 3, (*codes.shape[:-1], 1))).reshape(shape[0], -1)
    return x[:, : shape[1]].astype("f4")


def assert_int8_product(q, dense, rng, batches=BATCHES):
    """x is a little off what 8 bits hold, so only a product that rounds it can pass."""
    for n_rows in batches:
        x = exact_in_int8((n_rows, q.shape[1]), rng)
        nudged = x * np.where(np.arange(q.shape[1]) % 32, np.float32(0.998), np.float32(1))
        assert_product(fx.linear(guarded(nudged), q, activations="int8"), x, dense, 1e-4)


@pytest.mark.parametrize("name", fx.formats())
def test_float32(isa, name, rng):
    for cols in (38, 600):
        q, dense = weights(name, 37, whole_blocks(name, cols), rng)
        for n_rows in BATCHES:
            x = guarded(rng.normal(size=(n_rows, q.shape[1])).astype(np.float32))
            out = guarded(np.zeros((n_rows, 37), np.float32))
            assert_product(fx.linear(x, q, out=out), x, dense)


@pytest.mark.parametrize("name", INTEGERS)
def test_int8_adds_no_error_of_its_own(int8_isa, name, rng):
    variant = {"group_size": 32} if REGISTRY[name].kernel == "packed_int" else {}
    for cols in (32, 600):
        assert_int8_product(*weights(name, 37, whole_blocks(name, cols), rng, **variant), rng)


@pytest.mark.parametrize("name", ["q4_k", "q6_k", "iq4_ks", "mxfp4", "rowwise2", "packed_int"])
def test_int8_over_several_strips_passes_and_batches(int8_isa, name, rng):
    variant = {"group_size": 128} if name == "packed_int" else {}
    for rows, cols, batch in [(70, 1280, 5)] if EMULATED else [(150, 2304, 9), (33, 256, 700)]:
        assert_int8_product(*weights(name, rows, cols, rng, **variant), rng, (1, batch))


@pytest.mark.parametrize("bits", [3, 4, 8])
@pytest.mark.parametrize(("cols", "size"), [(64, 32), (256, 256), (768, 48), (4608, 128)])
def test_int8_on_runs_of_packed_rows(isa, bits, cols, size, rng):
    q, dense = weights("packed_int", 23 if EMULATED else 90, cols, rng, bits=bits, group_size=size)
    assert_int8_product(q[3:], dense[3:], rng, (1,))


def test_a_batch_s_result_does_not_depend_on_other_rows(isa, rng):
    """Which kernel takes a strip depends on the levels that it holds."""
    codes = rng.integers(-60, 60, (100, 320), np.int8)
    codes[70] = -128
    q, x = fx.QArray(codes, "int8", scale=0.1), rng.normal(size=(9, 320)).astype(np.float32)
    whole = fx.linear(x, q, activations="int8")
    assert_same_bits(fx.linear(x[2:7], q[11:70], activations="int8"), whole[2:7, 11:70])


@pytest.mark.parametrize("largest", [15, 16, 63, 64, 127])
def test_no_range_of_levels_saturates(int8_isa, largest):
    x = np.float32([[127] * 256, [-127] * 256, [127, -127] * 128])
    codes = np.full((3, 256), largest)
    for q in (
        fx.QArray(codes.astype(np.int8), "int8"),
        fx.QArray((-1 - codes).astype(np.int8), "int8"),
        wrap(
            rebuild(
                stream(codes, 7),
                "packed_int",
                shape=codes.shape,
                bits=7,
                group_size=256,
                scale=np.ones((3, 1), np.float32),
            )
        ),
    ):
        np.testing.assert_array_equal(fx.linear(x, q, activations="int8"), x @ np.asarray(q).T)


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("bits", range(1, 9))
def test_int8_on_packed_integers_of_every_width(int8_isa, bits, biased, rng):
    for cols, size in ((40, 40), (200, 16), (4500, 48)):
        variant = {"bits": bits, "group_size": size, "biased": biased}
        assert_int8_product(*weights("packed_int", 19, cols, rng, **variant), rng, (1, 3))


@pytest.mark.parametrize("name", ["int8", "uint8", "uint4_x2", "float4_e2m1fn_x2"])
@pytest.mark.parametrize(
    "options",
    [(), ("divide",), ("zero_point",), ("bias", "zero_point"), ("global_scale",)],
    ids=str,
)
def test_int8_with_every_kind_of_scale(isa, name, options, rng):
    blocks = [(96, (1, 32)), (72, (1, -1)), (200, (4, 48)), (4400, (1, 16)), (4400, (-1, 400))]
    for cols, block in blocks[: 3 if EMULATED else None]:
        data = rng.integers(0, 256, (19, REGISTRY[name].row_bytes(cols)), np.uint8)
        grid = [1 if b < 0 else -(-n // b) for n, b in zip((19, cols), block, strict=True)]
        scale, zero_point, bias = rng.uniform(1, 9, (3, *grid)).astype(np.float32)
        given = {"divide": True, "zero_point": zero_point, "bias": bias, "global_scale": 0.3}
        q = fx.QArray(
            guarded(data), name, scale=scale, block=block, **{k: given[k] for k in options}
        )
        assert_int8_product(q, np.asarray(q, np.float64), rng, (1, 3))


def test_int8_leaves_x_alone_where_the_weights_are_not_integers_in_groups(isa, rng):
    codes, scale = rng.integers(-9, 9, (8, 256), np.int8), rng.uniform(1, 2, (8, 32))
    scattered = weights("gptq", 8, 256, rng, shuffled=True, group_size=32)[0]
    others = [weights(name, 8, 256, rng)[0] for name in REGISTRY if name not in INTEGERS]
    x = rng.normal(size=256).astype(np.float32)
    for q in (fx.QArray(codes, "int8", scale=scale), scattered, *others):
        assert_same_bits(fx.linear(x, q, activations="int8"), fx.linear(x, q), q.format)


@pytest.mark.parametrize("activations", ["float32", "int8"])
@pytest.mark.parametrize("name", ["q4_0", "q8_0", "q5_1", "q4_k", "mxfp4", "rowwise8", "tcq3"])
def test_a_row_does_not_depend_on_its_neighbours(isa, name, activations, rng):
    """Short rows share vectors, or are copied together first; long ones span panels."""
    for cols in (32, 96, 576) if EMULATED else (32, 64, 96, 384, 576, 4160):
        q, dense = weights(name, 150, whole_blocks(name, cols), rng)
        x = exact_in_int8((1, q.shape[1]), rng)
        whole = fx.linear(x, q, activations=activations)
        assert_product(whole, x, dense, 2e-5)
        for key in (np.s_[7:], np.s_[::3], np.s_[::-1], np.s_[20:21]):
            assert_same_bits(fx.linear(x, q[key], activations=activations), whole[:, key])


@pytest.mark.parametrize("activations", ["float32", "int8"])
@pytest.mark.parametrize(("name", "cols"), [("q8_0", 32), ("q8_0", 96), ("rowwise8", 21)])
def test_a_non_finite_row_spoils_no_other(isa, name, cols, activations):
    data = fx.quantize(np.ones((40, cols), np.float32), name).data
    data[17] = 0xFF
    for n_rows in (1, 4):
        y = fx.linear(np.ones((n_rows, cols)), fx.QArray(data, name), activations=activations)
        assert np.flatnonzero(~np.isfinite(y).all(axis=0)).tolist() == [17]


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
    format = REGISTRY[name]
    repeated = np.repeat(np.arange(256, dtype=np.uint8)[:, None], format.row_bytes(256), axis=1)
    if format.name in ("q8_0", "iq4_nl", "iq4_k", "iq5_k", "iq4_xs", "q6_k"):
        d = 208 if name == "q6_k" else 0  # a scale of one, so that 0x00, 0x7F and 0xFF count too
        repeated.reshape(256, -1, format.block_bytes)[..., d : d + 2] = (0x00, 0x3C)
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
