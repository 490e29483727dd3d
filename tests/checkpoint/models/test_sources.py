"""The many ways in which one model may be stored all give one GGUF file."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import floatx as fx
from files import BF16, FIXTURES, copy_of, edit_json, edit_tensors, fixture, read
from floatx.checkpoint import models, views
from floatx.checkpoint.contents import read_contents
from floatx.checkpoint.convert import write
from floatx.checkpoint.models.families import FAMILIES
from oracles import llama_cpp
from tiny_models import TEXTS, make

WEIGHTS = "model.safetensors"


def converted(folder, **options):
    fx.convert(folder, out := folder.with_name("converted.gguf"), **options)
    data = out.read_bytes()
    out.unlink()
    return data


def formats(path):
    return {n: getattr(t, "format", None) or t.dtype.name for n, t in fx.load(path).items()}


def rename(tensors, change):
    for name in list(tensors):
        tensors[change(name)] = tensors.pop(name)


def has_family(name):
    path = fixture(name) / "config.json"
    config = json.loads(path.read_text()) if path.exists() else {}
    return config.get("model_type") in FAMILIES and "num_hidden_layers" in config


@pytest.mark.parametrize("name", [name for name in FIXTURES if has_family(name)])
def test_a_quantised_model_has_the_tensors_of_its_dense_one(name, tmp_path):
    fx.convert(folder := copy_of(name, tmp_path), tmp_path / "dense", to="float32")
    ours, dense = (models.gguf_tensors(read_contents(p)) for p in (folder, tmp_path / "dense"))
    assert list(ours) == list(dense) and any(tensor.is_quantised for tensor in ours.values())
    for key, tensor in ours.items():
        for a, b in zip(views.bands(tensor), views.bands(dense[key]), strict=True):
            np.testing.assert_array_equal(np.asarray(a.values), np.asarray(b.values), key)


@pytest.mark.parametrize("to", ["bfloat16", "q4_0"])
@pytest.mark.parametrize(("kind", "format"), [("llama3", "fp8"), ("mixtral", "nvfp4")])
@pytest.mark.filterwarnings("ignore:transformers")
def test_from_fp8_and_nvfp4(kind, format, to, tiny, tmp_path):
    fx.convert(tiny(kind), small := tmp_path / "a" / kind, to=format)
    fx.convert(small, dense := tmp_path / "b" / kind, to="float32")
    assert converted(small, to=to) == converted(dense, to=to)


def test_blocks_from_save_are_rearranged_and_not_encoded_again(copy, out):
    folder = copy("llama3")
    tensors = {n: fx.quantize(t, "q4_0") if "proj" in n else t for n, t in read(folder).items()}
    fx.save(folder / WEIGHTS, tensors)
    assert not fx.convert(folder, out, overrides={"blk.*": "keep"}).errors
    ours, theirs = (
        fx.load(out)["blk.0.attn_k.weight"],
        tensors["model.layers.0.self_attn.k_proj.weight"],
    )
    assert ours.format == "q4_0"
    np.testing.assert_array_equal(ours.data[:4], theirs.data[[0, 8, 1, 9]])


@pytest.mark.parametrize("style", ["mlx", "joined"])
@pytest.mark.parametrize("kind", ["mixtral", "qwen3moe"])
def test_experts_that_are_stacked_already(kind, style, copy):
    wanted = converted(folder := copy(kind))
    parent = "block_sparse_moe" if kind == "mixtral" else "mlp"
    layers = ("w1", "w3", "w2") if kind == "mixtral" else ("gate_proj", "up_proj", "down_proj")

    def stack(tensors):
        for i in range(2):
            start = f"model.layers.{i}.{parent}"
            numbers = range(len(tensors[f"{start}.gate.weight"]))
            gate, up, down = (
                np.stack([tensors.pop(f"{start}.experts.{e}.{layer}.weight") for e in numbers])
                for layer in layers
            )
            if style == "mlx":
                stacks = {"gate": gate, "up": up, "down": down}
                tensors |= {f"{start}.switch_mlp.{k}_proj.weight": v for k, v in stacks.items()}
            else:
                tensors[f"{start}.experts.gate_up_proj"] = np.concatenate([gate, up], axis=1)
                tensors[f"{start}.experts.down_proj"] = down
        if style == "joined":
            rename(tensors, lambda name: name.replace(parent, "mlp"))

    edit_tensors(folder / WEIGHTS, stack)
    assert converted(folder) == wanted


@pytest.mark.parametrize("to", ["bfloat16", "float32", "q8_0"])
def test_experts_of_several_formats(to, copy):
    wanted = converted(folder := copy("mixtral"), to=to)
    name = "model.layers.0.block_sparse_moe.experts.2.w1.weight"
    edit_tensors(folder / WEIGHTS, lambda t: t.update({name: t[name].astype("f4")}))
    assert converted(folder, to=to) == wanted


def test_gpt2_as_it_is_published_and_as_quantisers_leave_it(copy):
    wanted = converted(folder := copy("gpt2"))

    def publish(tensors):
        rename(tensors, lambda name: name.removeprefix("transformer."))
        tensors |= {"h.0.attn.bias": np.ones((1, 1, 4, 4), "f4"), "h.0.attn.masked_bias": -1e4}

    edit_tensors(folder / WEIGHTS, publish)
    assert converted(folder) == wanted
    edit_tensors(folder / WEIGHTS, lambda t: t.update({n: t[n].T for n in t if ".c_" in n}))
    assert converted(folder) == wanted


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_gemma_with_a_vision_tower(prefix, copy, out):
    wanted = converted(folder := copy("gemma3"))
    tower = "vision_tower.vision_model.post_layernorm.bias"
    edit_tensors(folder / WEIGHTS, lambda t: rename(t, lambda n: n.replace("model.", prefix, 1)))
    edit_tensors(folder / WEIGHTS, lambda t: t.update({tower: np.ones(3, BF16)}))
    text = json.loads((folder / "config.json").read_text())
    del text["tie_word_embeddings"]
    outer = {"model_type": "gemma3", "architectures": ["Gemma3ForConditionalGeneration"]}
    (folder / "config.json").write_text(json.dumps(outer | {"text_config": text}))
    summary = fx.convert(folder, out)
    assert out.read_bytes() == wanted
    assert summary.dropped == (tower,) and "without the vision tower" in summary.notes[0]


def test_tied_embeddings(copy, out):
    wanted, name = converted(folder := copy("qwen3")), "model.embed_tokens.weight"
    edit_tensors(folder / WEIGHTS, lambda t: t.update({"lm_head.weight": t[name]}))
    assert converted(folder) == wanted
    assert fx.convert(folder, out, dry_run=True).dropped == ("lm_head.weight",)
    edit_tensors(folder / WEIGHTS, lambda t: t.pop(name))
    assert converted(folder) == wanted
    edit_tensors(folder / WEIGHTS, lambda t: t.update({name: -t["lm_head.weight"]}))
    fx.convert(folder, out)
    np.testing.assert_array_equal(fx.load(out)["output.weight"], -fx.load(out)["token_embd.weight"])


def test_tied_gptneox_gets_a_copy(tmp_path, out):
    fx.convert(make("gptneox", tmp_path / "tied", tie_word_embeddings=True), out)
    np.testing.assert_array_equal(fx.load(out)["output.weight"], fx.load(out)["token_embd.weight"])


def test_biases_of_zeros_are_dropped(copy):
    wanted = converted(folder := copy("llama2"))
    zeros = {"model.layers.0.mlp.up_proj.bias": np.zeros(96, "f2")}
    edit_tensors(folder / WEIGHTS, lambda tensors: tensors.update(zeros))
    assert converted(folder) == wanted


@pytest.mark.parametrize(
    ("stored", "there", "back"),
    [("bfloat16",) * 3, ("float16",) * 3, ("float32", "float16", "float16")],
)
def test_default_types(stored, there, back, tmp_path, out):
    fx.convert(make("gpt2", tmp_path / "model", stored), out)
    found = formats(out)
    assert found["blk.0.ffn_up.weight"] == found["token_embd.weight"] == there
    assert found["position_embd.weight"] == found["blk.0.ffn_up.bias"] == "float32"
    fx.convert(out, folder := tmp_path / "back")
    assert formats(folder)["transformer.h.0.mlp.c_fc.weight"] == back
    assert json.loads((folder / "config.json").read_text())["torch_dtype"] == back


@pytest.mark.parametrize("kind", ["mixtral", "gemma3", "gpt2", "phi3"])
def test_one_pass_gives_what_two_do(kind, tiny, out):
    options = {"to": "q4_0", "overrides": {"*.ffn_down*": "q5_1"}}
    fx.convert(tiny(kind), out, **options)
    fx.convert(tiny(kind), dense := out.with_stem("dense"))
    assert converted(dense, **options) == out.read_bytes()


@pytest.mark.parametrize("kind", ["llama3", "gptneox", "gpt2", "qwen3moe"])
def test_bands_join_up(kind, tiny, tmp_path, out, monkeypatch):
    def there_and_back(name):
        fx.convert(tiny(kind), there := tmp_path / f"{name}.gguf", to="q8_0")
        fx.convert(there, tmp_path / name)
        return there.read_bytes(), (tmp_path / name / WEIGHTS).read_bytes()

    wanted = there_and_back("whole")
    monkeypatch.setattr(views, "PIECE_VALUES", 1)
    monkeypatch.setattr(views, "_BAND_ROWS", 7)
    assert there_and_back("banded") == wanted


def test_back_to_fp8(tiny, out, tmp_path):
    fx.convert(tiny("llama2"), out)
    fx.convert(out, tmp_path / "a", to="fp8"), fx.convert(tiny("llama2"), tmp_path / "b", to="fp8")
    a, b = fx.load(tmp_path / "a"), fx.load(tmp_path / "b")
    assert all(np.array_equal(np.asarray(a[n], "f4"), np.asarray(b[n], "f4")) for n in b)
    assert a["model.layers.0.self_attn.k_proj.weight"].format == "float8_e4m3fn"


def test_llama_3s_own_scaling_comes_back_by_name(copy, out, tmp_path):
    scaling = {"rope_type": "llama3", "factor": 32.0, "original_max_position_embeddings": 8192}
    scaling |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    folder = copy("llama3")
    edit_json(folder / "config.json", lambda c: c.update(rope_scaling=scaling, rope_theta=5e5))
    fx.convert(folder, out), fx.convert(out, tmp_path / "back")
    assert json.loads((tmp_path / "back" / "config.json").read_text())["rope_scaling"] == scaling


def test_neither_way_imports_pytorch(tiny, out, tmp_path):
    script = (
        "import sys, floatx as fx; _, a, b, c = sys.argv; fx.convert(a, b, to='q8_0'); "
        "fx.convert(b, c); print(*{name.partition('.')[0] for name in sys.modules})"
    )
    command = [sys.executable, "-c", script, tiny("llama2"), out, tmp_path / "back"]
    modules = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert "floatx" in modules
    assert not {"torch", "transformers", "tokenizers", "sentencepiece", "gguf"} & set(modules)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_sources_pages_do_not_pile_up(copy, out, monkeypatch):
    def note(done, total):
        mapping = Path("/proc/self/smaps").read_text().partition(str(folder / WEIGHTS))[2]
        resident.append(int(mapping.partition("Rss:")[2].split()[0]) << 10 if mapping else 0)

    folder, resident, embeddings = copy("qwen3"), [], np.ones((1 << 18, 64), "f4")
    edit_tensors(folder / WEIGHTS, lambda t: t.update({"model.embed_tokens.weight": embeddings}))
    monkeypatch.setattr(write, "_RESIDENT_BYTES", 1 << 20)
    fx.convert(folder, out, config={"vocab_size": len(embeddings)}, progress=note)
    assert 0 < max(resident) < embeddings.nbytes / 2


def test_a_published_model(out):
    try:
        fx.convert("HuggingFaceTB/SmolLM2-135M-Instruct", out, to="q8_0")
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    tokenizer = pytest.importorskip("tokenizers").Tokenizer.from_pretrained(
        "HuggingFaceTB/SmolLM2-135M-Instruct"
    )
    assert llama_cpp.ids(out, "\n".join(TEXTS)) == tokenizer.encode("\n".join(TEXTS)).ids
    _, logits = llama_cpp.logits(out, "The capital of France is")
    assert tokenizer.decode([logits.argmax()]) == " Paris"
