"""How often each verb launches and synchronises, and which streams wait: the emulator logs it."""

import sys
from collections import Counter
from types import SimpleNamespace

import cupy
import ml_dtypes
import numpy as np
import pytest
from check_linear import tamed, weights
from check_set_rows import caches, each_cache
from devices import IS_EMULATED, gpu

import floatx as fx
from floatx.cuda import exchange
from oracles import sample

pytestmark = pytest.mark.skipif(not IS_EMULATED, reason="a device keeps no log")


def logged(function, *args, **kwargs):
    function(*args, **kwargs)  # the first call may upload a codebook, or make a place for faults
    cupy.cuda.state.log.clear()
    function(*args, **kwargs)
    return cupy.cuda.state.log


def cost(function, *args, **kwargs):
    """The launches and the synchronisations."""
    counts = Counter(kind for kind, *_ in logged(function, *args, **kwargs))
    return counts["launch"], counts["synchronisation"]


def ones(*shape):
    return gpu(np.ones(shape, ml_dtypes.bfloat16))


@pytest.mark.parametrize("name", ["q4_k", "nvfp4", "tcq3", "gptq"])
@pytest.mark.parametrize(("n_rows", "activations"), [(1, "float32"), (16, "int8")])
def test_linear_with_a_bias_and_a_narrow_result(name, n_rows, activations, rng):
    q = weights(name, 256, rng).to("cuda")
    if name == "gptq":  # in activation order
        q = fx.repack(
            sample(name, 8, 256, rng, group_size=32, shuffled=True).build(tamed).to("cuda")
        )
    x, bias = ones(n_rows, 256), ones(len(q))
    assert cost(fx.linear, x, q, bias, activations=activations, dtype="bfloat16") == (2, 0)


def test_a_batch_takes_one_panel():
    q = fx.quantize(ones(64, 256), "q4_0")
    assert cost(fx.linear, ones(40, 256), q, activations="int8") == (2, 0)


def test_experts():
    q, chosen = fx.quantize(ones(4, 8, 32), "q4_0"), gpu(np.array([[0, 3], [3, 1]]))
    arguments = (fx.linear, ones(2, 32), q, ones(4, 8))
    assert cost(*arguments, experts=chosen, dtype="float16", check=False) == (2, 0)
    assert cost(*arguments, experts=chosen, dtype="float16") == (3, 1)


@each_cache
@pytest.mark.parametrize("indices", [[5], [[1, 2], [3, 3]]])
def test_set_rows_and_get_rows(name, options, indices):
    (_, q), indices = caches((2, 9, 128), name, options), gpu(np.int32(indices))
    x = ones(2, indices.shape[-1], 128)
    assert cost(fx.set_rows, q, indices, x, check=False) == (1, 0)
    assert cost(fx.set_rows, q, indices, x) == (2, 1)
    assert cost(fx.get_rows, q, indices, check=False) == (2, 0)
    assert cost(fx.get_rows, q, indices) == (2, 1)


def test_bags():
    table, indices = fx.quantize(ones(4, 16), "rowwise4"), gpu(np.arange(3))
    assert cost(fx.embedding_bag, table, indices, indices, check=False) == (1, 0)
    assert cost(fx.embedding_bag, table, indices, indices) == (2, 1)
    assert cost(fx.Tables([table, table]), indices[:2], indices) == (4, 1)


@pytest.mark.parametrize("name", ["mxfp4", "q8_0", "rowwise8", "tcq2"])
def test_quantize(name):
    assert cost(fx.quantize, ones(2, 128), name) == (1, 1)


def test_a_step_of_a_cache():
    token = ones(1, 1, 32)
    cache = fx.KVCache(1, 32, "q4_0", like=token)
    cache.append(ones(1, 1200, 32), ones(1, 1200, 32))
    assert cost(cache.append, token, token) == (2, 1)
    assert cost(cache.attend, token, dtype="bfloat16") == (5, 0)


def test_an_upload_pins_no_memory():
    q = fx.QArray(np.ones((9, 32), np.uint8), "uint8")
    assert {kind for kind, *_ in logged(q.to, "cuda")} == {"launch", "synchronisation"}


@pytest.mark.parametrize("has_cupys", [False, True])
def test_cupys_memory_is_not_reused_under_pytorchs_stream(has_cupys, monkeypatch):
    cuda = SimpleNamespace(current_stream=lambda device: SimpleNamespace(cuda_stream=77))
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))

    def work():
        with exchange.running_on(0, True, has_cupys):
            cupy.cuda.enqueue()

    ordered = [("wait", 77, 0), ("launch", 77), ("wait", 0, 77)]
    assert logged(work) == (ordered if has_cupys else ordered[1:2])
