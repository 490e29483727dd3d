"""Kinds of array, devices and streams."""

import pickle
import sys
from types import SimpleNamespace

import cupy
import ml_dtypes
import numpy as np
import pytest
from devices import (
    IS_EMULATED,
    SOME_FORMATS,
    assert_same,
    assert_same_qarray,
    captured,
    gpu,
    host,
    pair,
)

import floatx as fx
from floatx.cuda import exchange

CODES = np.arange(96, dtype=np.uint8).reshape(3, 32)
VALUES = fx.dequantize(CODES, "float8_e4m3fn")


class Foreign:
    """An array of some other library, which offers nothing but DLPack."""

    def __init__(self, array):
        self.array, self.shape, self.streams = array, array.shape, []

    def __setitem__(self, key, value):
        raise AssertionError("floatx writes through DLPack")

    def __dlpack_device__(self):
        return 2, self.array.device.id

    def __dlpack__(self, *, stream, max_version):
        self.streams.append(stream)
        if IS_EMULATED:
            return self.array._host.__dlpack__(max_version=max_version)
        return self.array.__dlpack__(stream=stream, max_version=max_version)


def test_dlpack_shares_memory_and_names_the_stream():
    codes, out = Foreign(gpu(CODES)[::2, 4:]), Foreign(gpu(np.zeros((2, 28), np.float32)))
    q = fx.QArray(codes, "float8_e4m3fn")
    assert q.data.data.ptr == codes.array.data.ptr
    with cupy.cuda.Stream() as stream:
        assert fx.dequantize(q, out=out) is out
        stream.synchronize()
    assert_same(out.array, VALUES[::2, 4:])
    assert (set(codes.streams), set(out.streams)) == ({1}, {stream.ptr})


@pytest.mark.skipif(not IS_EMULATED, reason="CuPy exports nothing as read-only")
def test_read_only_memory_is_not_written():
    out = Foreign(gpu(VALUES))
    out.array._host.flags.writeable = False
    with pytest.raises(ValueError, match="out is read-only"):
        fx.dequantize(gpu(CODES), "uint8", out=out)


def test_fp8_arrays_in_any_order():
    fp8 = CODES.view(ml_dtypes.float8_e4m3fn)
    assert_same(fx.dequantize(gpu(fp8).T), VALUES.T)
    assert_same(fx.dequantize(gpu(fp8)[1, 2]), VALUES[1, 2, ...])
    q = fx.QArray(CODES, "uint8", scale=fp8[:2, :2], block=(2, 16))
    assert_same(fx.dequantize(q.to("cuda")[::-1]), fx.dequantize(q[::-1]))


def test_out_that_is_strided_or_overlaps_the_input():
    out = gpu(np.zeros((32, 3), np.float32))
    fx.dequantize(gpu(CODES), "float8_e4m3fn", out=out.T)
    assert_same(out, VALUES.T)

    codes = np.resize(CODES, 4 * 3000)
    memory = gpu(codes)
    fx.dequantize(Foreign(memory[-3000:]), "uint8", out=memory.view(np.float32))
    assert_same(memory.view(np.float32), codes[-3000:].astype(np.float32))


def test_host_and_device_arrays_do_not_mix():
    q, on_gpu, x = fx.QArray(CODES, "uint8"), fx.QArray(gpu(CODES), "uint8"), VALUES
    calls = {
        "scale is on cpu": lambda: fx.QArray(gpu(CODES), "uint8", scale=x[:, 0]),
        "scale is on cuda": lambda: fx.QArray(CODES, "uint8", scale=gpu(x[:, 0])),
        "out is on cpu": lambda: fx.dequantize(on_gpu, out=x.copy()),
        "out is on cuda": lambda: fx.dequantize(q, out=gpu(x)),
        "indices is on cpu": lambda: fx.get_rows(on_gpu, np.array([0])),
        "indices is on cuda": lambda: fx.embedding_bag(q, gpu(np.array([[0]]))),
        "weights is on cpu": lambda: fx.embedding_bag(on_gpu, [[0]], weights=x[:1, :1]),
        "x is on cpu": lambda: fx.set_rows(on_gpu, [0, 1, 2], x),
        "x is on cuda": lambda: fx.linear(gpu(x), q),
        "bias is on cpu": lambda: fx.linear(gpu(x), on_gpu, x[:, 0]),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=f"{message}.*does not move arrays"):
            call()
    with pytest.raises(TypeError, match="on a GPU"):
        np.asarray(on_gpu)


def test_save_refuses_arrays_on_a_gpu(tmp_path):
    for tensor in (gpu(VALUES), fx.QArray(gpu(CODES), "uint8")):
        with pytest.raises((TypeError, ValueError), match="GPU|cuda"):
            fx.save(tmp_path / "model.safetensors", {"w": tensor})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", SOME_FORMATS)
def test_moving_and_pickling(name, rng):
    q = pair(name, 6, 256, rng)[0][::-2]
    on_gpu, expected = q.to("cuda"), fx.dequantize(q)
    assert (q.device, on_gpu.device) == ("cpu", "cuda:0")
    assert on_gpu.to("cuda:0") is on_gpu
    assert_same(fx.dequantize(pickle.loads(pickle.dumps(on_gpu))), expected)
    np.testing.assert_array_equal(fx.dequantize(on_gpu.to("cpu")), expected)
    with pytest.raises(ValueError, match="device must be"):
        q.to("gpu")


def test_moving_waits_for_every_stream():
    x, stream = gpu(VALUES), cupy.cuda.Stream(non_blocking=True)
    with stream:
        number = fx.QArray(np.array(2.5, np.float32), "float32").to("cuda")
    assert host(number.data) == 2.5
    with stream:
        q = fx.quantize(x, "float8_e4m3fn", check=False)
    np.testing.assert_array_equal(q.to("cpu").data, CODES)


def test_pytorchs_stream_is_only_borrowed(monkeypatch):
    default, ours, theirs = cupy.cuda.get_current_stream(), cupy.cuda.Stream(), cupy.cuda.Stream()
    cuda = SimpleNamespace(current_stream=lambda device: SimpleNamespace(cuda_stream=theirs.ptr))
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))
    ours.use()
    try:
        with exchange.running_on(0, for_torch=True):
            assert cupy.cuda.get_current_stream().ptr == theirs.ptr
        assert cupy.cuda.get_current_stream() is ours
    finally:
        default.use()


@pytest.mark.skipif(cupy.cuda.runtime.getDeviceCount() < 2, reason="there is only one GPU")
def test_verbs_run_on_the_device_of_their_arrays():
    with cupy.cuda.Device(1):
        x = gpu(np.tile(VALUES, 4))
    for name in ("mxfp8", "tcq2"):
        q = fx.quantize(x, name)
        fx.set_rows(q, [0], x[1:2])
        results = [fx.get_rows(q, [1]), fx.linear(x, q), fx.embedding_bag(q, [[0, 1]])]
        assert [result.device.id for result in results] == [1, 1, 1]
    assert cupy.cuda.Device().id == 0
    with pytest.raises(ValueError, match="indices is on cuda:0, but goes with an array on cuda:1"):
        fx.get_rows(q, gpu(np.array([0])))
    assert q.to("cuda:0").device == "cuda:0"


@pytest.mark.parametrize("name", ["tcq3", "nvfp4", "rowwise8", "uint8"])
def test_unchecked_verbs_can_be_captured_in_a_graph(name, rng):
    x, indices = gpu(rng.normal(size=(2, 128)).astype(np.float32)), gpu(np.array([3, 1]))
    options = {"block": 32} if name == "uint8" else {}
    lengths = gpu(np.array([1, 1]))

    def step(cache):
        fx.set_rows(cache, indices, x, check=False)
        return [
            fx.dequantize(fx.quantize(x, name, check=False, **options)),
            fx.dequantize(x, "float32", dtype="float16"),
            fx.get_rows(cache, indices, check=False),
            fx.embedding_bag(cache, indices, lengths=lengths, check=False),
            fx.linear(x, cache),
        ]

    first, second = (fx.zeros((4, 128), name, like=x, **options) for _ in range(2))
    expected = [host(result) for result in step(first)]
    with captured():
        results = step(second)
    for result, wanted in zip(results, expected, strict=True):
        assert_same(result, wanted)
    assert_same_qarray(second, first.to("cpu"))
