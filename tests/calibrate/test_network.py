"""The model without matrices, and what is measured on it, against the whole of transformers'."""

import json
import shutil

import numpy as np
import pytest

import floatx as fx
import tiny_models
from floatx.checkpoint import models
from floatx.checkpoint.contents import read_contents

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from floatx.calibrate import moments, passages  # noqa: E402
from floatx.calibrate.costs import costs  # noqa: E402
from floatx.calibrate.network import Network  # noqa: E402
from floatx.calibrate.survey import survey  # noqa: E402
from floatx.calibrate.text import tokenizer_of  # noqa: E402

TOKENS = torch.randint(600, (32, 32), generator=torch.Generator().manual_seed(0))


def network_of(path, **config):
    contents = read_contents(path, as_model=True)
    return Network(models.outline(contents, models.Amendments(config)), "it")


def whole(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def ignore(_):
    pass


@pytest.mark.parametrize("kind", tiny_models.KINDS)
@torch.no_grad()
def test_the_logits_are_those_of_transformers(kind, tiny):
    expected = whole(tiny(kind))(TOKENS[:2]).logits
    for path in (tiny(kind), tiny(kind, "float32")):
        network = network_of(path)
        torch.testing.assert_close(network.model(TOKENS[:2]).logits, expected, atol=1e-4, rtol=0)
        assert sum(p.numel() for p in network.model.parameters()) < 40_000


@pytest.mark.parametrize("kind", ["smollm", "gptneox", "mixtral"])
@torch.no_grad()
def test_costs_foretell_the_divergence(kind, tiny, monkeypatch):
    """Of one tensor at a time, and without feedback."""

    def plainly(values, format, **_):
        return fx.quantize(values, format, importance=np.ones(values.shape[1]))

    monkeypatch.setattr("floatx.calibrate.costs.quantize", plainly)
    network, formats = network_of(tiny(kind)), ["q4_0", "q5_1"]
    down = "ffn_down_exps" if kind == "mixtral" else "ffn_down"
    names = ["token_embd.weight", f"blk.1.{down}.weight", "blk.1.attn_output.weight"]
    found = survey(network, TOKENS, ignore)
    foretold = costs(network, TOKENS, found, dict.fromkeys(names, formats), ignore)
    expected, read = network.model(TOKENS).logits.log_softmax(-1), network.weights.matrix
    for name in names:

        def encoded(matrix, name=name):
            values = read(matrix).contiguous()
            return fx.dequantize(plainly(values, "q4_0")) if matrix.name == name else values

        network.weights.matrix = encoded
        logits = network.model(TOKENS).logits.log_softmax(-1)
        kl = (expected.exp() * (expected - logits)).sum(-1).mean()
        assert 0.5 < foretold[name][0] / kl < 2, name
        assert foretold[name][1] < foretold[name][0] / 3


@pytest.mark.parametrize("config", [{}, {"rope_theta": 500.0}])
@torch.no_grad()
def test_a_multimodal_model_and_amended_settings(config, tiny, tmp_path):
    expected = whole(tiny("gemma3-pairs"))
    text = expected.config.to_dict()
    text["rope_parameters"]["full_attention"]["rope_theta"] *= 9 if config else 1
    folder = shutil.copytree(tiny("gemma3-pairs"), tmp_path / "model")
    names = dict(model_type="gemma3", architectures=["Gemma3ForConditionalGeneration"])
    outer = dict(names, text_config=text, vision_config={"hidden_size": 8})
    (folder / "config.json").write_text(json.dumps(outer, default=str))
    found = network_of(folder, **config).model(TOKENS[:2]).logits
    torch.testing.assert_close(
        found, whole(tiny("gemma3-pairs"))(TOKENS[:2]).logits, atol=1e-4, rtol=0
    )


def test_running_blocks_again_changes_nothing(tiny, monkeypatch):
    network, ran = network_of(tiny("mixtral")), []
    kept = survey(network, TOKENS[:1], ignore)
    monkeypatch.setattr(network.blueprint, "n_layers", 3)
    network.blocks[0].input_layernorm.register_forward_hook(lambda *_: ran.append(1))
    torch.testing.assert_close(survey(network, TOKENS[:1], ignore), kept)
    assert len(ran) == 2


def test_the_model_writes_what_it_finds_likely(tiny):
    folder, done = tiny("llama3"), []
    network, tokenizer = network_of(folder), tokenizer_of(folder)
    state = torch.get_rng_state()
    first, again = (passages.written(network, tokenizer, (8, 64), done.append) for _ in range(2))
    assert first.shape == (8, 64) and torch.equal(first, again) and done[-1] == 1
    assert torch.equal(state, torch.get_rng_state()) and len(first.unique()) > 200
    start = first[:, :17]  # with BOS, the first piece
    with torch.no_grad():
        logs = whole(folder)(start).logits[:, :-1].log_softmax(-1)
    entropy = -(logs.exp() * logs).sum(-1).mean()
    assert -logs.gather(2, start[:, 1:, None]).mean() == pytest.approx(entropy, abs=0.25)


@pytest.mark.parametrize("size", [5, 600])
def test_moments_and_their_factors_are_numpys(size):
    x = torch.randn(50, size, generator=torch.Generator().manual_seed(size))
    product = moments.gram(x)
    torch.testing.assert_close(product, x.T @ x, atol=1e-4, rtol=0)
    hessian = moments.hessian_of(product, 50)
    ours, numpys = hessian.feedback(), moments.Hessian(hessian.matrix).feedback()
    for found, expected in zip(ours, numpys, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4)
