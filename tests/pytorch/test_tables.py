"""The layer of many tables."""

import copy
import io

import pytest

import floatx as fx

torch = pytest.importorskip("torch")
fxt = pytest.importorskip("floatx.torch")
assert_close = torch.testing.assert_close

BAGS = torch.tensor([3, 0, 1, 0, 1, 2, 7]), torch.tensor([0, 1, 3, 5, 6, 6, 7])


def made():
    """A layer, and its result by PyTorch's bags."""
    x = torch.randn(3, 8, 32)
    tables = [fx.quantize(x[0], "fbgemm4"), x[1, :, :5].half(), fx.quantize(x[2], "nvfp4")]
    remap = torch.tensor([torch.randint(8, ()), -1, 2])
    dense = [fx.dequantize(tables[0]), tables[1].float(), fx.dequantize(tables[2])]
    dense[1] = dense[1][remap] * (remap >= 0)[:, None]
    pooled = [
        torch.nn.functional.embedding_bag(
            BAGS[0][: BAGS[1][2 * t + 2]][BAGS[1][2 * t] :],
            table,
            BAGS[1][2 * t : 2 * t + 2] - BAGS[1][2 * t],
        )
        for t, table in enumerate(dense)
    ]
    return fxt.Tables(tables, remap=[None, remap, None], mode="mean"), torch.cat(pooled, 1)


def test_it_equals_pytorchs_bags_through_casts_copies_and_moves():
    layer, expected = made()
    assert layer.widths == (32, 5, 32)
    assert_close(layer(*BAGS), expected)
    assert_close(copy.deepcopy(layer)(*BAGS), expected)
    assert_close(layer.share_memory()(*BAGS), expected)
    assert_close(layer(*BAGS, torch.full((7,), 2.0)), 2 * expected)
    assert_close(layer.bfloat16()(*BAGS), expected.bfloat16())


@pytest.mark.parametrize("assign", [False, True])
def test_state_dict(assign):
    (layer, _), (other, expected) = made(), made()
    layer(*BAGS)
    layer.load_state_dict(other.state_dict(), assign=assign)
    assert_close(layer(*BAGS), expected)


def test_compile_and_export():
    (layer, expected), file = made(), io.BytesIO()
    assert_close(torch.compile(layer, fullgraph=True, backend="aot_eager")(*BAGS), expected)
    torch.export.save(torch.export.export(layer, BAGS), file)
    assert_close(torch.export.load(file).module()(*BAGS), expected)


def test_a_map_is_loaded_whole_and_bit_for_bit():
    layer, unpruned = (fxt.Tables([torch.ones(2, 2)], remap=remap) for remap in ([[1, 0]], None))
    state, key = layer.state_dict(), "tables.0.remap"
    for target, given, message in (
        (layer, state | {key: state[key].half()}, "cannot be cast"),
        (layer, unpruned.state_dict(), "is missing"),
        (unpruned, state, "has no place"),
    ):
        with pytest.raises(RuntimeError, match=message):
            target.load_state_dict(given, strict=False)


def test_replaced_buffers_are_seen_even_at_the_same_address():
    layer = fxt.Tables([torch.zeros(2, 1), torch.arange(3.0)[:, None]], remap=[None, [2, 1, 0]])
    bags, table = (torch.tensor([0, 2]), torch.arange(3)), layer.tables[1]
    assert layer(*bags).tolist() == [[0, 0]]
    table.remap = table.remap[:2]
    with pytest.raises(IndexError, match="2 entries"):
        layer(*bags)
    with pytest.raises(ValueError, match="gain or lose"):
        table.remap = None


def test_a_gradient_for_the_weights_is_refused_and_not_dropped():
    with pytest.raises(ValueError, match="no gradient"):
        made()[0](*BAGS, torch.ones(7, requires_grad=True))


def test_errors_name_the_table():
    with pytest.raises(IndexError, match="table 1's remap"):
        made()[0](BAGS[0].index_fill(0, torch.tensor(4), 3), BAGS[1])
    with pytest.raises(IndexError, match=r"remap\[0\]\[0\] is 2"):
        fxt.Tables([torch.ones(2, 2)], remap=[[2]])
