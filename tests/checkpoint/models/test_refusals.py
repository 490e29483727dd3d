"""What cannot be converted faithfully is refused by name, and early."""

import json
import shutil
from fnmatch import fnmatch
from types import SimpleNamespace

import numpy as np
import pytest

import floatx as fx
from files import edit_json, edit_tensors, write_gguf
from floatx._cli import main
from floatx.checkpoint.contents import read_contents
from floatx.checkpoint.files import gguf
from floatx.checkpoint.files.stored import Header
from tiny_models import KINDS

YARN = KINDS["qwen2"].config["rope_scaling"]
UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """It has whichever folder is `hub.model`, and gives it out file by file."""

    def snapshot_download(model, revision, allow_patterns=("*",), ignore_patterns=()):
        hub.cache.mkdir(parents=True, exist_ok=True)
        for path in hub.model.iterdir():
            if any(fnmatch(path.name, pattern) for pattern in allow_patterns):
                shutil.copy(path, hub.cache)
        return hub.cache

    hub = SimpleNamespace()
    hub.cache = tmp_path / "models--owner--Tiny-1.5B" / "snapshots" / "0123"
    monkeypatch.setattr(
        pytest.importorskip("huggingface_hub"), "snapshot_download", snapshot_download
    )
    return hub


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("llama2", {"model_type": "mamba"}, "'mamba'.* it knows .*qwen3"),
        ("llama2", {"architectures": ["LlamaForSequenceClassification"]}, "generates text"),
        ("llama2", {"quantization_config": {"quant_method": "aqlm"}}, "'aqlm'"),
        (
            "llama2",
            {"architectures": ["XForCausalLM"], "auto_map": {"AutoModelForCausalLM": "x.X"}},
            "own code",
        ),
        ("llama2", {"hidden_act": "relu"}, "hidden_act is 'relu'"),
        ("llama2", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "'dynamic'"),
        ("llama2", {"rope_scaling": {"type": "linear"}}, "factor is None"),
        ("llama2", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama2", {"num_key_value_heads": 3}, "does not divide"),
        ("llama2", {"hidden_size": "64"}, "hidden_size is '64'"),
        ("llama2", {"rms_norm_eps": float("nan")}, "rms_norm_eps is nan"),
        ("llama2", {"vocab_size": 500}, "vocab_size is 500"),
        ("mistral", {"sliding_window": 64}, "sliding_window is 64.*max_position_embeddings=64"),
        ("phi3", {"sliding_window": 1023}, "sliding_window is 1023"),
        ("phi3", {"partial_rotary_factor": 1}, "long_factor.*8 positive numbers"),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}, "8"),
        ("qwen2", {"rope_scaling": YARN | {"beta_fast": 16}}, "beta_fast is 16"),
        ("qwen2", {"rope_scaling": YARN | {"attention_factor": 1.0}}, "attention_factor is 1.0"),
        ("qwen2", {"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "'llama3'"),
        ("qwen2", {"head_dim": 32}, "head_dim is 32"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("qwen3moe", {"norm_topk_prob": False}, "norm_topk_prob is False"),
        ("qwen3moe", {"norm_topk_prob": None}, "norm_topk_prob"),
        ("qwen3moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("gemma3", {"query_pre_attn_scalar": 16}, "query_pre_attn_scalar is 16"),
        ("gemma3", {"num_hidden_layers": 62}, "query_pre_attn_scalar is 32.*for 16"),
        ("gemma3-pairs", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"scale_attn_weights": None}, "scale_attn_weights"),
        ("gptneox", {"hidden_act": "relu"}, "hidden_act"),
    ],
)
def test_a_setting_is_refused_before_the_weights_come(kind, changes, message, copy, hub, out):
    hub.model = copy(kind)
    edit_json(hub.model / "config.json", lambda config: config.update(changes))
    with pytest.raises(fx.FormatError, match=message):
        fx.convert("owner/Tiny-1.5B", out)
    assert (hub.cache / "config.json").exists() and not list(hub.cache.glob("*.safetensors"))


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"to": "q9_k"}, ValueError),
        ({"to": "fp8"}, ValueError),
        ({"imatrix": "no", "to": "q4_0"}, OSError),
    ],
)
def test_so_is_an_option(options, error, tiny, hub, out):
    hub.model = tiny("llama2")
    with pytest.raises(error):
        fx.convert("owner/Tiny-1.5B", out, **options)
    assert not list(hub.cache.glob("*.safetensors"))


def test_so_is_a_destination_that_is_taken(tiny, hub, out):
    hub.model = tiny("llama2")
    out.write_text("mine")
    with pytest.raises(FileExistsError, match="already exists"):
        fx.convert("owner/Tiny-1.5B", out)
    assert not list(hub.cache.glob("*.safetensors")) and out.read_text() == "mine"


def test_a_model_from_the_hub_keeps_its_name(tiny, hub, out):
    hub.model = tiny("llama2")
    fx.convert("owner/Tiny-1.5B", out)
    assert fx.load(out).metadata["general.name"] == "Tiny-1.5B"


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("mistral", {"sliding_window": 512}),
        ("qwen2", {"sliding_window": 8, "use_sliding_window": False}),
        ("qwen2", {"sliding_window": 8, "use_sliding_window": True, "max_window_layers": 2}),
        ("qwen2", {"rope_scaling": YARN | {"beta_fast": 32.0, "attention_factor": None}}),
    ],
)
def test_a_setting_that_changes_nothing(kind, changes, tiny, out):
    fx.convert(tiny(kind), out), fx.convert(tiny(kind), other := out.with_stem("b"), config=changes)
    assert other.read_bytes() == out.read_bytes()


def test_the_ways_round_a_window(copy, out, capsys):
    edit_json((folder := copy("mistral")) / "config.json", lambda c: c.update(sliding_window=64))
    for setting, context in {"max_position_embeddings=64": 64, "sliding_window=null": 512}.items():
        assert main(["convert", str(folder), str(out), "--config", setting]) == 0
        assert fx.load(out).metadata["llama.context_length"] == context
        out.unlink()


def test_a_mistyped_setting_is_no_silence(tiny, out):
    with pytest.raises(ValueError, match="'max_position_embedings'.*has no such setting"):
        fx.convert(tiny("llama2"), out, config={"max_position_embedings": 64})


def test_amendments_need_a_change_of_sides(tiny, tmp_path):
    with pytest.raises(ValueError, match="between a Hugging Face model and GGUF"):
        fx.convert(tiny("llama2"), tmp_path / "out", config={"rope_theta": 1})
    with pytest.raises(TypeError, match="config must map"):
        fx.convert(tiny("llama2"), tmp_path / "out.gguf", config="config.json")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop(UP), f"'{UP}', which is missing"),
        (lambda t: t.pop("lm_head.weight"), "'lm_head.weight', which is missing"),
        (lambda t: t.update({UP: t[UP].T}), r"has shape \(64, 96\).* give \(96, 64\)"),
        (lambda t: t.update({UP: t[UP].astype("i4")}), "int32"),
        (lambda t: t.update({UP.replace("1", "2"): t[UP]}), "layers.2.* has no place"),
        (lambda t: t.update({UP[:-6] + "bias": t[UP][:, 0]}), "up_proj.bias' has no place"),
        (lambda t: t.update({UP[6:]: t[UP]}), "is a second"),
    ],
)
def test_tensors_that_do_not_fit_the_config(change, message, copy, out):
    edit_tensors((folder := copy("llama2")) / "model.safetensors", change)
    with pytest.raises(fx.FormatError, match=message):
        fx.convert(folder, out, dry_run=True)


@pytest.mark.parametrize("to", ["float16", "q8_0"])
def test_a_value_that_does_not_fit_leaves_nothing(to, copy, out):
    def spoil(tensors):
        tensors[name] = tensors[name].copy()
        tensors[name][1, 5] = 1e30

    name = "model.layers.0.self_attn.q_proj.weight"
    edit_tensors((folder := copy("llama2")) / "model.safetensors", spoil)
    with pytest.raises(ValueError, match=r"blk.0.attn_q.weight.*\[2, 5\]"):
        fx.convert(folder, out, to=to)
    assert list(out.parent.iterdir()) == [folder]


def test_any_damage_to_the_small_files_is_an_error_or_harmless(copy, out, rng):
    """Each round puts a value of some other type at one place of one JSON file."""

    def places(value):
        keys = value if isinstance(value, dict) else range(len(value))
        for key in list(keys)[:24]:
            yield value, key
            if isinstance(value[key], dict | list):
                yield from list(places(value[key]))[:40]

    values = (None, -1, 0, 2**31 - 1, 1e300, True, "x", "\ud800", [], [[]], {}, {"a": {}})
    n_refused = 0
    for folder in map(copy, ("phi3", "llama3", "gemma3")):
        for _ in range(60):
            path = rng.choice(sorted(folder.glob("*.json")))
            whole = json.loads(text := path.read_bytes())
            holder, key = (found := list(places(whole)))[rng.integers(len(found))]
            holder[key] = values[rng.integers(len(values))]
            path.write_text(json.dumps(whole))
            try:
                fx.convert(folder, out, dry_run=True)
            except fx.FormatError:
                n_refused += 1
            path.write_bytes(text)
    assert 30 < n_refused < 170


def with_metadata(path, changes):
    """A copy of a GGUF file. A change to None removes the key."""
    contents = read_contents(path)
    fields = {key: value for key, value in (contents.metadata | changes).items() if value}
    stored = [entry.data for entry in contents.table.values()]
    headers = [Header(e.name, e.format, e.shape, e.nbytes) for e in contents.table.values()]
    data = path.read_bytes()[stored[0].offset :]
    (changed := path.with_stem("changed")).write_bytes(gguf.header(headers, fields) + data)
    return changed


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("general.architecture", ("string", "falcon"), "'falcon'.* it knows"),
        ("general.architecture", None, "None.* it knows"),
        ("llama.block_count", None, "lacks the key llama.block_count"),
        ("llama.block_count", ("u32", 1), "'blk.1.attn_norm.weight' has no place"),
        ("llama.block_count", ("u32", 3), "'blk.2.attn_norm.weight', which is missing"),
        ("llama.attention.head_count", ("u32", [4, 2]), "head_count is .4, 2."),
        ("llama.attention.head_count", ("u32", 0), "is 0"),
        ("llama.attention.value_length", ("u32", 8), "value_length is 8"),
        ("llama.attention.scale", ("f32", 0.5), "attention.scale is 0.5"),
        ("llama.rope.dimension_count", ("u32", 8), "dimension_count is 8"),
        ("llama.rope.scaling.type", ("string", "other"), "'other'"),
        ("llama.rope.scaling.attn_factor", ("f32", 2.0), "attn_factor is 2.0"),
        ("tokenizer.ggml.model", ("string", "bert"), "'bert'"),
        ("tokenizer.ggml.scores", ("f32", [0.0]), "1 items for 640 tokens"),
        ("tokenizer.ggml.tokens", ("u32", 3), "array of str"),
    ],
)
def test_a_gguf_file_that_no_folder_matches(key, value, message, tiny, out, tmp_path):
    fx.convert(tiny("llama2"), out)
    with pytest.raises(fx.FormatError, match=message):
        fx.convert(with_metadata(out, {key: value and gguf.Value(*value)}), tmp_path / "back")
    assert not (tmp_path / "back").exists()


def test_what_the_way_back_passes_over_is_noted(tiny, out, tmp_path):
    fx.convert(tiny("llama2"), out)
    changes = {"llama.new": gguf.Value("u32", 1), "tokenizer.ggml.model": None}
    assert fx.convert(with_metadata(out, changes), tmp_path / "back").notes == (
        "the config has nothing for llama.new",
        "the file has no tokenizer, so neither has the folder",
    )


def test_phi_3_gets_its_window_back(tiny, out, tmp_path):
    fx.convert(tiny("phi3"), out)
    windowed = with_metadata(out, {"phi3.attention.sliding_window": gguf.Value("u32", 99)})
    fx.convert(windowed, tmp_path / "back")
    assert json.loads((tmp_path / "back" / "config.json").read_text())["sliding_window"] == 99


def test_more_tokens_than_embeddings(tiny, out, tmp_path):
    fx.convert(tiny("llama2"), out)
    changes = {f"tokenizer.ggml.{key}": None for key in ("scores", "token_type")}
    changes["tokenizer.ggml.tokens"] = gguf.Value("string", [*map(str, range(641))])
    with pytest.raises(fx.FormatError, match="641 tokens, and embeddings for only 640"):
        fx.convert(with_metadata(out, changes), tmp_path / "back")


def test_a_hub_id_without_its_owner(out):
    with pytest.raises(FileNotFoundError, match="OWNER/gpt2"):
        fx.convert("gpt2", out)


def test_a_gguf_file_that_is_no_model(tmp_path):
    path = write_gguf(tmp_path / "a.gguf", {"w": np.ones((2, 32), "f4")})
    with pytest.raises(fx.FormatError, match="not a whole model"):
        fx.convert(path, tmp_path / "back")
