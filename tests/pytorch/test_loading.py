"""`load_model`, against transformers on the dense conversion of the same checkpoint."""

import json
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest

import floatx as fx
import tiny_models

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
fxt = pytest.importorskip("floatx.torch")

DATA = Path(__file__).parents[1] / "data"
IDS = torch.arange(24).view(2, 12) * 3 % 8
FRAGMENTS = ("fp8-block-fp4-experts", "fp8-mimo-qkv-slabs", "fp8-shards-one-scale")
MODELS = [
    config.parent
    for config in sorted(DATA.glob("*/*/input/config.json"))
    if "architectures" in config.read_text("utf-8") and config.parts[-3] not in FRAGMENTS
    if not (config.parents[1] / "refuse.txt").exists()
]


def check(source, tmp_path):
    """Returns the model, and what it warned of."""
    fx.convert(source, tmp_path / "dense", to="float32")
    dense = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "dense", dtype="float32")
    with warnings.catch_warnings(record=True) as caught, torch.no_grad():
        warnings.simplefilter("always")
        model = fxt.load_model(source, dtype="float32")
        logits, expected = model(IDS).logits, dense(IDS).logits
        assert (logits - expected).norm() < 1e-5 * expected.norm()
        model.save_pretrained(tmp_path / "saved")
        assert torch.equal(fxt.load_model(tmp_path / "saved")(IDS).logits, logits)
    assert model.generation_config.eos_token_id == dense.generation_config.eos_token_id
    return model, "".join(str(w.message) for w in caught if "left dense" in str(w.message))


@pytest.mark.parametrize("kind", [k for k in tiny_models.KINDS if not k.startswith("gemma3-")])
def test_every_family(kind, tiny, tmp_path):
    fx.convert(tiny(kind), tmp_path / "model.gguf", to="q4_0")
    model, warned = check(tmp_path / "model.gguf", tmp_path)
    matrices = [name for name, p in model.named_parameters() if p.ndim > 1]
    assert not warned and all(name.endswith(("gate.weight", "wpe.weight")) for name in matrices)


@pytest.mark.parametrize("kind", ["mixtral", "gpt2"])
@pytest.mark.parametrize("overrides", [{}, {"*ffn_up*": "q8_0"}, {"*attn_output*": "q8_0"}])
def test_files_that_are_mostly_dense(kind, overrides, tiny, tmp_path):
    fx.convert(tiny(kind), tmp_path / "model.gguf", to="float16", overrides=overrides)
    assert not check(tmp_path / "model.gguf", tmp_path)[1]


@pytest.mark.parametrize("folder", MODELS, ids=lambda folder: folder.parent.name)
def test_every_convention(folder, tmp_path):
    """Only routers and Llama 4's experts are decoded."""
    model, warned = check(folder, tmp_path)
    assert all(line.endswith(("Router", "Llama4TextExperts")) for line in warned.split("\n")[1:])
    assert warned or any(name.endswith("packed.data") for name in model.state_dict())


@pytest.mark.filterwarnings("ignore:transformers .* loads experts")
@pytest.mark.parametrize("kind", ["mixtral", "qwen3moe"])
def test_experts_that_lie_apart(kind, tiny, tmp_path):
    fx.convert(tiny(kind), tmp_path / "fp8", to="fp8")
    model, warned = check(tmp_path / "fp8", tmp_path)
    assert not warned and not list(model.model.layers[0].mlp.experts.parameters())


@pytest.fixture(scope="module")
def gguf(tiny, tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "model.gguf"
    fx.convert(tiny("mixtral"), path, to="q8_0")
    return path


def test_weights_are_mapped_and_writes_stay_out_of_the_file(gguf):
    model, before = fxt.load_model(gguf, dtype=torch.bfloat16), gguf.read_bytes()
    table, head = model.get_input_embeddings().qarray.data, model.lm_head.qarray.data
    offsets = [before.index(data.numpy().tobytes()) for data in (table, head)]
    assert head.data_ptr() - table.data_ptr() == offsets[1] - offsets[0]
    model.load_state_dict(model.state_dict())
    head.zero_()
    logits = model(IDS).logits
    assert logits.dtype == torch.bfloat16 and not logits.any() and gguf.read_bytes() == before


def test_generation_and_the_tokenizer(gguf, tiny):
    tokenizer, text = fxt.load_tokenizer(gguf), tiny_models.TEXTS[0]
    prompt = tokenizer(text, return_tensors="pt")
    assert prompt.input_ids[0].tolist() == fxt.load_tokenizer(tiny("mixtral"))(text).input_ids
    model = fxt.load_model(gguf)
    tokens = model.generate(**prompt, max_new_tokens=4, do_sample=False)
    assert torch.equal(model(tokens).logits[0, -5:-1].argmax(-1), tokens[0, -4:])


def test_a_model_compiles_whole(gguf):
    model = fxt.load_model(gguf, activations="int8")
    with torch.no_grad():
        compiled = torch.compile(model, fullgraph=True, backend="eager")
        assert torch.equal(compiled(IDS, use_cache=False).logits, model(IDS).logits)


def test_saving_over_the_folder_that_is_mapped(gguf, tmp_path):
    fxt.load_model(gguf).save_pretrained(tmp_path)
    model = fxt.load_model(tmp_path)
    expected = model(IDS).logits
    model.save_pretrained(tmp_path)
    for twin in (model, fxt.load_model(tmp_path)):
        assert torch.equal(twin(IDS).logits, expected)


def test_a_weight_that_transformers_rearranges_is_decoded(tiny, tmp_path, monkeypatch):
    from transformers import conversion_mapping
    from transformers.core_model_loading import Transpose, WeightConverter

    fx.convert(tiny("llama2"), tmp_path / "fp8", to="fp8")
    turn = WeightConverter("o_proj.weight", "o_proj.weight", [Transpose(0, 1)])
    monkeypatch.setattr(conversion_mapping, "get_checkpoint_conversion_mapping", lambda _: [turn])
    with pytest.warns(UserWarning, match="o_proj.weight: transformers changes it while loading"):
        attention = fxt.load_model(tmp_path / "fp8", dtype="float32").model.layers[0].self_attn
    stored = fx.load(tmp_path / "fp8")["model.layers.0.self_attn.o_proj.weight"]
    assert np.array_equal(attention.o_proj.weight.detach(), np.asarray(stored).T)
    assert isinstance(attention.q_proj, fxt.Linear)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 2}, "with 'model.layers.1.*which is missing"),
        ({"num_hidden_layers": 0}, "'model.layers.0.*has no place in a LlamaForCausalLM"),
        ({"intermediate_size": 96}, r"down_proj.weight' has shape \(64, 128\), not the"),
        ({"model_type": "alpaca"}, "model_type is 'alpaca', which transformers does not know"),
        (None, "has no config.json"),
    ],
)
def test_a_config_that_does_not_fit(changes, message, tmp_path):
    path = (
        shutil.copytree(DATA / "checkpoints/fp8-per-tensor/input", tmp_path / "m") / "config.json"
    )
    if changes:
        tiny_models.dump(path, json.loads(path.read_text("utf-8")) | changes)
    else:
        path.unlink()
    with pytest.raises(fx.FormatError, match=message):
        fxt.load_model(path.parent)


def test_converting_saved_experts_that_transformers_would_not_find(tiny, tmp_path):
    fx.convert(tiny("mixtral"), tmp_path / "a.gguf", to="q8_0")
    model = fxt.load_model(tmp_path / "a.gguf")
    model.save_pretrained(tmp_path / "saved")
    with pytest.warns(UserWarning, match="gate and up stay two stacks"):
        fx.convert(tmp_path / "saved", tmp_path / "dense", to="float32")
    logits = fxt.load_model(tmp_path / "dense")(IDS).logits
    torch.testing.assert_close(logits, model(IDS).logits, atol=1e-4, rtol=1e-4)
