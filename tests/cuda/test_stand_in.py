"""Holds floatx and the emulator's stand-in against the real CuPy, as far as it goes without a GPU.

CuPy's arrays need no driver until they compute, so here they stand on host memory.
"""

import contextlib
import importlib.util
import inspect
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import floatx as fx
from oracles import sample, whole_blocks

cupy = pytest.importorskip("cupy", reason="CuPy is not installed (it needs no GPU here)")

from floatx.cuda import exchange, launch, namespace  # noqa: E402

E4M3 = np.dtype(ml_dtypes.float8_e4m3fn)


@pytest.fixture(scope="module")
def stand_in():
    path = Path(__file__).parent / "emulator" / "cupy" / "__init__.py"
    spec = importlib.util.spec_from_file_location("stand_in", path)
    sys.modules["stand_in"] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def real(array):
    return exchange.view_of(array.ctypes.data, array.shape, array.strides, array.dtype, 0, array)


def functions(owner):
    for name, value in vars(owner).items():
        is_own = getattr(value, "__module__", "").startswith("stand_in")
        if name[0] != "_" and (is_own or inspect.isclass(owner)):
            yield name, value


def test_the_stand_in_invents_nothing(stand_in):
    helpers = {"computed", "wrapped", "require_known_dtype", "synchronising", "enqueue"}
    pairs = [(stand_in, cupy), (stand_in.cuda, cupy.cuda)]
    for ours, theirs in pairs:
        for name, value in functions(ours):
            if inspect.isclass(value):
                pairs.append((value, getattr(theirs, name)))
            elif name not in helpers:
                original = getattr(theirs, name)
                if inspect.isfunction(original) and inspect.ismodule(ours):
                    taken = list(inspect.signature(original).parameters)
                    given = list(inspect.signature(value).parameters)
                    assert [parameter for parameter in taken if parameter in given] == given


def test_views_are_those_of_the_stand_in(stand_in):
    def described(array):
        strides = [s for s, size in zip(array.strides, array.shape, strict=True) if size > 1]
        return array.shape, strides, array.dtype, array.data.ptr, array.flags.c_contiguous

    host = np.zeros((4, 6, 8), np.float32)
    for view in (
        lambda a: a[::-2, 1:5, 3],
        lambda a: a[2:3, :, ::-1].squeeze(0).T,
        lambda a: a[1, 2, 3][..., None].view("u2"),
        lambda a: a[..., ::2][..., None].view("u1"),
        lambda a: a.view(E4M3)[1:, ::2].reshape(3, 3, 2, 16),
        lambda a: a.view(E4M3).ravel()[1:-3].view(ml_dtypes.bfloat16),
    ):
        assert described(view(real(host))) == described(view(stand_in.wrapped(host)))


def test_both_refuse_the_same(stand_in):
    host = np.zeros(4, np.uint8)
    for library, array in ((cupy, real(host)), (stand_in, stand_in.wrapped(host))):
        with pytest.raises(ValueError, match="Unsupported dtype"):
            library.empty(4, E4M3)
        with pytest.raises(TypeError, match="Implicit conversion"):
            np.asarray(array)
        assert not hasattr(array.flags, "writeable")
        assert not np.iterable(array[0])


def test_foreign_memory():
    host = np.zeros((4, 8), np.uint8)
    assert namespace.may_share_memory(real(host[::-1]), real(host[3]))
    assert not namespace.may_share_memory(real(host[:3]), real(host[3]))
    locked = exchange.view_of(host.ctypes.data, (4, 8), None, E4M3, 0, host, read_only=True)
    assert exchange.is_writable(real(host))
    assert not exchange.is_writable(locked[1:].view(np.uint8))
    assert exchange.view_of(0, (0, 8), (8, 1), E4M3, 0, None)[:, 2:].shape == (0, 6)


def test_cublas_has_the_arguments_and_constants_of_the_stand_in(stand_in):
    """Importing the real bindings would need cuBLAS itself, but their file has the signature."""
    ours = stand_in.cuda.cublas
    binary = Path(importlib.util.find_spec("cupy_backends.cuda.libs.cublas").origin).read_bytes()
    declared = re.search(rb"gemmEx\((intptr_t handle.*?)\)", binary)[1].decode().split(", ")
    assert [pair.split()[1] for pair in declared] == list(inspect.signature(ours.gemmEx).parameters)
    runtime = cupy.cuda.runtime
    kinds = (runtime.CUDA_R_32F, runtime.CUDA_R_16BF)
    assert kinds == tuple(namespace._CUBLAS_TYPES.values()) == tuple(ours._DTYPES)


@pytest.fixture
def launches(monkeypatch):
    """The verbs run on real CuPy arrays, up to the point where CuPy would call the driver."""
    names = []

    def kernel(name, **constants):
        def call(grid, block, arguments):
            function = cupy.cuda.function.Function.__new__(cupy.cuda.function.Function)
            # CuPy converts the arguments first. One that it cannot pass is a TypeError.
            with pytest.raises(RuntimeError, match="(?i)cuda"):
                function(grid, block, arguments, stream=SimpleNamespace(ptr=0))
            names.append(name)

        return call

    monkeypatch.setattr(launch, "_kernel", kernel)
    monkeypatch.setattr(exchange, "running_on", lambda *_, **__: contextlib.nullcontext())
    with cupy.cuda.using_allocator(lambda size: real(np.empty(size, np.uint8)).data):
        yield names


@pytest.mark.parametrize("name", ["bfloat16", "mxfp4", "iq4_ks", "rowwise8", "bnb8"])
def test_verbs_take_real_cupy_arrays(name, launches, rng):
    cols = whole_blocks(name, 256)
    q, x = sample(name, 6, cols, rng).build(real), real(np.ones((2, cols), np.float32))
    decoded = fx.dequantize(q[3:], dtype="bfloat16")
    assert (type(decoded), decoded.shape, decoded.dtype.name) == (
        cupy.ndarray,
        (3, cols),
        "bfloat16",
    )
    assert fx.dequantize(q[1:3], out=x) is x
    assert fx.linear(x, q, activations="int8").shape == (2, 6)
    assert fx.quantize(q, "rowwise4", check=False).device == "cuda:0"
    assert launches == ["decode", "decode", "lay_out_activations", "linear", "encode_rowwise"]


def test_a_cache_takes_real_cupy_arrays(launches):
    x, indices = real(np.ones((2, 3, 128), np.float16)), real(np.arange(3, dtype=np.int32))
    q = fx.QArray(real(np.zeros((2, 9, 72), np.uint8)), "q4_0")
    fx.set_rows(q, indices, x, check=False)
    assert fx.get_rows(q, indices, check=False).shape == fx.attention(x, q, q).shape
    assert launches == [
        "encode_gguf",
        "find_rows",
        "decode",
        "score_tokens",
        "weigh_tokens",
        "join_tiles",
    ]
