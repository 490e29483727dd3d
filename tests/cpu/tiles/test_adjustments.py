"""The steps that follow decoding reach every verb."""

import pickle

import numpy as np
import pytest

import floatx as fx
from floatx._qarray.values import rebuild
from oracles.adjusted import CASES, adjusted
from support import EMULATED, OUTPUTS, assert_same_bits, guarded, rounded

cases = pytest.mark.parametrize(("name", "cols", "options"), CASES, ids=str)


@cases
def test_decoding(isa, name, cols, options, rng):
    rows = 9 if EMULATED or cols > 1024 else 140
    case = adjusted(name, (rows, cols), rng, **options)
    q, picked = case.build(guarded), rng.integers(0, rows, 6)
    for dtype in OUTPUTS:
        expected = rounded(case.expected, dtype)
        assert_same_bits(fx.dequantize(q, out=guarded(np.zeros_like(expected))), expected)
    assert_same_bits(fx.get_rows(q, picked), case.expected[picked])
    assert_same_bits(np.asarray(q[7:1:-2]), case.expected[7:1:-2])
    assert_same_bits(np.asarray(q[3]), case.expected[3])
    assert_same_bits(fx.embedding_bag(q, picked[:, None], mode="max"), case.expected[picked])


@cases
@pytest.mark.parametrize(("activations", "tolerance"), [("float32", 1e-5), ("int8", 2e-2)])
def test_products(name, cols, options, activations, tolerance, rng):
    case = adjusted(name, (9, cols), rng, **options)
    with np.errstate(all="ignore"):
        tame = (abs(case.expected) < 1e20).all(axis=1) & (abs(case.expected).max(axis=1) > 1e-20)
    weights = case.expected[tame].astype(np.float64)
    assert len(weights)
    for n_rows in (1, 200):
        x = rng.normal(size=(n_rows, cols)).astype(np.float32)
        y = fx.linear(x, fx.repack(case.q), activations=activations)[:, tame]
        assert (abs(y - x @ weights.T) <= 4 * tolerance * np.linalg.norm(weights, axis=1)).all()


@cases
def test_they_are_kept(name, cols, options, rng, tmp_path):
    case = adjusted(name, (5, cols), rng, **options)
    fx.save(tmp_path / "q.safetensors", {"q": case.q[1::2]})
    assert_same_bits(np.asarray(fx.load(tmp_path / "q.safetensors")["q"]), case.expected[1::2])
    assert_same_bits(np.asarray(pickle.loads(pickle.dumps(case.q))), case.expected)


def test_a_large_output_takes_no_short_cut(isa, rng):
    if EMULATED:
        pytest.skip("too large to emulate")
    case = adjusted("gguf_nvfp4", (512, 4096), rng, row_scale=True)
    assert_same_bits(fx.dequantize(case.q, out=np.zeros_like(case.expected)), case.expected)


@pytest.mark.parametrize("key", [np.s_[1], np.s_[:, 2], np.s_[::-1, 1:3], np.s_[2, 3]])
def test_views_of_a_stack(key, rng):
    case = adjusted("int8", (3, 5, 64), rng, rotation=16, row_scale=True)
    assert_same_bits(np.asarray(case.q[key]), case.expected[key])


def test_encoders_read_them_and_set_rows_refuses(rng):
    case = adjusted("int8", (4, 256), rng, rotation=64, row_scale=True)
    for format in ("q8_0", "rowwise4", "mxfp4", "tcq3"):
        assert_same_bits(fx.quantize(case.q, format).data, fx.quantize(case.expected, format).data)
    with pytest.raises(ValueError, match="rotation"):
        fx.set_rows(case.q, [0], case.expected[:1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rotation": 32}, "rotation cannot be 32"),
        ({"rotation": 16}, "does not divide 7"),
        ({"swap_pairs": True}, "not pairs"),
        ({"swap_pairs": "no"}, "swap_pairs cannot be"),
        ({"row_scale": np.ones(7, np.float32)}, "row_scale has shape"),
        ({"column_scale": np.ones(2, np.float32)}, "column_scale has shape"),
        ({"column_divide": True}, "needs a column_scale"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        rebuild(np.zeros((2, 7), np.int8), "int8", **options)
