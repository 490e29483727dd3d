"""The packed layers, against PyTorch's on the decoded weights."""

import copy
import gc
import io
import pickle
import weakref
from pathlib import Path

import numpy as np
import pytest

import floatx as fx
from oracles import sample
from support import assert_same_bits

torch = pytest.importorskip("torch")
fxt = pytest.importorskip("floatx.torch")
nn, F, assert_close = torch.nn, torch.nn.functional, torch.testing.assert_close

DATA = Path(__file__).parents[1] / "data"
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def packed(format="q4_0", shape=(48, 64), **options):
    return fx.quantize(torch.randn(shape) / 8, format, **options)


def assert_near(actual, expected, tolerance):
    assert actual.shape == expected.shape
    assert (actual.float() - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize("name", fx.formats())
def test_every_format_survives_every_way_of_copying(name, rng):
    case = sample(name, 32, 256, rng)
    layer = fxt.Embedding(case.q)
    file = io.BytesIO()
    torch.save(layer.state_dict(), file)
    file.seek(0)
    blank = copy.deepcopy(layer).to("meta").to_empty(device="cpu")
    blank.load_state_dict(torch.load(file))
    cast = copy.deepcopy(layer).half().type(torch.bfloat16).float()
    for twin in (layer, blank, cast, pickle.loads(pickle.dumps(layer)), layer.share_memory()):
        assert_same_bits(twin(torch.arange(32)).numpy(), case.expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("n_rows", [0, 1, 70])
@pytest.mark.parametrize(
    ("format", "activations"), [("q4_0", "float32"), ("q8_0", "int8"), ("mxfp8", "int8")]
)
def test_linear_and_its_gradients(format, activations, n_rows, dtype):
    q, bias = packed(format), torch.randn(48).to(dtype)
    layer = fxt.Linear(q, bias, activations=activations)
    x = torch.randn(64, n_rows, 2).to(dtype).permute(2, 1, 0).requires_grad_()
    grad = torch.randn(2, n_rows, 48).to(dtype)
    y = layer(x)
    y.backward(grad)
    with torch.no_grad():
        assert torch.equal(layer(x), y) and y.dtype == dtype

    x32, bias32 = (t.detach().float().requires_grad_() for t in (x, bias))
    expected = F.linear(x32, fx.dequantize(q), bias32)
    expected.backward(grad.float())
    tolerance = 1e-6 if dtype == torch.float32 else 6e-3
    assert_near(y, expected, 0.012 if activations == "int8" else tolerance)
    assert_near(x.grad, x32.grad, tolerance)
    assert_near(layer.bias.grad, bias32.grad, tolerance)


def test_several_panels(monkeypatch):
    monkeypatch.setattr("floatx.torch._products._PANEL_VALUES", 1)
    q = packed("float8_e4m3fn", (300, 64), block=(96, 32))
    x, weight = torch.randn(70, 64, requires_grad=True), fx.dequantize(q)
    y = fxt.Linear(q)(x)
    assert_close(y, x @ weight.T)
    assert_close(torch.autograd.grad(y, x, y)[0], y @ weight)


def test_the_backward_pass_keeps_only_the_packed_weights():
    layer, kept = fxt.Linear(q := packed()), []
    with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: None):
        layer(torch.randn(70, 64, requires_grad=True))
    assert sum(tensor.nbytes for tensor in kept) == q.nbytes


def test_other_derivatives_are_right_or_refused():
    layer, x = fxt.Linear(packed()), torch.randn(3, 64, requires_grad=True)
    weight = layer.weight.clone()
    (slope,) = torch.autograd.grad(layer(x).square().sum(), x, create_graph=True)
    assert_close(torch.autograd.grad(slope.sum(), x)[0][0], 2 * (weight.T @ weight).sum(0))
    forward_ad = torch.autograd.forward_ad
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        layer(forward_ad.make_dual(x, torch.ones(3, 64)))


@pytest.mark.parametrize("n_rows", [1, 70])
def test_autocast_changes_nothing(n_rows):
    layer, x = fxt.Linear(packed()), torch.randn(n_rows, 64)
    with torch.autocast("cpu"):
        y = layer(x)
    assert torch.equal(y, layer(x))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("has_last", [False, True])
def test_embedding_bag(mode, has_last):
    q, options = packed("rowwise4"), dict(mode=mode, padding_idx=-1, include_last_offset=has_last)
    ours = fxt.EmbeddingBag(q, **options)
    theirs = nn.EmbeddingBag.from_pretrained(fx.dequantize(q), **options)
    indices, offsets = torch.tensor([3, 47, 5, 5, 9, 0]), torch.tensor([0, 2, 2, 6])
    assert_close(ours(indices, offsets), theirs(indices, offsets))
    assert_close(ours(indices.view(2, 3)), theirs(indices.view(2, 3)))
    if mode == "sum":
        weights = torch.randn(6, requires_grad=True)
        y, expected = (layer(indices, offsets, weights) for layer in (ours, theirs))
        assert_close(y, expected)
        assert_close(ours(indices, offsets, weights.detach()), expected)
        assert_close(*(torch.autograd.grad(out.square().sum(), weights) for out in (y, expected)))
    assert ours.bfloat16()(indices, offsets).dtype == torch.bfloat16


def test_a_layer_follows_its_buffers():
    layer, other, x = fxt.Linear(packed()), fxt.Linear(packed()), torch.randn(64)
    before, state = layer(x), copy.deepcopy(layer.state_dict())
    assert torch.equal(torch.func.functional_call(layer, other.state_dict(), x), other(x))
    assert torch.equal(layer(x), before)
    layer.load_state_dict(other.state_dict())
    assert torch.equal(layer(x), other(x))
    layer.load_state_dict(state, assign=True)
    assert torch.equal(layer(x), before)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_loading_renews_what_is_derived_from_a_part(mode):
    weights = fx.load(DATA / "checkpoints/gptq-v1-actorder/input")
    with mode():
        a, b = (fxt.Linear(weights[f"model.layers.0.mlp.{n}_proj.weight"]) for n in ("up", "gate"))
        b.packed.groups.copy_(b.packed.groups.flip(0))
        x = torch.randn(64)
        a(x)
        a.load_state_dict(b.state_dict())
        assert torch.equal(a(x), b(x))


def test_the_state_of_another_format_of_the_same_size_is_refused():
    layer = fxt.Linear(packed("q4_0"))
    before = layer.weight.clone()
    with pytest.raises(RuntimeError, match='packed.data is .*"iq4_nl".*, not .*"q4_0"'):
        layer.load_state_dict(fxt.Linear(packed("iq4_nl")).state_dict())
    assert torch.equal(layer.weight, before)


def test_a_state_that_is_partial_or_cast_is_refused():
    layer = fxt.Linear(packed("int8", block=32))
    before, state = layer.weight.clone(), fxt.Linear(packed("int8", block=32)).state_dict()
    for key in state:
        with pytest.raises(RuntimeError, match=f"{key} is missing"):
            layer.load_state_dict({k: v for k, v in state.items() if k != key}, strict=False)
        with pytest.raises(RuntimeError, match=f"{key} is torch.float16"):
            layer.load_state_dict(state | {key: state[key].half()})
    layer.load_state_dict({}, strict=False)
    assert torch.equal(layer.weight, before)


def test_a_state_can_be_assigned_to_a_layer_on_the_meta_device():
    layer = fxt.Linear(packed())
    blank = copy.deepcopy(layer).to("meta")
    blank.load_state_dict(layer.state_dict(), assign=True)
    assert blank.weight.is_cpu and torch.equal(blank.weight, layer.weight)


def test_the_weight_leaves_pytorch_decoded():
    weight, dense = fxt.Linear(q := packed()).weight.detach().cpu(), np.asarray(q)
    for values in (weight.numpy(), np.asarray(weight), weight.tolist(), copy.deepcopy(weight)):
        assert np.array_equal(values, dense)


def test_a_layer_that_is_dropped_frees_its_weights():
    data = packed().data.numpy().copy()
    layer, alive = fxt.Linear(fx.QArray(data, "q4_0")), weakref.ref(data)
    layer(torch.randn(64))
    del data, layer
    gc.collect()
    assert alive() is None


def test_the_weight_can_be_read_and_not_written():
    layer = fxt.Linear(q := packed()).bfloat16()
    weight, dense = layer.weight, fx.dequantize(q, dtype="bfloat16")
    assert (weight.shape, weight.dtype, weight.requires_grad) == ((48, 64), torch.bfloat16, False)
    assert torch.equal(weight.data.T, dense.T) and torch.equal(weight[3], dense[3])
    for write in (
        lambda: weight.data.add_(1),
        lambda: weight.__setitem__(0, 1),
        lambda: torch.add(dense, 1, out=weight),
        lambda: setattr(weight, "data", dense),
        lambda: setattr(layer, "weight", nn.Parameter(dense)),
        lambda: nn.init.zeros_(weight),
    ):
        with pytest.raises(TypeError, match="cannot be changed"):
            write()


def test_bad_arguments():
    q = packed()
    for error, message, call in [
        (TypeError, "must be a QArray", lambda: fxt.Linear(torch.ones(2, 2))),
        (ValueError, "must be a matrix", lambda: fxt.Embedding(q[0])),
        (ValueError, "bias has shape", lambda: fxt.Linear(q, np.ones(3, np.float32))),
        (ValueError, "activations must", lambda: fxt.Linear(q, activations="int4")),
        (ValueError, "mode must", lambda: fxt.EmbeddingBag(q, mode="min")),
        (TypeError, "x must be float32", lambda: fxt.Linear(q)(torch.ones(64).double())),
        (ValueError, "x has shape", lambda: fxt.Linear(q)(torch.ones(32))),
        (ValueError, "x has shape", lambda: fxt.Linear(q)(torch.ones(128, 32))),
        (IndexError, "48", lambda: fxt.Embedding(q)(torch.tensor([48]))),
    ]:
        with pytest.raises(error, match=message):
            call()
