"""What compilers and tracers make of the packed layers."""

import io

import pytest

import floatx as fx

torch = pytest.importorskip("torch")
fxt = pytest.importorskip("floatx.torch")
nn, assert_close = torch.nn, torch.testing.assert_close


def operands(shape):
    from floatx.torch._parts import taken_apart

    q = fx.quantize(torch.randn(shape) / 8, "nvfp4")
    parts, description = taken_apart(q)
    return fx.dequantize(q), (list(parts.values()), description)


def test_opcheck():
    (_, matrix), (_, stack), ops = operands((48, 64)), operands((3, 48, 64)), torch.ops.floatx
    x, indices = torch.randn(2, 64, requires_grad=True), torch.tensor([[0, 2], [2, 1]])
    bias, biases = (torch.randn(shape, requires_grad=True) for shape in ((48,), (3, 48)))
    for operator, *arguments in [
        (ops.linear, x, *matrix, bias, None, False, "int8"),
        (ops.linear, x, *stack, biases, indices, False, "float32"),
        (ops.embedding, indices, *matrix, torch.bfloat16),
        (ops.embedding_bag, indices[0], *matrix, torch.tensor([0, 2]), None, "sum", None, True),
    ]:
        assert set(torch.library.opcheck(operator, tuple(arguments)).values()) == {"SUCCESS"}


@pytest.mark.parametrize("n_tokens", [2, 100])
@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
def test_experts_and_their_gradients(transposed, is_shared, n_tokens):
    weights, stack = operands((3, 48, 64))
    weights, experts = weights if transposed else weights.mT, torch.randint(3, (n_tokens, 2))
    x = torch.randn(n_tokens, 1 if is_shared else 2, weights.shape[1], requires_grad=True)
    bias = torch.randn(3, weights.shape[2], requires_grad=True)
    y = torch.ops.floatx.linear(x.squeeze(1), *stack, bias, experts, transposed, "float32")
    expected = (x.unsqueeze(-2) @ weights[experts]).squeeze(-2) + bias[experts]
    assert_close(y, expected)
    grad = torch.randn_like(y)
    assert_close(*(torch.autograd.grad(out, (x, bias), grad) for out in (y, expected)))


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.bags = nn.Embedding(16, 64), nn.EmbeddingBag(16, 64)
        self.inner, self.head = nn.Linear(64, 64), nn.Linear(64, 16)
        self.head.weight = self.table.weight

    def forward(self, ids):
        x = self.table(ids) + self.bags(ids).unsqueeze(1)
        return self.head(self.inner(x.to(self.inner.weight.dtype)).relu())


@pytest.fixture
def network():
    return fxt.quantize_(Network(), "nvfp4")


def test_compile_whole(network):
    compiled = torch.compile(network, fullgraph=True, dynamic=True, backend="aot_eager")
    for ids in (torch.randint(16, (2, 3)), torch.randint(16, (9, 8))):
        outputs = [model(ids) for model in (compiled, network)]
        assert_close(*outputs)
        assert_close(*(torch.autograd.grad(y.square().sum(), network.inner.bias) for y in outputs))


def test_export_and_save(network):
    batch, file = {"ids": {0: torch.export.Dim("batch")}}, io.BytesIO()
    program = torch.export.export(network, (torch.randint(16, (2, 3)),), dynamic_shapes=batch)
    torch.export.save(program, file)
    ids = torch.randint(16, (40, 3))
    assert_close(torch.export.load(file).module()(ids), network(ids))


def test_tracers_of_real_tensors_see_the_product(network):
    from torch.fx.experimental.proxy_tensor import make_fx

    x, other = torch.randn(2, 3, 64)
    with torch.no_grad():
        assert_close(make_fx(network.inner)(x)(other), network.inner(other))
    assert network.to("meta")(torch.zeros(2, 3, dtype=int, device="meta")).shape == (2, 3, 16)
