"""Every family, to GGUF and back, against llama.cpp's converter, llama.cpp and transformers."""

import json

import gguf
import numpy as np
import pytest

import floatx as fx
from files import read
from floatx.checkpoint.models.families import FAMILIES
from oracles import llama_cpp
from tiny_models import BYTE_LEVEL, KINDS, TEMPLATE, TEXTS

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

every_kind = pytest.mark.parametrize("kind", KINDS)
PROMPT = " ".join(TEXTS[::2]).replace("\r\n", " ")

# Where llama.cpp's converter is wrong, what floatx writes in its place.
CORRECTED = {
    "gpt2": {"gpt2.feed_forward_length": 96},
    "gptneox": {"gptneox.rope.freq_base": 50},
    "gemma3-pairs": {"gemma3.attention.sliding_window_pattern": 2},
}


@pytest.fixture(scope="module")
def upstream(tiny, tmp_path_factory):
    """The folder of the files that llama.cpp's converter makes."""
    llama_cpp.source()
    folder = tmp_path_factory.mktemp("upstream")
    pres = {kind: KINDS[kind].tokenizer for kind in KINDS}
    llama_cpp.convert(
        [(tiny(k), folder / f"{k}.gguf", "bf16", p in BYTE_LEVEL and p) for k, p in pres.items()]
    )
    return folder


def fields(path):
    found = gguf.GGUFReader(path).fields
    return {key: (f.types, f.contents()) for key, f in found.items() if not key.startswith("GGUF.")}


def loaded(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values())
    return model


def logits(folder, ids):
    with torch.no_grad():
        return loaded(folder)(torch.tensor([ids])).logits[0, -1].numpy()


def distance(a, b):
    return np.linalg.norm(a - b) / np.linalg.norm(b)


def test_every_family_has_a_kind():
    assert {kind.config["model_type"] for kind in KINDS.values()} == set(FAMILIES)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_defaults_are_those_of_transformers(model_type):
    family, config = FAMILIES[model_type], transformers.AutoConfig.for_model(model_type)
    rope = getattr(config, "rope_parameters", None) or {}
    known = {"tie_word_embeddings": False, **vars(config), **rope.get("full_attention", rope)}
    known["rope_local_base_freq"] = rope.get("sliding_attention", {}).get("rope_theta")
    if "use_sliding_window" in known:  # without which the config forgets the window
        known["sliding_window"] = type(config)(use_sliding_window=True).sliding_window
    for key, value in {"tie_word_embeddings": False, **family.defaults}.items():
        assert value == (
            known[key] if key in known else getattr(config, family.spelling.get(key, key))
        ), key


@every_kind
def test_tensors_are_upstreams(kind, tiny, upstream, out):
    fx.convert(tiny(kind), out)
    ours, theirs = (gguf.GGUFReader(path).tensors for path in (out, upstream / f"{kind}.gguf"))
    ours, theirs = ({tensor.name: tensor for tensor in tensors} for tensors in (ours, theirs))
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        assert ours[name].tensor_type == tensor.tensor_type, name
        assert ours[name].shape.tolist() == tensor.shape.tolist(), name
        tolerance = 1e-6 if name == "rope_freqs.weight" else 0
        np.testing.assert_allclose(ours[name].data, tensor.data, tolerance, err_msg=name)


@every_kind
def test_metadata_is_upstreams(kind, tiny, upstream, out):
    fx.convert(tiny(kind), out)
    ours, theirs = fields(out), fields(upstream / f"{kind}.gguf")
    for key, value in CORRECTED.get(kind, {}).items():
        assert ours.pop(key)[1] == value != theirs.pop(key, (0, None))[1]
    for key in ("name", "size_label", "basename", "finetune"):  # its guesses from the folder's name
        ours.pop(f"general.{key}", None), theirs.pop(f"general.{key}", None)
    for key in ours.keys() - theirs.keys():  # it leaves out what llama.cpp would assume
        value = ours.pop(key)[1]
        assumed = {"add_bos_token": False, "add_eos_token": False, "file_type": 32}
        assumed |= {"key_length": 16, "value_length": 16}
        assert (key, value) == (key, assumed.get(key.rpartition(".")[2]))
    assert ours == theirs


@every_kind
def test_llama_cpp_computes_what_transformers_does(kind, tiny, out):
    fx.convert(tiny(kind), out, to="float32")
    ids, found = llama_cpp.logits(out, PROMPT)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(tiny(kind))
    assert ids == tokenizer.encode(PROMPT) and len(ids) > 16
    assert distance(found, logits(tiny(kind), ids)) < 0.005


@every_kind
def test_the_way_back(kind, tiny, out, tmp_path):
    fx.convert(tiny(kind), out)
    summary = fx.convert(out, back := tmp_path / "back")
    assert not summary.notes
    before, after = read(tiny(kind)), read(back)
    assert after.keys() == before.keys()
    for name, tensor in before.items():  # Gemma's norms have had 1 added
        np.testing.assert_allclose(after[name].astype("f4"), tensor.astype("f4"), 0, 1e-7)

    original = transformers.PreTrainedTokenizerFast.from_pretrained(tiny(kind))
    tokenizer = transformers.AutoTokenizer.from_pretrained(back)
    for text in TEXTS:
        assert (ids := tokenizer.encode(text)) == original.encode(text)
        assert tokenizer.decode(ids, skip_special_tokens=True) == text
    assert (tokenizer.chat_template, tokenizer.eos_token) == (TEMPLATE, original.eos_token)
    ids = tokenizer.encode(PROMPT)
    assert distance(logits(back, ids), logits(tiny(kind), ids)) < 1e-5

    fx.convert(back, again := out.with_stem("again"))
    first, second = fx.load(out), fx.load(again)
    assert list(first) == list(second)
    assert all(np.array_equal(first[name], second[name]) for name in first)
    own = [key for key in first.metadata if not key.startswith(("general.name", "tokenizer."))]
    if kind != "gemma3-global":  # where the local base is of no use
        assert {key: second.metadata[key] for key in own} == {k: first.metadata[k] for k in own}


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in CORRECTED])
def test_the_way_back_from_upstreams_files(kind, tiny, upstream, tmp_path):
    fx.convert(upstream / f"{kind}.gguf", back := tmp_path / "back")
    ids = transformers.AutoTokenizer.from_pretrained(back).encode(PROMPT)
    assert ids == transformers.PreTrainedTokenizerFast.from_pretrained(tiny(kind)).encode(PROMPT)
    assert distance(logits(back, ids), logits(tiny(kind), ids)) < 1e-5


@every_kind
def test_the_config_as_transformers_5_saves_it(kind, tiny, copy, out):
    fx.convert(tiny(kind), out)
    transformers.AutoConfig.from_pretrained(folder := copy(kind)).save_pretrained(folder)
    assert kind == "gpt2" or "rope_parameters" in json.loads((folder / "config.json").read_text())
    fx.convert(folder, again := out.with_stem("again"))
    assert again.read_bytes() == out.read_bytes()


@pytest.mark.parametrize("kind", ["llama3", "qwen3moe", "gpt2", "gptneox"])
def test_a_quantised_file_runs_alike_on_both_sides_and_fine_tunes(kind, tiny, out, tmp_path):
    fx.convert(tiny(kind), out, to="q5_0")
    fx.convert(out, back := tmp_path / "back", to="float32")
    ids, found = llama_cpp.logits(out, PROMPT)
    # llama.cpp rounds activations to 8 bits, which is far less than what the weights have lost.
    assert distance(found, logits(back, ids)) < 0.4 * distance(found, logits(tiny(kind), ids))

    model, batch = loaded(back), torch.tensor([ids])
    optimiser, losses = torch.optim.SGD(model.parameters(), 0.05), []
    for _ in range(2):
        losses.append(model(batch, labels=batch).loss)
        losses[-1].backward(), optimiser.step()
    assert losses[1] < losses[0]
    model.save_pretrained(tmp_path / "tuned")
