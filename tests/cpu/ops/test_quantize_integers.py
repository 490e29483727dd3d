"""The encoder of packed integers, against compressed-tensors, MLX and its own definition."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import floatx as fx
from floatx import _cpu
from floatx._ops.quantize import integers
from floatx._qarray.qarray import as_values
from oracles.checkpoint import stream
from support import EMULATED, OUTPUTS, assert_same_bits, guarded, misaligned

LIBRARIES = {True: "compressed-tensors", False: "mlx"}
KINDS = pytest.mark.parametrize("symmetric", [True, False])


def weights(rng, dtype="float32", shape=(24, 384)):
    """With heavy tails, and rows that are zero, constant, positive and negative."""
    x = rng.standard_t(5, shape) * 0.05
    x[0], x[1], x[2], x[3] = 0, 0.3, abs(x[2]) + 0.1, -abs(x[3])
    return x.astype(OUTPUTS[dtype])


def group_errors(x, q, size, importance=1.0):
    squares = importance * (x.astype(np.float64) - np.asarray(q)) ** 2
    return np.add.reduceat(squares, np.arange(0, x.shape[-1], size), axis=-1)


def assert_same(q, other):
    for name, array in other.to_parts()[0].items():
        assert_same_bits(q.to_parts()[0][name], array, name)


@pytest.mark.skipif(EMULATED, reason="PyTorch is slow to load")
@pytest.mark.parametrize("dtype", OUTPUTS)
def test_the_bytes_of_compressed_tensors(isa, dtype, rng):
    torch, _ = map(pytest.importorskip, ("torch", "compressed_tensors"))
    from compressed_tensors.compressors import pack_to_int32
    from compressed_tensors.quantization import QuantizationArgs, quantize
    from compressed_tensors.quantization.utils import calculate_qparams

    x = torch.from_numpy(weights(rng)).to(getattr(torch, dtype))
    for bits in range(2, 9):
        size = int(rng.choice([32, 64, 128]))
        scheme = QuantizationArgs(num_bits=bits, strategy="group", group_size=size)
        groups = x.unflatten(1, (-1, size))
        scale, zero = calculate_qparams(groups.amin(2), groups.amax(2), scheme)
        words = pack_to_int32(quantize(x, scale, zero, scheme, dtype=torch.int8), bits)
        q = fx.quantize(x, "packed_int", bits=bits, block=size, recipe="compressed-tensors")
        assert q.scale.dtype == scale.dtype and torch.equal(q.scale, scale), bits
        assert torch.equal(q.data, words), bits


@pytest.mark.skipif(EMULATED, reason="MLX needs a newer CPU than some that are emulated")
@pytest.mark.parametrize("dtype", OUTPUTS)
def test_the_bytes_of_mlx(isa, dtype, rng):
    mx = pytest.importorskip("mlx.core")
    x = weights(rng, dtype)
    theirs = mx.array(x.astype(np.float32)).astype(getattr(mx, dtype))
    for bits in (2, 3, 4, 5, 6, 8):
        size = int(rng.choice([32, 64, 128]))
        words, *numbers = mx.quantize(theirs, size, bits, stream=mx.cpu)
        q = fx.quantize(x, "packed_int", bits=bits, block=size, symmetric=False, recipe="mlx")
        for ours, expected in zip((q.scale, q.bias), numbers, strict=True):
            assert_same_bits(ours, np.array(expected.astype(mx.float32)).astype(x.dtype))
        assert_same_bits(q.data.view(np.uint32), np.array(words), f"{bits=}")


@settings(max_examples=10 if EMULATED else 60)
@given(
    bits=st.integers(2, 8),
    cols=st.integers(1, 600),
    size=st.sampled_from([1, 7, 32, 100, 128, 300, -1]),
    symmetric=st.booleans(),
    dtype=st.sampled_from(list(OUTPUTS)),
    seed=st.integers(0, 2**32),
)
def test_codes_are_the_nearest_and_the_search_never_loses(
    isa, bits, cols, size, symmetric, dtype, seed
):
    rng = np.random.default_rng(seed)
    x, importance = weights(rng, shape=(7, cols)), rng.random(cols) + 0.01
    options = {"bits": bits, "block": size, "symmetric": symmetric, "scale_dtype": dtype}
    place = guarded if seed % 2 else misaligned
    q = fx.quantize(place(x), "packed_int", importance=guarded(np.float32(importance)), **options)

    size, zero = cols if size == -1 else size, 2 ** (bits - 1) if symmetric else 0
    scale, bias = (
        0 if numbers is None else numbers.astype(np.float32)[:, np.arange(cols) // size]
        for numbers in (q.scale, q.bias)
    )
    codes = np.clip(np.rint((x - bias) / scale) + zero, 0, 2**bits - 1).astype(int)
    assert_same_bits(q.data, stream(codes, bits))
    assert q.scale.dtype == OUTPUTS[dtype] and (not symmetric or (scale > 0).all())

    rule = fx.quantize(x, "packed_int", recipe=LIBRARIES[symmetric], **options)
    ours, theirs = (group_errors(x, each, size, importance) for each in (q, rule))
    assert (ours <= 1.001 * theirs + 1e-12).all()


@KINDS
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_the_search_gains_and_importance_steers_it(bits, symmetric, rng):
    x, importance = weights(rng, "bfloat16", (64, 512)), rng.lognormal(0, 2, 512)
    rule, plain, steered = (
        fx.quantize(x, "packed_int", bits=bits, block=64, symmetric=symmetric, **options)
        for options in ({"recipe": LIBRARIES[symmetric]}, {}, {"importance": importance})
    )
    assert group_errors(x, plain, 64).sum() < 0.92 * group_errors(x, rule, 64).sum()
    errors = [group_errors(x, q, 64, importance).sum() for q in (steered, plain)]
    assert errors[0] < 0.85 * errors[1]


@KINDS
@pytest.mark.parametrize("dtype", OUTPUTS)
def test_the_same_bytes_everywhere_at_every_magnitude(isa, dtype, symmetric, rng):
    top = 15 if dtype == "float16" else 99
    x = rng.uniform(-2, 2, (250, 300)) * 2.0 ** rng.integers(-149, top, (250, 1))
    x[::7], x[1::7], x[2::7, ::2], x[3] = x[::7, :1], np.sign(x[1::7]), -0.0, -0.0
    x, importance = np.float32(x), np.float32(abs(x[::-1]))
    for more in ({}, {"importance": importance}, {"recipe": LIBRARIES[symmetric]}):
        options = {"bits": 3, "block": 32, "symmetric": symmetric, "scale_dtype": dtype, **more}
        _cpu.force_isa(isa)
        q = fx.quantize(x, "packed_int", threads=3, **options)
        _cpu.force_isa("scalar")
        assert_same(q, fx.quantize(x, "packed_int", threads=1, **options))
        assert (abs(np.asarray(q) - x) <= abs(x).max(1, keepdims=True) * 1.01 + 1e-7).all()


@pytest.mark.skipif(EMULATED, reason="slow")
def test_a_row_that_is_longer_than_a_chunk(rng):
    x = rng.standard_normal((4100, 128), np.float32)
    rows, one = (fx.quantize(each, "packed_int", bits=5) for each in (x, x.reshape(-1)))
    assert_same_bits(np.asarray(one), np.asarray(rows).reshape(-1))


@KINDS
def test_the_two_steps_apart(symmetric, rng):
    x = as_values(weights(rng), "x")
    scheme = integers.check_scheme(x, 3, 32, symmetric, "bfloat16")
    grids = integers.choose_grids(x, scheme, 1)
    scale, bias = (0 if a is None else a.astype(np.float32).repeat(32, 1) for a in grids)
    levels = rng.integers(scheme.lowest - 2, scheme.highest + 3, x.shape).astype(np.float32)
    q = integers.round_values(as_values(levels * scale + bias, "x"), scheme, grids, 1)
    assert_same_bits(q.decoded(), levels.clip(scheme.lowest, scheme.highest) * scale + bias)
