"""floatx.torch on CUDA tensors. On the emulator, every CPU tensor passes for one."""

import copy
import pickle
from types import SimpleNamespace

import cupy
import numpy as np
import pytest
from devices import IS_EMULATED, gpu

import floatx as fx

torch = pytest.importorskip("torch")
fxt = pytest.importorskip("floatx.torch")
nn, assert_close = torch.nn, torch.testing.assert_close
SIDE_STREAM = 77


@pytest.fixture
def device(monkeypatch):
    torch.manual_seed(0)
    if not IS_EMULATED:
        if not torch.cuda.is_available():
            pytest.skip("this PyTorch lacks CUDA")
        return "cuda"

    def anywhere(function):
        return lambda *args, device=None, **kwargs: function(*args, **kwargs)

    for name, value in {"is_cuda": True, "is_cpu": False, "get_device": lambda tensor: 0}.items():
        monkeypatch.setattr(torch.Tensor, name, value, raising=False)
    monkeypatch.setattr(torch, "empty", anywhere(torch.empty))
    monkeypatch.setattr(torch.Tensor, "new_empty", anywhere(torch.Tensor.new_empty), raising=False)
    stream = SimpleNamespace(cuda_stream=SIDE_STREAM)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    monkeypatch.setattr(torch.Tensor, "numpy", None, raising=False)
    return "cpu"


def test_a_result_has_the_storage_that_pytorch_allocated(device, monkeypatch):
    """`record_stream` does nothing for any other."""
    x, allocated, empty = torch.randn(4, 64, device=device), [], torch.empty
    monkeypatch.setattr(
        torch, "empty", lambda *a, **k: allocated.append(empty(*a, **k)) or allocated[-1]
    )
    q = fx.quantize(x, "q8_0")
    for result in (q.data, fx.dequantize(q, dtype="bfloat16"), fx.linear(x, q)):
        assert any(result.untyped_storage() is t.untyped_storage() for t in allocated if t.numel())


def test_a_loaded_checkpoint_gives_tensors(device, tmp_path):
    q = fx.quantize(np.random.default_rng(0).random((3, 32), np.float32), "mxfp4")
    fx.save(tmp_path / "w.safetensors", {"w": q, "b": np.float32([1, 2])})
    indices = torch.tensor([2, 0], device=device)
    model = fx.load(tmp_path / "w.safetensors", like=indices)
    loaded, bias = model["w"], model["b"]
    assert (loaded.device, bias.is_cuda, bias.tolist()) == ("cuda:0", True, [1, 2])
    assert fx.get_rows(loaded, indices).tolist() == fx.get_rows(q, [2, 0]).tolist()
    assert isinstance(fx.get_rows(loaded, indices), torch.Tensor)


@pytest.mark.skipif(not IS_EMULATED, reason="a device keeps no log")
def test_only_cupys_weights_order_the_streams(device):
    x, log = torch.ones(1, 32), cupy.cuda.state.log
    for ones, waits in (
        (x, []),
        (gpu(np.ones((1, 32), "f4")), [(SIDE_STREAM, 0), (0, SIDE_STREAM)]),
    ):
        q = fx.quantize(ones, "mxfp8")
        log.clear()
        assert fx.linear(x, q).item() == 32
        assert [entry[1:] for entry in log if entry[0] == "wait"] == waits
        cupy.cuda.Device().synchronize()


def streams_of(function, *args, **kwargs):
    cupy.cuda.state.log.clear()
    function(*args, **kwargs)
    return {entry for entry in cupy.cuda.state.log if entry[0] != "synchronisation"}


@pytest.mark.skipif(not IS_EMULATED, reason="a device keeps no log")
def test_a_cache_stays_in_order_with_pytorchs_stream(device):
    alone = {("launch", SIDE_STREAM)}
    ordered = alone | {("wait", SIDE_STREAM, 0), ("wait", 0, SIDE_STREAM)}
    tokens, query = torch.randn(1, 200, 32), gpu(np.ones((1, 1, 32), "f4"))
    for_torch, for_cupy = (fx.KVCache(1, 32, "q8_0", like=like) for like in (tokens, query))
    for cache in (for_torch, for_cupy):
        cache.append(tokens, tokens, check=False)
    assert streams_of(copy.deepcopy, for_torch) == alone
    assert streams_of(for_cupy.attend, query) == streams_of(for_cupy.crop, 190) == ordered

    unpickled = pickle.loads(pickle.dumps(for_torch))  # its page is in CuPy's pool
    unpickled.append(tokens[:, :70], tokens[:, :70])
    assert streams_of(unpickled.append, tokens, tokens, check=False) == ordered


def test_layers_and_their_gradients(device):
    dense = nn.Sequential(nn.Embedding(9, 64), nn.Linear(64, 32)).to(device)
    model = fxt.quantize_(dense, "q8_0", overrides={"0.weight": "rowwise8"})
    assert model[1].qarray.device == "cuda:0"
    table, matrix = (fx.dequantize(layer.qarray) for layer in model)
    for n_tokens in (3, 40):
        ids = torch.randint(9, (n_tokens,), device=device)
        assert_close(model(ids), table[ids] @ matrix.T + model[1].bias, atol=1e-4, rtol=1e-4)
    x = torch.randn(2, 64, device=device, requires_grad=True)
    model[1](x).sum().backward()
    assert_close(x.grad[0], matrix.sum(0), atol=1e-4, rtol=1e-4)

    ids, offsets = ids[:4], torch.arange(0, 5, 2, device=device)
    sums = table[ids].view(2, 2, 64).sum(1)
    assert_close(fxt.EmbeddingBag(model[0].qarray, mode="sum")(ids, offsets[:2]), sums)
    assert_close(fxt.Tables([model[0].qarray, table])(ids, offsets), sums.view(1, -1))


def test_a_packed_model_generates_with_a_packed_cache(device):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=32,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
    )
    model = fxt.quantize_(transformers.LlamaForCausalLM(config).to(device).eval(), "q8_0")
    ids = torch.randint(32, (2, 170), device=device)
    mask = (torch.arange(170, device=device) >= torch.tensor([[0], [9]], device=device)).long()
    options = {"attention_mask": mask, "max_new_tokens": 3, "num_beams": 2, "pad_token_id": 0}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    expected = model.generate(ids, **options).logits
    actual = model.generate(ids, past_key_values=fxt.Cache(model, "q8_0"), **options).logits
    assert_close(actual, expected, atol=2e-3, rtol=0)
