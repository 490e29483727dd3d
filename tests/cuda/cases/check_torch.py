"""PyTorch's CUDA tensors. Only a device can run these."""

import pytest
from devices import IS_EMULATED

import floatx as fx

if IS_EMULATED:
    pytest.skip("PyTorch cannot use the emulator", allow_module_level=True)
torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="this PyTorch lacks CUDA")


def values(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def test_tensors_go_in_without_a_copy_and_come_out_in_kind():
    codes, scale = values(6, 256).to(torch.float8_e4m3fn), values(6, 2)
    on_gpu = codes.cuda()
    q = fx.QArray(on_gpu, scale=scale.cuda())
    assert q.data.data_ptr() == on_gpu.data_ptr()
    result = fx.dequantize(q, dtype=torch.bfloat16)
    assert (result.device, result.dtype) == (on_gpu.device, torch.bfloat16)
    assert torch.equal(result.cpu(), fx.dequantize(codes, scale=scale, dtype="bfloat16"))
    assert torch.equal(fx.dequantize(q.to("cpu"), dtype="bfloat16"), result.cpu())


def test_verbs_follow_the_current_stream():
    x = values(64, 256)
    expected, source = fx.dequantize(fx.quantize(x, "tcq3")), x.cuda()
    late = torch.zeros_like(source)
    fx.dequantize(fx.quantize(late, "tcq3", check=False))  # compiles
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        late.copy_(source)
        q = fx.quantize(late, "tcq3", check=False)
        result, moved = fx.dequantize(q), q.to("cpu")
        assert torch.equal(result.cpu(), expected)
    assert torch.equal(fx.dequantize(moved), expected)


def test_a_graph_replays_with_new_inputs():
    x, indices = torch.zeros(2, 128, device="cuda"), torch.tensor([0, 1], device="cuda")
    cache = fx.zeros((8, 128), "tcq2", like=x)

    def step():
        fx.set_rows(cache, indices, x, check=False)
        return fx.get_rows(cache, indices, check=False)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        rows = step()
    x.copy_(values(2, 128))
    indices.add_(5)
    graph.replay()
    expected = fx.dequantize(fx.quantize(values(2, 128), "tcq2"))
    assert torch.equal(rows.cpu(), expected)
    assert torch.equal(fx.dequantize(cache[5:7]).cpu(), expected)
