"""Large products, between PyTorch's own parallel operations."""

import multiprocessing

import pytest

import floatx as fx

torch = pytest.importorskip("torch")
fxt = pytest.importorskip("floatx.torch")


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def case(three_threads):
    q, x = fx.quantize(torch.randn(512, 512), "q8_0"), torch.randn(256, 512)
    expected = fx.linear(x, q, activations="int8", threads=1)
    return fxt.Linear(q, activations="int8"), x, expected


def test_pytorch_keeps_its_threads(case):
    layer, x, expected = case
    for _ in range(3):
        assert torch.equal(layer(x + 0), expected) and torch.get_num_threads() == 3


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_wait_for_its_parents_threads(case):
    layer, x, _ = case
    child = multiprocessing.get_context("fork").Process(target=layer, args=(x + 0,))
    child.start()
    child.join(20)
    child.kill()
    assert child.exitcode == 0
