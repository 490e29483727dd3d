import itertools

import ml_dtypes
import numpy as np
import pytest
from devices import assert_same, assert_same_error, assert_same_qarray, gpu, host

import floatx as fx
from support import is_interrupted

CACHES = [
    ("tcq3", {}),
    ("tcq2", {}),
    ("rowwise4", {}),
    ("q5_0", {}),
    ("mxfp4", {}),
    ("nvfp4", {}),
    ("float8_e4m3fn", {}),
    ("float8_e4m3fn", {"scale": 0.02}),
    ("uint8", {"block": 32}),
]
each_cache = pytest.mark.parametrize(("name", "options"), CACHES)


def caches(shape, name, options):
    on_gpu = fx.zeros(shape, name, like=gpu(np.zeros(1)), **options)
    return fx.zeros(shape, name, **options), on_gpu


@each_cache
@pytest.mark.parametrize("check", [True, False])
def test_the_last_mention_wins(name, options, check, rng):
    q, on_gpu = caches((2, 2, 9, 128), name, options)
    for key, indices in ((1, [7]), (np.s_[:, 0, ::-2], [[3, 0, 3], [1, 1, 1]])):
        indices = np.array(indices, np.int32)
        x = rng.normal(size=fx.get_rows(q[key], indices).shape).astype(np.float32)
        fx.set_rows(q[key], indices, x)
        fx.set_rows(on_gpu[key], gpu(indices), gpu(x), check=check)
        assert_same_qarray(on_gpu, q)


@each_cache
def test_unchecked_indices_out_of_range_write_nothing(name, options, rng):
    q, on_gpu = caches((2, 3, 128), name, options)
    x = rng.normal(size=(2, 4, 128)).astype(np.float32)
    fx.set_rows(q, [1], x[:, 2:3])
    fx.set_rows(on_gpu, gpu(np.array([-1, 3, 1, 2**32])), gpu(x), check=False)
    assert_same_qarray(on_gpu, q)


@pytest.mark.parametrize("name", ["tcq2", "mxfp8"])
def test_a_failure_leaves_the_rows(name):
    q, on_gpu = caches((4, 128), name, {})
    x = np.ones((2, 128), np.float32)
    assert_same_error(fx.set_rows, q, np.array([0, 4]), x)
    x[1, 9] = np.nan
    with pytest.raises(ValueError, match=r"x\[1, 9\] is nan"):
        fx.set_rows(on_gpu, [0, 1], gpu(x))
    assert_same_qarray(on_gpu, q)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, np.float64])
def test_scales_of_another_dtype_in_strided_arrays(dtype, rng):
    data, scale = np.zeros((3, 128), np.int8), np.ones((3, 4), dtype)
    q = fx.QArray(data[:, ::2], "int8", scale=scale[:, ::2])
    on_gpu = fx.QArray(gpu(data)[:, ::2], "int8", scale=gpu(scale)[:, ::2])
    x = rng.normal(size=(2, 64)).astype(np.float32)
    fx.set_rows(q, [2, 0], x)
    fx.set_rows(on_gpu, [2, 0], gpu(x))
    assert_same(fx.dequantize(on_gpu), fx.dequantize(q))


def test_rows_of_the_cache_itself_as_the_source(rng):
    q = fx.quantize(rng.normal(size=(5, 128)).astype(np.float32), "tcq2")
    on_gpu = q.to("cuda")
    fx.set_rows(q, [4, 3, 2, 1, 0], q, alpha=1.5)
    fx.set_rows(on_gpu, [4, 3, 2, 1, 0], on_gpu, alpha=1.5, check=False)
    assert (host(on_gpu.data) == q.data).all()


def test_float64_scales_keep_float32_subnormals():
    x = np.float32([[-1e-40, 3], [1e-45, 5], [-2, 7]])
    scale, bias = np.zeros((2, 3, 1))
    q = fx.QArray(np.zeros(x.shape, np.uint8), "uint8", scale=scale, bias=bias)
    on_gpu = q.to("cuda")
    fx.set_rows(q, [0, 1, 2], x)
    fx.set_rows(on_gpu, [0, 1, 2], gpu(x))
    assert (q.bias == x[:, :1]).all()
    assert_same_qarray(on_gpu, q)


@pytest.mark.parametrize(("name", "options"), [("nvfp4", {}), ("uint8", {"block": 32})])
def test_encoded_rows_are_copied(name, options, rng):
    q = fx.quantize(rng.normal(size=(2, 4, 128)).astype(np.float32), name, **options)
    on_gpu = q.to("cuda")
    fx.set_rows(q, [1, 2], q[:, :2])
    fx.set_rows(on_gpu, gpu(np.array([1, 2])), on_gpu[:, :2], check=False)
    assert_same_qarray(on_gpu, q)


def test_ctrl_c_leaves_the_old_rows_or_the_new():
    old, x = (fx.quantize(np.full((1, 32), value, np.float32), "mxfp4") for value in (1, 48))
    for line in itertools.count():
        q = old.to("cuda")
        if not is_interrupted(line, "write.py", fx.set_rows, q, [0], x.to("cuda")):
            break
        assert np.asarray(q.to("cpu"))[0, 0] in (1, 48)
    assert line > 10


@pytest.mark.parametrize("check", [True, False])
@pytest.mark.parametrize(
    ("leading", "shape"), [((2,), (300,)), ((), (2, 200)), ((1, 2), (3, 1, 4)), ((2, 2), (2, 3))]
)
def test_many_indices_and_those_that_broadcast(leading, shape, check, rng):
    (q, on_gpu), indices = caches((*leading, 50, 32), "q4_0", {}), rng.integers(0, 50, shape, "u2")
    x = rng.normal(size=fx.get_rows(q, indices).shape).astype(np.float32)
    for rows in (x, fx.quantize(-x, "q4_0")):  # encoded in place, and copied
        fx.set_rows(q, indices, rows)
        there = rows.to("cuda") if isinstance(rows, fx.QArray) else gpu(rows)
        fx.set_rows(on_gpu, gpu(indices), there, check=check)
        assert_same_qarray(on_gpu, q)
    assert_same(fx.get_rows(on_gpu, gpu(indices), check=check), fx.get_rows(q, indices))


@each_cache
def test_a_fault_anywhere_leaves_all_rows(name, options):
    (q, on_gpu), x = caches((2, 4, 128), name, options), np.ones((2, 2, 128), np.float32)
    with pytest.raises(IndexError, match=r"indices\[1, 0\] is 4"):
        fx.set_rows(on_gpu, gpu(np.array([[0, 1], [4, 1]])), gpu(x))
    if options or name != "float8_e4m3fn":  # a plain cast takes NaN
        x[0, 0, 77] = np.nan
        with pytest.raises(ValueError, match=r"x\[0, 0, 77\] is nan"):
            fx.set_rows(on_gpu, [3, 3], gpu(x))
    assert_same_qarray(on_gpu, q)


def test_a_caches_own_scales_are_checked():
    codes, x, indices = np.zeros((2, 32), np.uint8), np.ones((1, 32), np.float32), np.array([0])
    assert_same_error(fx.set_rows, fx.QArray(codes, "float8_e4m3fn", scale=np.inf), indices, x)
    scale = np.zeros((2, 2), ml_dtypes.float8_e4m3fn)
    huge = fx.QArray(codes[:, :16], "nvfp4", scale=scale, global_scale=np.float32(2.0**120))
    assert_same_error(fx.set_rows, huge, indices, x)
    wide = np.float32([[3e38, -3e38] * 16])
    assert_same_error(fx.set_rows, fx.zeros((2, 32), "uint8", block=32), indices, wide)
