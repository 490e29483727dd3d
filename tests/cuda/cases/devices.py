"""Moving arrays without floatx's help, and random tensors of every format."""

import os
from contextlib import contextmanager

import cupy
import numpy as np
import pytest

import floatx as fx
import oracles
from floatx._registry.formats import REGISTRY
from support import assert_same_bits

IS_EMULATED = hasattr(cupy, "IS_EMULATED")
IS_SANITIZED = bool(os.environ.get("FLOATX_TEST_SANITIZED"))
if IS_SANITIZED and not IS_EMULATED:  # within a pool, compute-sanitizer would see no overrun
    cupy.cuda.set_allocator(None)

# One for each way of reading.
SOME_FORMATS = ["bfloat16", "float8_e4m3fn", "nvfp4", "q6_k", "rowwise4", "tcq3", "gptq"]


def gpu(array, offset=0):
    """A copy that starts `offset` bytes into its allocation, and ends with it."""
    array = np.asarray(array)
    padded = np.frombuffer(bytes(offset) + array.tobytes(), np.uint8)
    if not array.size:
        return cupy.empty(array.shape, f"u{array.itemsize}").view(array.dtype)
    return cupy.asarray(padded)[offset:].view(array.dtype).reshape(array.shape)


def host(array):
    assert isinstance(array, cupy.ndarray)
    if array.flags.c_contiguous:  # by bytes, as it may be misaligned
        return array.reshape(-1).view(np.uint8).get().view(array.dtype).reshape(array.shape)
    return array.view(f"u{array.itemsize}").get().view(array.dtype)


def assert_same(on_gpu, expected, note=""):
    assert_same_bits(host(on_gpu), expected, note)


def assert_same_qarray(on_gpu, expected):
    assert (on_gpu.shape, on_gpu.block) == (expected.shape, expected.block)
    for name in ("scale", "global_scale", "bias", "data"):
        if (part := getattr(expected, name)) is None:
            assert getattr(on_gpu, name) is None
        else:
            assert_same(getattr(on_gpu, name), part, name)


def assert_same_error(verb, *args, **kwargs):
    """The CPU refuses the call, and the GPU does in the same words."""

    def moved(value):
        if isinstance(value, fx.QArray):
            return value.to("cuda")
        return gpu(value) if isinstance(value, np.ndarray) else value

    with pytest.raises((ValueError, IndexError)) as on_cpu:
        verb(*args, **kwargs)
    with pytest.raises(on_cpu.type) as on_gpu:
        verb(*map(moved, args), **{name: moved(value) for name, value in kwargs.items()})
    assert str(on_gpu.value) == str(on_cpu.value)


def builder(name, rows, cols, rng):
    """As `oracles.Sample.build`. The GGUF oracle is left out, as it needs the `gguf` package."""
    format, cols = REGISTRY[name], oracles.whole_blocks(name, cols)
    if format.family != "gguf":
        return oracles.sample(name, rows, cols, rng).build
    data = rng.integers(0, 256, (rows, format.row_bytes(cols)), np.uint8)
    return lambda place: fx.QArray(place(data), name)


def pair(name, rows, cols, rng, offset=0):
    """One random tensor, on the CPU and on the GPU."""
    build = builder(name, rows, cols, rng)
    return build(np.asarray), build(lambda array: gpu(array, offset))


@contextmanager
def captured():
    """What is done inside is recorded as a CUDA graph, which fails if it synchronises, and run."""
    if IS_SANITIZED:
        pytest.skip("a capture cannot allocate without a pool")
    cupy.cuda.get_current_stream().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        try:
            yield
        finally:
            graph = stream.end_capture()
        graph.launch()
        stream.synchronize()
