"""Importance from a model's weights, judged by activations that are computed here."""

import pickle

import numpy as np
import pytest

import floatx as fx
from files import write_gguf
from floatx.checkpoint import models
from floatx.checkpoint.contents import read_contents
from floatx.checkpoint.convert.estimates import Estimator

WIDTH, HIDDEN, HUGE = 256, 512, slice(5, None, 32)


def mlp(rng, *experts):
    """Each expert has large rows of its own."""
    gate, up = rng.normal(size=(2, *experts, HIDDEN, WIDTH))
    sizes = np.where(rng.random((*experts, HIDDEN, 1)) < 1 / 32, 4, 1)
    return gate * sizes, up * sizes, rng.normal(size=(*experts, WIDTH, HIDDEN))


@pytest.fixture
def tensors(rng):
    """The `HUGE` channels are large in the embeddings, and the MLP's norm damps them."""
    tensors = {name: rng.normal(size=(64, WIDTH)) for name in ("token_embd", "output")}
    tensors |= {f"blk.0.attn_{name}": rng.normal(size=(64, WIDTH)) for name in ("q", "output")}
    tensors |= {name: np.ones(WIDTH) for name in ("blk.0.attn_norm", "blk.0.ffn_norm")}
    tensors["output_norm"] = np.where(np.arange(WIDTH) % 32, 1, 20)
    tensors["token_embd"][:, HUGE] *= 10
    tensors["blk.0.ffn_norm"][HUGE] = 0.2
    for suffix, experts in (("", ()), ("_exps", (3,))):
        names = (f"blk.0.ffn_{kind}{suffix}" for kind in ("gate", "up", "down"))
        tensors |= zip(names, mlp(rng, *experts), strict=True)
    return {f"{name}.weight": tensor.astype("f4") for name, tensor in tensors.items()}


@pytest.fixture
def convert(tensors, tmp_path):
    def convert(**options):
        source, out = write_gguf(tmp_path / "model.gguf", tensors), tmp_path / "out.gguf"
        fx.convert(source, out, **options)
        written = {
            name: fx.QArray(tensor.data.copy(), tensor.format)
            for name, tensor in fx.load(out).items()
            if isinstance(tensor, fx.QArray)
        }
        out.unlink()
        return written

    return convert


def share(exact, written, inputs):
    """The error of a layer's output, as a share of that without importance."""
    plain = fx.quantize(exact, written.format)
    ours, theirs = (np.linalg.norm((exact - np.asarray(q)) @ inputs.T) for q in (written, plain))
    return ours / theirs


@pytest.mark.parametrize("options", [dict(mix="Q4_0"), dict(mix="Q4_K_S"), dict(to="iq4_nl")])
def test_layers_give_better_outputs(options, tensors, convert):
    written, stream = convert(**options), tensors["token_embd.weight"]
    for name, norm in (("blk.0.attn_q", "blk.0.attn_norm"), ("output", "output_norm")):
        inputs = stream * tensors[f"{norm}.weight"]
        assert share(tensors[f"{name}.weight"], written[f"{name}.weight"], inputs) < 0.8, name
    inputs = stream * tensors["blk.0.ffn_norm.weight"]
    for suffix, expert in (("", ...), ("_exps", 0), ("_exps", 2)):
        names = [f"blk.0.ffn_{kind}{suffix}.weight" for kind in ("gate", "up", "down")]
        gate, up, down = (tensors[name][expert] for name in names)
        hidden = np.maximum(inputs @ gate.T, 0) * (inputs @ up.T)
        assert share(down, written[names[2]][expert], hidden) < 0.8, expert


def test_gate_and_up_in_one_matrix(tensors, convert):
    apart = convert(to="q4_k")["blk.0.ffn_down.weight"]
    both = tensors.pop("blk.0.ffn_gate.weight"), tensors["blk.0.ffn_up.weight"]
    tensors["blk.0.ffn_up.weight"] = np.concatenate(both)
    np.testing.assert_array_equal(convert(to="q4_k")["blk.0.ffn_down.weight"].data, apart.data)


def test_the_output_layer_learns_from_the_last_layers_importance(tensors, convert, tmp_path, rng):
    stream = rng.normal(size=(256, WIDTH)).astype("f4")
    stream[:, 9::32] *= 100  # which the weights do not show
    sums = np.square(stream * tensors["blk.0.ffn_norm.weight"]).sum(0)
    parts = {"in_sum2": sums, "counts": np.float32([256])}
    imatrix = {f"blk.0.ffn_up.weight.{part}": values for part, values in parts.items()}
    written = convert(to="q4_k", imatrix=write_gguf(tmp_path / "imatrix.gguf", imatrix))
    exact, inputs = tensors["output.weight"], stream * tensors["output_norm.weight"]
    without = share(exact, convert(to="q4_k")["output.weight"], inputs)
    assert share(exact, written["output.weight"], inputs) < 0.8 * without
    measured = fx.quantize(tensors["blk.0.ffn_up.weight"], "q4_k", importance=sums / 256)
    np.testing.assert_array_equal(written["blk.0.ffn_up.weight"].data, measured.data)


def test_q8_0_is_searched_only_in_a_mix(tensors, convert):
    exact = tensors[name := "blk.0.attn_output.weight"]
    np.testing.assert_array_equal(convert(to="q8_0")[name].data, fx.quantize(exact, "q8_0").data)
    assert share(exact, convert(mix="Q8_0")[name], np.eye(WIDTH)) < 0.95


@pytest.mark.parametrize("value", [0, 1e-30, 1e30, np.inf, np.nan])
@pytest.mark.parametrize("where", [slice(1), slice(None)])
def test_odd_norms_do_no_harm(value, where, tensors, convert):
    for norm in ("blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"):
        tensors[f"{norm}.weight"][where] = value
    for name, written in convert(to="q4_k").items():
        assert np.linalg.norm(tensors[name] - written) < 0.15 * np.linalg.norm(tensors[name]), name


def test_a_bad_value_is_blamed_on_its_own_tensor(tensors, convert):
    tensors["blk.0.ffn_up.weight"][3, 7] = np.nan
    tensors["blk.0.ffn_up.weight"] = tensors.pop("blk.0.ffn_up.weight")  # after ffn_down
    with pytest.raises(ValueError, match=r"ffn_up.weight' cannot be encoded.*\[3, 7\]"):
        convert(to="q4_k")


def test_estimates_reach_other_workers(tensors, tmp_path):
    source = read_contents(write_gguf(tmp_path / "model.gguf", tensors))
    model = models.as_gguf(source, models.Amendments())
    for name in ("output.weight", "blk.0.ffn_down_exps.weight"):
        estimate = Estimator(model, None).of(model.entries[name])
        sent = pickle.loads(pickle.dumps(estimate))
        np.testing.assert_array_equal(sent.compute(), estimate.compute())
