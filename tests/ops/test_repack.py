"""`repack` changes the layout and never a bit of the values."""

import pickle
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import floatx as fx
from floatx._ops import repack
from floatx._qarray.qarray import values_of, wrap
from floatx._qarray.values import rebuild
from oracles import sample, whole_blocks
from support import DATA, assert_same_bits


def with_options(q, **changes):
    return wrap(rebuild(q.data, q.format, **values_of(q).options() | changes))


@pytest.mark.parametrize("name", fx.formats())
def test_every_format(name, rng):
    case = sample(name, 9, whole_blocks(name, 70), rng)
    q = case.q
    assert (fx.repack(q) is q) == (name not in ("gptq", "awq"))
    assert_same_bits(np.asarray(fx.repack(q)), case.expected)


@given(
    variant=st.one_of(
        st.fixed_dictionaries({"name": st.just("awq")}),
        st.fixed_dictionaries(
            {
                "name": st.just("gptq"),
                "bits": st.sampled_from([2, 3, 4, 8]),
                "version": st.integers(1, 2),
                "shuffled": st.booleans(),
            }
        ),
        st.fixed_dictionaries(
            {"name": st.just("packed_int"), "bits": st.integers(1, 8), "shuffled": st.just(True)}
        ),
    ),
    cols=st.integers(1, 600),
    key=st.slices(75),
    seed=st.integers(0, 2**32),
)
def test_any_view_of_packed_integers(isa, variant, cols, key, seed):
    case = sample(rows=75, cols=cols, rng=np.random.default_rng(seed), **variant)
    with mock.patch.object(repack, "_BAND_VALUES", 1):
        packed = fx.repack(case.q[key])
    assert_same_bits(np.asarray(packed), case.expected[key])
    assert_same_bits(np.asarray(packed[1::2]), case.expected[key][1::2])
    assert fx.repack(packed) is packed


@pytest.mark.parametrize("n_rows", [1, 5, 200])
@pytest.mark.parametrize("activations", ["float32", "int8"])
def test_products_in_activation_order(isa, activations, n_rows, rng):
    with mock.patch("oracles.checkpoint.random_scales", lambda shape, rng: rng.normal(size=shape)):
        case = sample("gptq", 40, 320, rng, shuffled=True, group_size=64)
    x = rng.normal(size=(n_rows, 1, 320)).astype(np.float16)
    expected = x.astype(np.float64) @ case.expected.T
    actual = fx.linear(x, fx.repack(case.q), activations=activations)
    error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    assert 1e-3 < error < 0.012 if activations == "int8" else error < 1e-5


def test_unequal_groups_keep_their_columns(rng):
    q = sample("gptq", 9, 64, rng, group_size=16).q
    q = with_options(q, group_size=None, groups=rng.integers(0, 4, 64, np.int32))
    assert fx.repack(q).format == "packed_int"
    assert_same_bits(np.asarray(fx.repack(q)), np.asarray(q))


@pytest.mark.parametrize(
    "folder", sorted((DATA / "checkpoints").glob("*q-*/input")), ids=lambda p: p.parent.name
)
def test_loaded_weights_survive_saving_and_pickling(folder, tmp_path):
    loaded = {n: q for n, q in fx.load(folder).items() if isinstance(q, fx.QArray)}
    fx.save(tmp_path / "packed.safetensors", {n: fx.repack(q) for n, q in loaded.items()})
    for name, packed in fx.load(tmp_path / "packed.safetensors").items():
        assert packed.nbytes <= loaded[name].nbytes
        assert_same_bits(np.asarray(pickle.loads(pickle.dumps(packed))), np.asarray(loaded[name]))


def test_a_view_is_copied_alone(rng):
    q = sample("awq", 64, 256, rng, group_size=128).q
    assert fx.repack(q[:8]).nbytes == q.nbytes // 8


@pytest.mark.parametrize(
    ("order", "message"),
    [([0, 1, 2, 4], r"order\[3\] is 4"), ([0, -1, 2, 3], "is -1"), ([0, 1, 1, 3], "column 2")],
)
def test_an_order_must_name_each_column(order, message, rng):
    with pytest.raises(ValueError, match=message):
        with_options(sample("packed_int", 3, 4, rng).q, order=np.int32(order))


def test_arguments():
    with pytest.raises(TypeError, match="must be a QArray"):
        fx.repack(np.ones((2, 2), np.float32))
    with pytest.raises(ValueError, match="threads"):
        fx.repack(fx.QArray(np.ones((2, 2), np.int8), "int8"), threads=0)
