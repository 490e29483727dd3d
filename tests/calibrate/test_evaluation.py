import json
import re
import shutil

import numpy as np
import pytest

import floatx as fx
import tiny_models
from oracles import llama_cpp

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from floatx.calibrate import predictor  # noqa: E402
from floatx.calibrate.evaluation import evaluate  # noqa: E402
from floatx.torch import load_model, load_tokenizer  # noqa: E402

SMALL = dict(context=32, chunks=3, threads=1)


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny("llama3"), tmp_path / "copy")


def edit_tokenizer(folder, change):
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    change(tokenizer)
    tiny_models.dump(folder / "tokenizer.json", tokenizer)


@pytest.mark.parametrize(("kind", "has_bos"), [("gpt2", False), ("gemma3", True)])
def test_the_figures_are_those_of_whole_logits(kind, has_bos, tiny, text, monkeypatch):
    """Gemma caps its logits after the output layer."""
    monkeypatch.setattr(predictor, "_POSITIONS_AT_ONCE", 4)
    paths, tokenizer = (tiny(kind), tiny(kind, "q4_0")), load_tokenizer(tiny(kind))
    result = evaluate(paths[0], paths[1:], text, activations="float32", **SMALL)

    tokens = torch.tensor(tokenizer.encode(text.read_text("utf-8"))[:96]).view(3, 32)
    if has_bos:
        tokens[:, 0] = tokenizer.bos_token_id
    with torch.no_grad():
        logits = [load_model(path, dtype="float32")(tokens).logits[:, 16:31] for path in paths]
    p, q = (torch.distributions.Categorical(logits=one.double()) for one in logits)
    kl = torch.distributions.kl_divergence(p, q).numpy()
    before, after = (np.exp(-one.log_prob(tokens[:, 17:]).mean().item()) for one in (p, q))

    (score,) = result.models
    assert (result.chunks, result.tokens, score.bytes) == (3, 45, paths[1].stat().st_size)
    assert score.kl_by_chunk == pytest.approx(kl.mean(axis=1), rel=1e-3)
    assert score.kl.value == pytest.approx(kl.mean(), rel=1e-3)
    assert score.kl_99.value == pytest.approx(np.quantile(kl, 0.99), rel=1e-3)
    assert score.same_top.value == pytest.approx((p.mode == q.mode).double().mean().item())
    found = (result.reference.perplexity, score.perplexity, score.perplexity_ratio)
    assert [one.value for one in found] == pytest.approx([before, after, after / before], rel=1e-4)


@pytest.mark.parametrize("kind", ["llama3", "smollm"])
def test_llama_perplexity_agrees(kind, tiny, text, tmp_path):
    reference, model = tiny(kind, "float32"), tiny(kind, "q4_0")
    options = ("-c", 128, "-b", 128, "-t", 1, "--kl-divergence-base", tmp_path / "logits")
    llama_cpp.run("llama-perplexity", "-m", reference, "-f", text, "--chunks", 4, *options)
    command = ("llama-perplexity", "-m", model, "--kl-divergence", *options)
    # On a busy machine it often exits before its logging thread has printed the figures.
    report = next(r for _ in range(100) if "Same top p:" in (r := llama_cpp.run(*command)))

    def theirs(name):
        return float(re.search(rf"{name} *: +([\d.]+)", report)[1])

    result = evaluate(reference, [model], text, context=128, chunks=4, threads=1)
    (score,) = result.models
    assert result.reference.perplexity.value == pytest.approx(theirs(r"PPL\(base\)"), rel=1e-3)
    assert score.perplexity.value == pytest.approx(theirs(r"Mean PPL\(Q\)"), rel=0.01)
    assert score.kl.value == pytest.approx(theirs("Mean +KLD"), rel=0.03)
    assert score.kl_99.value == pytest.approx(theirs("99.0% +KLD"), rel=0.15)
    assert score.same_top.value == pytest.approx(theirs("Same top p") / 100, abs=0.04)


def test_layers_run_once_and_few_logits_are_held(tiny, text, monkeypatch):
    rows = {"LlamaDecoderLayer": [], "LlamaForCausalLM": []}

    def record(module, _, out):
        if (name := type(module).__name__) in rows:
            rows[name].append(getattr(out, "logits", out).shape[1])

    monkeypatch.setattr(predictor, "_POSITIONS_AT_ONCE", 10)
    with torch.nn.modules.module.register_module_forward_hook(record):
        evaluate(tiny("llama3"), [], text, **SMALL)
    assert rows == {"LlamaDecoderLayer": [32, 32] * 3, "LlamaForCausalLM": [10, 5] * 3}


def test_a_model_does_not_differ_from_itself(tiny, text):
    path, calls, threads = tiny("llama3", "q4_0"), [], torch.get_num_threads()
    options = SMALL | dict(threads=threads + 1, progress=lambda *counts: calls.append(counts))
    (score,) = evaluate(path, [path], text, **options).models
    assert (score.kl, score.kl_99) == ((0, 0), (0, 0))
    assert (score.same_top, score.perplexity_ratio) == ((1, 0), (1, 0))
    assert calls == [(0, 3), (1, 3), (2, 3), (3, 3)] and torch.get_num_threads() == threads


def test_gguf_files_have_their_activations_rounded(tiny, text):
    paths = tiny("llama3"), [tiny("llama3", "q8_0")]
    rounded, exact = (evaluate(*paths, text, activations=a, **SMALL) for a in (None, "float32"))
    assert (rounded.reference.activations, rounded.models[0].activations) == ("float32", "int8")
    assert rounded.models[0].kl.value > 1.2 * exact.models[0].kl.value > 0


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_logits_that_are_not_finite_give_no_figures(value, tiny, text, tmp_path):
    good = tiny("llama3", "q4_0")
    bad = tiny_models.spoil(shutil.copy(good, tmp_path / "bad.gguf"), value)
    broken, sound = evaluate(tiny("llama3"), [bad, good], text, **SMALL).models
    assert {*broken[3:]} == {None} and sound.kl.value > 0
    with pytest.raises(ValueError, match="bad.gguf, the reference, are not finite"):
        evaluate(bad, [good], text, **SMALL)


def test_another_vocabulary_is_refused(tiny, text, tmp_path):
    larger = tiny_models.make("llama3", tmp_path / "larger", vocab_size=704)
    with pytest.raises(ValueError, match="larger cannot be compared .* 704 tokens, not 640"):
        evaluate(tiny("llama3"), [larger], text, **SMALL)
    with pytest.raises(ValueError, match="gemma3 cannot be compared .* its token 4 is"):
        evaluate(tiny("llama3"), [tiny("gemma3")], text, **SMALL)


def test_other_rules_for_splitting_are_refused(tiny, text, copy):
    edit_tokenizer(copy, lambda tokenizer: tokenizer.update(normalizer={"type": "Lowercase"}))
    with pytest.raises(ValueError, match="copy cannot be compared .* splits the text differently"):
        evaluate(tiny("llama3"), [copy], text, **SMALL)


def test_the_reference_decides_on_bos(tiny, text, copy):
    edit_tokenizer(copy, lambda tokenizer: tokenizer.update(post_processor=None))
    with pytest.warns(UserWarning, match="copy starts a text differently"):
        assert evaluate(tiny("llama3"), [copy], text, **SMALL).models[0].kl.value == 0


@pytest.mark.parametrize("kind", ["llama3", "gpt2"])
def test_a_folder_needs_a_tokenizer(kind, tiny, text, tmp_path):
    bare = shutil.copytree(tiny(kind), tmp_path / "bare", ignore=shutil.ignore_patterns("token*"))
    with pytest.raises(fx.FormatError, match="bare has no tokenizer"):
        evaluate(bare, [tiny(kind)], text, **SMALL)


def test_a_model_must_predict_tokens(tiny, text, tmp_path):
    config = transformers.AutoConfig.from_pretrained(tiny("llama3"))
    transformers.LlamaModel(config).save_pretrained(tmp_path / "body")
    with pytest.raises(ValueError, match="body is a LlamaModel, not a causal language model"):
        evaluate(tiny("llama3"), [tmp_path / "body"], text, **SMALL)


def test_a_short_text(tiny, tmp_path):
    (path := tmp_path / "short.txt").write_text("~" * 70)
    with pytest.warns(UserWarning, match="short.txt fills only 2 of the 3 chunks"):
        assert evaluate(tiny("gpt2"), [], path, **SMALL).chunks == 2
    assert evaluate(tiny("gpt2"), [], path, context=32).chunks == 2
    with pytest.raises(ValueError, match="short.txt has only 70 tokens, and 2 chunks of 512"):
        evaluate(tiny("gpt2"), [], path)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        (dict(context=0), "context must be at least 4"),
        (dict(context=513), "gpt2 takes a context of at most 512, not 513"),
        (dict(chunks=1), "chunks must be at least 2"),
        (dict(threads=0), "threads must be from 1"),
    ],
)
def test_bad_options(option, message, tiny, text):
    with pytest.raises(ValueError, match=message):
        evaluate(tiny("gpt2"), [], text, **SMALL | option)
