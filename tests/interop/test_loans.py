"""A QArray follows the tensors that it views, and tells autograd when it writes to them."""

import copy
import pickle

import numpy as np
import pytest

import floatx as fx
from floatx._qarray.qarray import wrap
from floatx._qarray.values import rebuild

torch = pytest.importorskip("torch")

INDICES, OFFSETS = torch.tensor([2, 0, 1]), torch.tensor([0, 1])


def encoded_into_a_cache(q):
    cache = fx.zeros(q.shape, "q8_0")
    fx.set_rows(cache, range(len(q)), q)
    return cache


READERS = {
    "dequantize": fx.dequantize,
    "get_rows": lambda q: fx.get_rows(q, INDICES),
    "embedding_bag": lambda q: fx.embedding_bag(q, INDICES, OFFSETS),
    "linear": lambda q: fx.linear(torch.ones(128), q),
    "linear's x": lambda q: fx.linear(q, fx.QArray(np.ones((2, 128), np.uint8), "uint8")),
    "quantize": lambda q: fx.quantize(q, "q8_0"),
    "set_rows": encoded_into_a_cache,
    "rotate": fx.tcq.rotate,
    "asarray": np.asarray,
    "slice": lambda q: q[1:],
    "pickle": lambda q: pickle.loads(pickle.dumps(q)),
    "attributes": lambda q: q.data[:, :4] * q.scale * q.global_scale - q.zero_point + q.bias,
}


@pytest.fixture
def tensors():
    generator = torch.Generator().manual_seed(0)
    grids = {
        name: torch.rand(8, 4, generator=generator) for name in ("scale", "zero_point", "bias")
    }
    data = torch.randint(100, (8, 128), dtype=torch.uint8, generator=generator)
    return {"data": data, "global_scale": torch.tensor(0.5), **grids}


def fresh(tensors):
    return fx.QArray(format="uint8", **{name: t.clone() for name, t in tensors.items()})


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
@pytest.mark.parametrize("moved", ["data", "scale", "zero_point", "bias", "global_scale"])
def test_a_qarray_and_its_views_follow_a_tensor_that_moves(moved, read, tensors):
    q = fx.QArray(format="uint8", **tensors)
    keys = [np.s_[:], np.s_[:], np.s_[3:], np.s_[::-2]]
    views = [q, copy.copy(q), *(q[key] for key in keys[2:])]
    for view in views:
        read(view)
    tensors[moved].share_memory_().add_(1)
    for view, key in zip(views, keys, strict=True):
        np.testing.assert_array_equal(np.asarray(read(view)), np.asarray(read(fresh(tensors)[key])))


def test_data_and_scales_in_one_storage_move_together(tmp_path):
    rows = torch.ones(6, 10)
    q = fx.QArray(rows.view(torch.uint8)[:, :32], "uint8", scale=rows[:, 8], bias=rows[:, 9])
    rows.share_memory_()
    rows[:, :8], rows[:, 9] = 0, 7
    fx.save(tmp_path / "q.safetensors", {"q": q})
    assert (np.asarray(fx.load(tmp_path / "q.safetensors")["q"]) == 7).all()
    assert (q.bias.tolist(), q.data.any()) == ([[7]] * 6, False)


def test_a_checkpoint_layout_follows_its_parts():
    codes, scale, factors = torch.ones(4, 16, dtype=torch.int8), torch.ones(4), torch.ones(4)
    q = wrap(rebuild(codes, "bnb8", shape=(4, 16), scale=scale, row_scale=factors))[1:]
    before = np.asarray(q)
    for tensor in (codes, scale, factors):
        tensor.share_memory_().mul_(2)
    np.testing.assert_array_equal(np.asarray(q), 8 * before)


def test_set_rows_writes_where_the_tensors_are_now():
    data, scale = torch.zeros(2, 4, 32, dtype=torch.int8), torch.zeros(2, 4, 1)
    layer = fx.QArray(data, "int8", scale=scale)[1]
    data.share_memory_(), scale.share_memory_()
    fx.set_rows(layer, [2], torch.full((1, 32), 254.0))
    assert (data[1, 2, 0], scale[1, 2, 0]) == (127, 2)


def test_attributes_are_views_that_move_too(tensors):
    q = fx.QArray(format="uint8", **tensors)
    data, scale = q[2:].data, q[2:].scale
    tensors["data"].share_memory_().zero_(), tensors["scale"].share_memory_().zero_()
    assert not data.any()
    assert not scale.any()


def test_a_cache_can_be_moved_to_shared_memory():
    cache = fx.zeros((4, 32), "q8_0", like=torch.empty(0))
    shared = cache.data.share_memory_()
    fx.set_rows(cache, [1], torch.ones(1, 32))
    assert cache.data.is_shared()
    assert shared[1].any()


def test_a_tensor_that_takes_another_storage_leaves_the_old_one(tensors):
    q, expected = fx.QArray(format="uint8", **tensors), fx.dequantize(fresh(tensors))
    tensors["data"].set_(torch.zeros(3, dtype=torch.uint8))
    tensors["scale"].data = torch.zeros(5)
    assert torch.equal(fx.dequantize(q), expected)
    assert q.scale.shape == (8, 4)


def test_a_storage_that_is_viewed_cannot_be_resized(tensors):
    q = fx.QArray(format="uint8", **tensors)
    with pytest.raises(RuntimeError, match="not resizable"):
        tensors["data"].untyped_storage().resize_(0)
    assert torch.equal(fx.dequantize(q), fx.dequantize(fresh(tensors)))


def test_a_storage_that_has_shrunk_is_not_read(tensors):
    """A GPU's can be resized. Here it is swapped, as `share_memory_` does it."""
    q = fx.QArray(format="uint8", **tensors)
    storage = tensors["data"].untyped_storage()
    storage._swap_data_ptr_(torch.UntypedStorage(0))
    with pytest.raises(ValueError, match="shrunk from 1024 bytes to 0"):
        fx.dequantize(q)


@pytest.mark.parametrize("name", ["table", "indices", "weights"])
def test_a_tensor_whose_storage_is_freed_is_refused(name):
    arguments = {"table": torch.ones(4, 8), "indices": INDICES.clone(), "weights": torch.ones(3)}
    arguments[name].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=f"{name} is a tensor whose storage has been freed"):
        fx.embedding_bag(**arguments, offsets=OFFSETS)


def saved_by_autograd(tensor):
    return (torch.ones(tensor.shape, requires_grad=True) * tensor).sum()


def assert_is_spoilt(loss):
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


WRITERS = {
    "dequantize": lambda q, out: fx.dequantize(q, out=out),
    "get_rows": lambda q, out: fx.get_rows(q, range(128), out=out),
    "linear": lambda q, out: fx.linear(torch.ones(128, 128), q, out=out),
    "embedding_bag": lambda q, out: fx.embedding_bag(q, np.arange(128)[:, None], out=out),
    "decode_rotated": lambda q, out: fx.tcq.decode_rotated(q, out=out),
    "rotate": lambda q, out: fx.tcq.rotate(q, out=out),
    "unrotate": lambda q, out: fx.tcq.unrotate(q, out=out),
}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
@pytest.mark.parametrize("view", [torch.Tensor.contiguous, torch.Tensor.t])
def test_autograd_learns_of_a_write_to_out(write, view):
    saved = torch.zeros(128, 128)
    loss = saved_by_autograd(saved)
    write(fx.zeros((128, 128), "tcq2"), view(saved))
    assert_is_spoilt(loss)


@pytest.mark.parametrize("view", [lambda q: q[1:], copy.copy])
def test_autograd_learns_of_set_rows(view, tensors):
    del tensors["zero_point"], tensors["global_scale"]
    q = fx.QArray(format="uint8", **tensors)
    losses = [saved_by_autograd(t) for t in (*tensors.values(), q.scale)]
    fx.set_rows(view(q), [0], torch.ones(1, 128))
    for loss in losses:
        assert_is_spoilt(loss)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: fx.zeros(x.shape, "int8", block=32, like=x),
        lambda x: fx.quantize(x, "int8", block=32),
        lambda x: pickle.loads(pickle.dumps(fx.quantize(x, "int8", block=32))),
    ],
)
def test_autograd_learns_of_set_rows_on_floatxs_own_memory(make):
    q = make(torch.ones(4, 32))
    loss = saved_by_autograd(q[2:].scale)
    fx.set_rows(q, [3], torch.ones(1, 32))
    assert_is_spoilt(loss)


def test_what_is_not_written_keeps_its_version():
    data, scale = torch.zeros(4, 32, dtype=torch.int8), torch.ones(())
    q = fx.QArray(data, "int8", scale=scale)
    with pytest.raises(ValueError, match="nan"):
        fx.set_rows(q, [0], torch.full((1, 32), torch.nan))
    assert (data._version, scale._version) == (0, 0)
    fx.set_rows(q, [0], torch.ones(1, 32))
    assert (data._version, scale._version) == (1, 0)


def test_tensors_from_inference_mode():
    with torch.inference_mode():
        out = torch.empty(4, 32)
        cache = fx.zeros((4, 32), "int8", block=32, like=out)
    fx.set_rows(cache, [0], torch.full((1, 32), 127.0))
    assert (fx.dequantize(cache, out=out)[0, 0], cache.scale[0, 0]) == (127, 1)
