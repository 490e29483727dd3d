"""Caches: `zeros` and `set_rows`, for every format that has an encoder."""

import copy
import itertools
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

import floatx as fx
from support import assert_same_bits, is_interrupted

SETTABLE = [name for name, format in fx.formats().items() if "set_rows" in format.verbs]
SCALED = ["float8_e4m3fn", "float8_e5m2fnuz", "float4_e2m1fn_x2", "int8", "uint8", "uint4_x2"]


def options_of(name):
    """What both `zeros` and `quantize` need if they are to agree."""
    if name.startswith("turbo"):
        return {"codebook": fx.tcq.default_codebook(f"tcq{name[5]}").levels[::-1]}
    return {"global_scale": 0.01} if name == "nvfp4" else {}


def contents(q):
    return [None if a is None else a.tobytes() for a in (q.data, q.scale, q.bias)]


def assert_refused(q, error, message, *arguments, **options):
    before = contents(q)
    with pytest.raises(error, match=message):
        fx.set_rows(q, *arguments, **options)
    assert contents(q) == before


@pytest.fixture
def cache(rng):
    return fx.quantize(rng.normal(size=(2, 6, 256)), "tcq3")


def test_every_encoder_of_rows_serves_set_rows():
    encoders = [name for name, f in fx.formats().items() if "quantize" in f.verbs]
    assert [name for name in encoders if name != "packed_int"] == SETTABLE


@pytest.mark.parametrize("name", SETTABLE)
def test_rows_are_those_of_quantize(name, rng):
    options = options_of(name)
    old, x = rng.uniform(0.5, 4, (2, 7, 256)), rng.uniform(0.5, 4, (2, 4, 256))
    importance = {"importance": rng.random(256)} if name.startswith("iq") else {}
    q = fx.quantize(old, name, **options, **importance)
    fx.set_rows(q, [5, 0, 5, 3], x, **importance)
    old[:, [0, 5, 3]] = x[:, 1:]
    assert contents(q) == contents(fx.quantize(old, name, **options, **importance))


@pytest.mark.parametrize("name", sorted(set(SETTABLE) - {"float8_e8m0fnu"}))
def test_an_empty_cache_is_zero_until_it_is_filled(name, rng):
    q, x = fx.zeros((2, 5, 256), name, **options_of(name)), rng.normal(size=(2, 1, 256))
    assert (q.format, q.shape) == (name, (2, 5, 256))
    assert not np.asarray(q).any()
    importance = {"importance": np.ones(256)} if name.startswith("iq") else {}
    fx.set_rows(q, [3], x, **importance)
    expected = fx.quantize(x, name, **options_of(name), **importance)
    assert_same_bits(fx.get_rows(q, [3]), np.asarray(expected))
    assert not fx.get_rows(q, [0, 1, 2, 4]).any()


@pytest.mark.parametrize("name", [n for n in SETTABLE if not n.startswith(("float8", "iq"))])
def test_nan_changes_nothing(name, rng):
    q = fx.quantize(rng.normal(size=(4, 256)), name, **options_of(name))
    x = rng.normal(size=(3, 256))
    x[2, 200] = np.nan
    assert_refused(q, ValueError, r"x\[2, 200\]", [0, 1, 2], x)


@given(
    leading=array_shapes(min_dims=0, max_dims=2, max_side=3),
    count=st.integers(0, 6),
    dtype=st.sampled_from(["i4", "i8", "u1", ">i4"]),
    data=st.data(),
)
def test_like_a_loop_in_which_the_last_index_wins(leading, count, dtype, data):
    rng = np.random.default_rng(data.draw(st.integers(0, 99)))
    outer = [data.draw(st.sampled_from([1, n] if n > 1 else [1, 2])) for n in leading]
    outer = data.draw(st.sampled_from([outer, outer[1:], [], [2, *outer]]))
    indices = rng.integers(0, 4, (*outer, count)).astype(dtype)
    shape = np.broadcast_shapes((*leading, count), indices.shape)
    x = rng.integers(-99, 99, (*shape, 3)).astype(np.float32)

    expected = np.zeros((*leading, 4, 3), np.float32)
    for at in np.ndindex(shape):
        matrix = [i % n for i, n in zip(at[-2::-1], leading[::-1], strict=False)][::-1]
        expected[(*matrix, np.broadcast_to(indices, shape)[at])] = x[at]
    q = fx.zeros(expected.shape, "int8")
    fx.set_rows(q, indices, x)
    assert_same_bits(np.asarray(q), expected)


def test_one_index_into_a_matrix(rng):
    q, x = fx.zeros((4, 128), "tcq2"), rng.normal(size=128)
    fx.set_rows(q, 2, x)
    assert_same_bits(fx.get_rows(q, 2), np.asarray(fx.quantize(x, "tcq2")))


@pytest.mark.parametrize(("name", "block"), [("tcq3", None), ("mxfp4", None), ("uint8", 64)])
def test_a_view_writes_through(name, block, rng):
    q, x = fx.zeros((3, 4, 8, 128), name, block=block), rng.normal(size=(2, 1, 128))
    fx.set_rows(q[1, ::2, 7:0:-2], [1], x)
    expected = np.zeros(q.shape, np.float32)
    expected[1, ::2, 5:6] = fx.quantize(x, name, block=block)
    np.testing.assert_array_equal(np.asarray(q), expected)


def test_rows_may_come_from_the_cache_itself(rng):
    q = fx.quantize(rng.normal(size=(4, 128)), "tcq3")
    expected = fx.quantize(np.asarray(q)[::-1], "tcq3")
    fx.set_rows(q, [3, 2, 1, 0], q)
    assert contents(q) == contents(expected)


@pytest.mark.parametrize(
    ("name", "block"), [*((name, None) for name in SETTABLE), *((name, 32) for name in SCALED)]
)
def test_rows_that_are_encoded_already_are_copied(name, block, rng):
    """Random bytes, which no encoder would give back."""
    options = options_of(name) | ({"importance": np.ones(256)} if name.startswith("iq") else {})
    q, x = (fx.quantize(rng.random((2, 3, 256)), name, block=block, **options) for _ in "qx")
    x.data[...] = rng.integers(0, 256, x.data.shape)
    fx.set_rows(q, [2, 1, 0], x)
    assert contents(q) == contents(x[:, ::-1])
    fx.set_rows(q, [1, 2], q[:, :2])
    assert contents(q[:, 1:]) == contents(x[:, :0:-1])


def test_copied_rows_bring_the_scales_that_they_shared(rng):
    q = fx.zeros((2, 6, 64), "float8_e4m3fn", block=32)
    x = fx.quantize(rng.normal(size=(2, 5, 64)), "float8_e4m3fn", block=(2, 4, 32))
    fx.set_rows(q, range(1, 6), x)
    assert_same_bits(np.asarray(q[:, 1:]), np.asarray(x))
    fx.set_rows(q[1], 0, x[0, 4])
    assert_same_bits(np.asarray(q[1, 0]), np.asarray(x[0, 4]))


@pytest.mark.parametrize(
    ("name", "kept", "given", "options"),
    [
        ("tcq2", {}, {"codebook": fx.tcq.default_codebook("tcq2").levels[::-1]}, {}),
        ("tcq2", {}, {}, {"alpha": 2}),
        ("nvfp4", {"global_scale": 0.5}, {"global_scale": 0.01}, {}),
        ("int8", {"block": 32}, {"block": 64}, {}),
        ("int8", {"block": 32}, {}, {}),
        ("int8", {}, {"block": 32}, {}),
        ("int8", {"scale": 0.5}, {"scale": 0.25}, {}),
        ("uint8", {"block": -1}, {"scale": 0.25}, {}),
    ],
)
def test_rows_that_would_mean_something_else_are_encoded(name, kept, given, options, rng):
    x = fx.quantize(rng.uniform(1, 9, (3, 128)), name, **given)
    q, expected = (fx.zeros(x.shape, name, **kept) for _ in "qe")
    fx.set_rows(q, range(3), x, **options)
    fx.set_rows(expected, range(3), np.asarray(x), **options)
    assert contents(q) == contents(expected)


@pytest.mark.parametrize(("name", "block"), [("float8_e4m3fn", -1), ("mxfp4", None), ("uint8", 32)])
def test_ctrl_c_leaves_the_old_rows_or_the_new(name, block, rng):
    old, x = rng.normal(size=(3, 64)), rng.normal(0, 100, (3, 64))
    outcomes = [contents(fx.quantize(values, name, block=block)) for values in (old, x)]
    for line in itertools.count():
        q = fx.quantize(old, name, block=block)
        if not is_interrupted(line, "set_rows", fx.set_rows, q, range(3), x):
            break
        assert contents(q) in outcomes
    assert line > 30


def test_encoder_options_pass_through(cache, rng):
    x = rng.normal(size=(2, 6, 256))
    fx.set_rows(cache, range(6), x, alpha=1.04, accumulate="float64", threads=2)
    assert contents(cache) == contents(fx.quantize(x, "tcq3", alpha=1.04, accumulate="float64"))


def test_memory_is_only_that_of_the_packed_rows():
    q, x = fx.zeros((8192, 128), "tcq2"), np.ones((8192, 128), np.float16)
    tracemalloc.start()
    fx.set_rows(q, np.arange(8192), x)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2 * q.nbytes


@pytest.mark.parametrize("name", SCALED)
@pytest.mark.parametrize("block", [-1, 32, 48])
def test_rows_bring_their_own_scales(name, block, rng):
    q, x = fx.zeros((2, 3, 128), name, block=block), rng.normal(size=(2, 3, 128))
    assert not np.asarray(q).any()
    for row in range(3):
        fx.set_rows(q, [row], x[:, row : row + 1])
    assert contents(q) == contents(fx.quantize(x, name, block=block))


@pytest.mark.parametrize("shape", [(), (2, 1, 1), (2, 1, 4), (1, 1, 64)])
@pytest.mark.parametrize("n_rows", [1, 5])
def test_a_fixed_scale_stays(shape, n_rows, rng):
    scale = rng.uniform(0.01, 0.02, shape).astype(np.float32)
    q = fx.zeros((2, n_rows, 64), "float8_e4m3fn", scale=scale.copy())
    x = rng.normal(size=q.shape)
    fx.set_rows(q, range(n_rows), x)
    assert contents(q) == contents(fx.quantize(x, "float8_e4m3fn", scale=scale))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e8m0fnu", "float64", ">f4"])
def test_scales_of_another_dtype_clip_nothing(dtype, rng):
    q = fx.QArray(np.zeros((50, 64), np.int8), "int8", scale=np.ones((50, 1), dtype))
    x = rng.standard_normal((50, 64), np.float32)
    x[0], x[1] = 0, x[1] * 1e-20
    fx.set_rows(q, range(50), x, recipe="absmax")
    step = q.scale.astype(np.float32)
    assert (step < 2.01 * abs(x).max(1, keepdims=True) / 127)[2:].all()
    assert (abs(np.asarray(q) - x) <= 0.5001 * step).all()


def test_a_scale_that_its_dtype_cannot_hold():
    q = fx.QArray(np.ones((3, 8), np.int8), "int8", scale=np.ones(3, np.float16))
    assert_refused(q, ValueError, r"x\[1, :\] needs a scale", [0, 1], [[1.0] * 8, [1e9] * 8])


@pytest.mark.parametrize("recipe", ["modelopt", "compressed-tensors"])
def test_nvfp4_keeps_its_global_scale(recipe, rng):
    x = rng.standard_normal((4, 64), np.float32)
    q = fx.quantize(x, "nvfp4", recipe=recipe)
    expected = copy.deepcopy(q[::-1])
    fx.set_rows(q, [3, 2, 1, 0], x)
    assert contents(q) == contents(expected)
    assert q.global_scale == expected.global_scale
    other = "modelopt" if q.global_divide else "compressed-tensors"
    assert_refused(q, ValueError, "invert q's global_scale", [0], x[:1], recipe=other)


@pytest.mark.parametrize("recipe", ["transformers", "ue8m0", "compressed-tensors"])
def test_recipes(recipe, rng):
    q, x = fx.zeros((4, 64), "float8_e4m3fn", block=32), rng.normal(size=(4, 64))
    fx.set_rows(q, range(4), x, recipe=recipe)
    expected = fx.quantize(x, "float8_e4m3fn", block=32, recipe=recipe)
    assert_same_bits(np.asarray(q), np.asarray(expected))


def test_nvfp4_without_a_global_scale(rng):
    q, x = fx.zeros((2, 64), "nvfp4"), rng.normal(size=(2, 64))
    fx.set_rows(q, [0, 1], x)
    assert_same_bits(np.asarray(q), np.asarray(fx.quantize(x, "nvfp4", global_scale=1.0)))


@pytest.mark.parametrize(
    ("scaling", "message"),
    [
        ({"scale": np.ones((2, 1))}, "do not stand alone"),
        ({"scale": np.ones(4), "divide": True}, "divide"),
        ({"scale": np.ones(4), "zero_point": 3}, "zero_point"),
        ({"scale": 2.0, "bias": 1.0}, "bias"),
    ],
)
def test_scales_that_set_rows_cannot_keep_right(scaling, message):
    q = fx.QArray(np.ones((4, 8), np.int8), "int8", **scaling)
    assert_refused(q, ValueError, message, [0], np.ones((1, 8)))


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (np.nan, r"x\[1, 2, 130\] is nan"),
        (np.inf, r"x\[1, 2, 130\] is inf"),
        (1e6, r"x\[1, 2, 128:256\] has norm 1e\+06, too large"),
        (1e300, r"x\[1, 2, 128:256\] has norm 1e\+300, too large"),
    ],
)
def test_unencodable_values(cache, value, message):
    x = np.ones((2, 3, 256))
    x[1, 2, 130] = value
    assert_refused(cache, ValueError, message, [0, 1, 2], x)


@pytest.mark.parametrize("index", [-1, 6, 2**32 + 1])
def test_bad_indices(cache, index):
    message = rf"indices\[1\] is {index}, out of range for 6 rows"
    assert_refused(cache, IndexError, message, [0, index], np.ones((2, 2, 256)))


def test_bad_arguments(cache):
    x = np.ones((2, 1, 256))
    assert_refused(cache, TypeError, "integers", [0.0], x)
    assert_refused(cache, TypeError, "x must be float", [0], x.astype(int))
    assert_refused(cache, ValueError, r"\(2, 1, 192\).*\(2, 1, 256\)", [0], x[..., :192])
    assert_refused(cache, ValueError, "do not broadcast", [[0]] * 3, x)
    assert_refused(cache, TypeError, "no codebook=", [0], x, codebook=cache.codebook)
    assert_refused(cache, TypeError, "no use for importance=", [0], x, importance=np.ones(256))
    assert_refused(cache[0, 0], ValueError, "two axes", [0], x)
    with pytest.raises(TypeError, match="must be a QArray"):
        fx.set_rows(cache.data, [0], x)


def test_memory_that_cannot_be_written():
    data, scale, x = np.zeros((2, 8), np.int8), np.ones(2, np.float32), np.ones((1, 8))
    shared = np.lib.stride_tricks.as_strided(data, strides=(0, 1))
    assert_refused(fx.QArray(shared, "int8"), ValueError, "data is broadcast", [0], x)
    scale.flags.writeable = False
    assert_refused(fx.QArray(data, "int8", scale=scale), ValueError, "scale is read-only", [0], x)
    frozen = fx.QArray(bytes(16), "int8", shape=(2, 8))
    assert_refused(frozen, ValueError, "data is read-only", [0], x)


@pytest.mark.parametrize(
    ("shape", "name", "options", "message"),
    [
        ((4, 192), "tcq3", {}, "multiple of 128 values, not 192"),
        ((128,), "tcq3", {}, "two axes"),
        ((-1, 128), "tcq3", {}, "negative"),
        ((4, 128), "turbo3_tcq", {}, "needs codebook="),
        ((4, 128), "tcq3", {"block": 32}, "for element formats"),
        ((4, 256), "iq1_kt", {}, "cannot encode"),
        ((4, 128), "float8_e8m0fnu", {}, "no zero"),
        ((4, 128), "int8", {"block": (2, 32)}, "spans rows"),
        ((4, 128), "int8", {"scale": np.ones(4)}, "the same for every row"),
    ],
)
def test_caches_that_cannot_be(shape, name, options, message):
    with pytest.raises(ValueError, match=message):
        fx.zeros(shape, name, **options)


def test_a_row_beyond_four_gibibytes(rng):
    q, x = fx.zeros((2**32 // 52 + 9, 128), "tcq3"), rng.normal(size=(1, 128))
    last = np.array([len(q) - 1], np.int32)
    fx.set_rows(q, last, x)
    assert_same_bits(fx.get_rows(q, last), np.asarray(fx.quantize(x, "tcq3")))


def test_pytorch_in_and_out():
    torch = pytest.importorskip("torch")
    x = torch.linspace(-1, 1, 512).reshape(2, 2, 128).bfloat16()
    q = fx.zeros((2, 4, 128), "tcq3", like=x)
    fx.set_rows(q, torch.tensor([3, 1]), x)
    assert torch.equal(fx.get_rows(q, [3, 1]), fx.dequantize(fx.quantize(x, "tcq3")))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_of_a_view_keeps_a_shared_scale_fixed(duplicate, rng):
    q = fx.quantize(rng.normal(size=(4, 32)), "int8", block=(4, 32))
    row, scale = duplicate(q[:1]), q.scale.copy()
    fx.set_rows(row, [0], np.full((1, 32), 100.0))
    assert q.scale == row.scale == scale


def test_given_scales_stay_the_callers(rng):
    x, scale, global_scale = rng.normal(size=(4, 32)), np.full(4, 0.1), np.ones(())
    keys, values = (fx.quantize(x, "int8", scale=scale) for _ in range(2))
    expected = np.asarray(values)
    fx.set_rows(keys, [0], x[:1] * 100)
    assert (scale == 0.1).all()
    assert_same_bits(np.asarray(values), expected)

    cache = fx.zeros((4, 32), "int8", scale=scale[:1], global_scale=global_scale)
    fx.set_rows(cache, range(4), x)
    scale[...] = global_scale[...] = 5
    assert_same_bits(np.asarray(cache), expected)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("int8", {"scale": np.nan}, "must be finite and not zero"),
        ("int8", {"global_scale": 0}, "must be finite and not zero"),
        ("nvfp4", {"global_scale": np.inf}, "global_scale must lie between"),
        ("int8", {"block": 8, "global_scale": 2}, "only beside a given scale"),
    ],
)
def test_no_cache_is_made_that_could_not_be_filled(name, options, message):
    with pytest.raises(ValueError, match=message):
        fx.zeros((4, 32), name, **options)
