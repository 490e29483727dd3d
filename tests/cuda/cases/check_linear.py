import cupy
import ml_dtypes
import numpy as np
import pytest
from devices import IS_EMULATED, SOME_FORMATS, assert_same, builder, gpu, host

import floatx as fx
from floatx._ops.linear import product
from floatx._registry.formats import REGISTRY
from floatx.cuda.ops import linear as launcher
from oracles import sample, whole_blocks
from support import DATA

GGUF = [name for name, format in REGISTRY.items() if format.family == "gguf"]
BEYOND_GGUF = [n for n, f in REGISTRY.items() if f.has_integer_levels and n not in GGUF]
PACKED_TABLES = ["iq2_k", "iq3_k", "iq4_k"]


def weights(name, cols, rng):
    """Five rows or more, none of which overflows a sum."""
    format, cols = REGISTRY[name], whole_blocks(name, cols)
    values = rng.normal(size=(5, cols)).astype(np.float32)
    if format.family == "gguf":
        real = np.load(DATA / "gguf" / f"{name}.npz")["packed"][:4]
        prefix = format.row_extra_bytes
        blocks = real[:, prefix:].reshape(-1, format.block_bytes)
        picked = rng.choice(blocks, (5, cols // format.block)).reshape(5, -1)
        return fx.QArray(np.hstack([rng.choice(real[:, :prefix], 5), picked]), name)
    if format.family == "dense":
        return fx.QArray(values.astype(getattr(ml_dtypes, name, name)), name)
    if format.family == "element":
        scale = {} if format.scale_dtype else {"scale": 0.37}
        return fx.quantize(abs(values) if "e8m0" in name else values, name, **scale)
    if format.family == "checkpoint":
        return builder(name, 5, cols, rng)(tamed)
    options = {"codebook": fx.tcq.default_codebook(format.kernel)} if "tcq" in name else {}
    return fx.quantize(values, name, **options)


def tamed(array):
    """Scales of any size brought near 1."""
    if array.dtype.kind in "iu":
        return array
    return np.linspace(0.5, 4, array.size).reshape(array.shape).astype(array.dtype)


def assert_product(actual, x, q):
    """Each error, against the size that a sum of its terms typically has."""
    x, dense = x.astype(np.float64), fx.dequantize(q).astype(np.float64)
    typical = np.linalg.norm(x, axis=-1, keepdims=True) * np.linalg.norm(dense, axis=1)
    assert (abs(host(actual) - x @ dense.T) <= 1e-5 * typical / q.shape[1] ** 0.5).all()


def exact_in_int8(shape, rng):
    """Activations that rounding to 8 bits in blocks of 32 does not change."""
    codes = rng.integers(-127, 128, (shape[0], shape[1] // 32, 32))
    codes[..., 5] = 127
    return np.ldexp(codes, rng.integers(-3, 3, (*codes.shape[:-1], 1))).reshape(shape).astype("f4")


@pytest.mark.parametrize("name", fx.formats() if IS_EMULATED else SOME_FORMATS + PACKED_TABLES)
def test_float32(name, rng):
    for n_rows, cols in ((1, 1280), (3, 38), (11, 1027)):
        q = weights(name, cols, rng)
        x = rng.normal(size=(n_rows, q.shape[1])).astype(np.float32)
        assert_product(fx.linear(gpu(x), q.to("cuda")), x, q)


@pytest.mark.parametrize("name", GGUF)
def test_int8_adds_no_error_of_its_own(name, rng):
    for n_rows, cols in ((1, 1280), (11, 1056))[: 2 if IS_EMULATED or name in PACKED_TABLES else 1]:
        q = weights(name, cols, rng)
        x = exact_in_int8((n_rows, q.shape[1]), rng)
        assert_product(fx.linear(gpu(x), q.to("cuda"), activations="int8"), x, q)


@pytest.mark.parametrize("name", ["q4_k", *PACKED_TABLES])
@pytest.mark.parametrize("size", [1, 1e-30, 1e30])
def test_int8_rounds_as_the_cpu_does(name, size, rng):
    q, x = weights(name, 1280, rng), (rng.normal(size=1280) * size).astype(np.float32)
    expected = fx.linear(x, q, activations="int8")
    actual = host(fx.linear(gpu(x), q.to("cuda"), activations="int8"))
    np.testing.assert_allclose(actual, expected, atol=1e-5 * abs(expected).max())
    x[700] = np.inf
    assert np.isnan(host(fx.linear(gpu(x), q.to("cuda"), activations="int8"))).all()


def assert_int8_as_on_the_cpu(q, on_gpu, rng):
    x = rng.normal(size=(3, q.shape[1])).astype(np.float32)
    expected = fx.linear(x, q, activations="int8")
    assert abs(expected - fx.linear(x, q)).max() > 2e-4 * abs(expected).max()
    actual = host(fx.linear(gpu(x), on_gpu, activations="int8"))
    np.testing.assert_allclose(actual, expected, atol=2e-5 * abs(expected).max())


@pytest.mark.parametrize("name", ["iq3_kt", *BEYOND_GGUF])
def test_int8_serves_the_same_formats_as_on_the_cpu(name, rng):
    for cols in (1280, 1042):
        if REGISTRY[name].kernel == "packed_int":
            q = sample(name, 5, cols, rng, group_size=32).build(tamed)
        else:
            q = weights(name, cols, rng)
        assert_int8_as_on_the_cpu(q, q.to("cuda"), rng)


def test_int8_with_zero_points_and_biases(rng):
    scale, zero_point, bias = rng.uniform(1, 9, (3, 5, 23)).astype(np.float32)
    codes = rng.integers(0, 256, (5, 1100), np.uint8)
    for options in ({"zero_point": zero_point, "bias": bias}, {"divide": True}):
        q = fx.QArray(codes, "uint8", scale=scale, block=48, **options)
        assert_int8_as_on_the_cpu(q, q.to("cuda"), rng)
    q = sample("packed_int", 5, 96, rng, biased=True, bits=3, group_size=32).q
    assert_int8_as_on_the_cpu(q, q.to("cuda"), rng)


@pytest.mark.parametrize(
    ("name", "variant"), [("awq", {}), ("gptq", {"bits": 3, "version": 1, "shuffled": True})]
)
def test_repack(name, variant, rng):
    q = sample(name, 40, 96, rng, group_size=32, **variant).build(tamed)[3:]
    on_gpu, expected = fx.repack(q.to("cuda")), fx.repack(q)
    assert (host(on_gpu.data) == expected.data).all()
    assert_same(fx.dequantize(on_gpu), fx.dequantize(q))
    assert_int8_as_on_the_cpu(expected, on_gpu, rng)


@pytest.mark.parametrize("name", SOME_FORMATS)
def test_panels(name, monkeypatch, rng):
    monkeypatch.setattr(product, "_GPU_PANEL_BYTES", 2048)
    q = weights(name, 256, rng)
    for dtype in (np.float32, ml_dtypes.bfloat16):
        x = rng.normal(size=(2, 20, 256)).astype(dtype)
        assert_product(fx.linear(gpu(x)[::-1], q.to("cuda")), x[::-1], q)


@pytest.mark.parametrize("name", ["iq4_k", "float8_e4m3fn", "gptq", "awq"])
def test_lanes_and_threads_that_take_several_rows(name, monkeypatch, rng):
    monkeypatch.setattr(launcher, "_ENOUGH_WARPS", 1)
    is_packed = name in ("gptq", "awq")
    q = (
        sample(name, 24, 1152, rng, group_size=32).build(tamed)[:19]
        if is_packed
        else weights(name, 1280, rng)
    )
    for n_rows, activations in ((1, "float32"), (5, "float32"), (11, "int8")):
        x = exact_in_int8((n_rows, q.shape[1]), rng)
        assert_product(fx.linear(gpu(x), q.to("cuda"), activations=activations), x, q)


@pytest.mark.parametrize("name", ["q4_k", "tcq3", "gptq"])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_batches_of_halves_meet_panels_of_halves(name, dtype, monkeypatch, rng):
    monkeypatch.setattr(product, "_GPU_PANEL_BYTES", 1100)
    q, x = weights(name, 256, rng), rng.normal(size=(2, 20, 256)).astype(dtype)
    rounded = fx.QArray(fx.dequantize(q, dtype="bfloat16"), "bfloat16")
    actual = fx.linear(gpu(x)[::-1], q.to("cuda"), activations="int8")
    assert_product(actual, x[::-1].astype(ml_dtypes.bfloat16), rounded)


@pytest.mark.parametrize("size", [1e5, 2e-8])
def test_panels_hold_weights_beyond_float16(size, rng):
    q = fx.quantize(rng.normal(0, size, (8, 64)).astype(np.float32), "int8", block=32)
    x = rng.normal(size=(40, 64)).astype(np.float16)
    error = host(fx.linear(gpu(x), q.to("cuda"), activations="int8")) - fx.linear(x, q)
    assert np.linalg.norm(error) < 0.004 * np.linalg.norm(fx.linear(x, q))


@pytest.mark.skipif(not IS_EMULATED, reason="only the emulator can pass for another card")
def test_turing_multiplies_bfloat16_in_float32(monkeypatch, rng):
    monkeypatch.setattr(cupy.cuda.state, "arch", 750)
    q, x = weights("q4_k", 256, rng), rng.normal(size=(40, 256)).astype(ml_dtypes.bfloat16)
    assert_product(fx.linear(gpu(x), q.to("cuda"), activations="int8"), x, q)


def test_bias_and_narrow_output(rng):
    q = fx.QArray(rng.integers(-9, 9, (6, 40), np.int8), "int8")
    x, bias = (rng.integers(-9, 9, shape).astype(np.float16) for shape in ((2, 3, 40), 6))
    out = np.zeros((2, 3, 6), ml_dtypes.bfloat16)
    actual = fx.linear(gpu(x), q.to("cuda"), gpu(bias), out=gpu(out))
    assert_same(actual, fx.linear(x, q, bias, out=out))


def test_empty():
    for x_shape, q_shape in (((0, 8), (3, 8)), ((2, 0), (3, 0)), ((2, 8), (0, 8))):
        x, q = np.ones(x_shape, np.float32), fx.QArray(np.ones(q_shape, np.int8), "int8")
        assert_same(fx.linear(gpu(x), q.to("cuda")), fx.linear(x, q))


def test_experts_and_topk(rng):
    stack = fx.quantize(rng.normal(size=(3, 300, 64)).astype(np.float32), "q4_0")
    x, bias = (rng.normal(size=shape).astype(np.float32) for shape in ((2, 64), (3, 300)))
    chosen, there = np.array([[2, 0], [2, 1]]), stack.to("cuda")
    actual = fx.linear(gpu(x), there, gpu(bias), experts=gpu(chosen))
    np.testing.assert_allclose(actual.get(), fx.linear(x, stack, bias, experts=chosen), atol=1e-4)
    with pytest.raises(IndexError, match=r"experts\[0, 0\] is 3"):
        fx.linear(gpu(x), there, experts=gpu(chosen + 1))
    unchecked = fx.linear(gpu(x), there, experts=gpu(chosen * 2 - 1), check=False)
    assert np.isnan(unchecked.get()).all(axis=2).tolist() == [[True, True], [True, False]]
    for n in (2, 40):  # a row of x for each, and enough to be brought together by expert
        chosen, own = rng.integers(0, 3, (2, n)), rng.normal(size=(2, n, 64)).astype(np.float16)
        actual = fx.linear(gpu(own), there[:, :9], gpu(bias)[:, :9], experts=gpu(chosen))
        expected = fx.linear(own, stack[:, :9], bias[:, :9], experts=chosen)
        np.testing.assert_allclose(actual.get(), expected, atol=1e-4)
        padded = fx.linear(gpu(own), there[:, :9], experts=gpu(chosen - 1), check=False)
        np.testing.assert_array_equal(np.isnan(padded.get()).all(axis=2), chosen == 0)

    (scores, rows), expected = fx.topk(gpu(x), there[1], 7), fx.topk(x, stack[1], 7)
    np.testing.assert_allclose(scores.get(), expected[0], atol=1e-4)
    np.testing.assert_array_equal(rows.get(), expected[1])
