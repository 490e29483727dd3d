"""Folders for mlx-lm, which judges them on its CPU back end."""

import json
import shutil

import numpy as np
import pytest

import floatx as fx
import tiny_models
from files import edit_json, read, write
from floatx.checkpoint import views
from support import assert_same_bits

TOKENS = np.arange(12)[None]
EMBEDDINGS = "model.embed_tokens.weight"
# mlx-lm takes GPT-2's inner size for granted, and uses Phi-3's long factors at any length.
FACTORS = [1 + i / 2 for i in range(6)]
CHANGES = {
    "gpt2": {"n_inner": 256},
    "phi3": {"rope_scaling": {"type": "longrope", "short_factor": FACTORS, "long_factor": FACTORS}},
}


def make(kind, folder, dtype="bfloat16", **changes):
    return tiny_models.make(kind, folder, dtype, **CHANGES.get(kind, {}), **changes)


def mlx_logits(folder):
    mx, utils = map(pytest.importorskip, ("mlx.core", "mlx_lm.utils"))
    mx.disable_compile()  # which on a CPU runs a C++ compiler
    with mx.stream(mx.cpu):
        logits = utils.load_model(folder)[0](mx.array(TOKENS))
        return np.array(logits.astype(mx.float32)), str(logits.dtype).rpartition(".")[2]


def logits(folder):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype="float32", output_loading_info=True
    )
    assert not any(report.values())
    with torch.no_grad():
        return model(torch.from_numpy(TOKENS)).logits.numpy()


def assert_runs_as_decoded(out, source, dtype="float32"):
    """The source's own config describes the decoded model."""
    fx.convert(out, decoded := out.with_name("decoded"), to="float32")
    shutil.copy(source / "config.json", decoded)
    (theirs, their_dtype), ours = mlx_logits(out), logits(decoded)
    assert their_dtype == dtype
    bound = {"float32": 1e-4, "float16": 0.01, "bfloat16": 0.08}[dtype]
    assert np.linalg.norm(theirs - ours) < bound * np.linalg.norm(ours)


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize(
    ("kind", "dtype", "to", "overrides"),
    [
        ("smollm", "float32", "mlx2", {}),
        ("llama3", "float32", "mlx3", {}),
        ("qwen2", "float32", "mlx5", {}),
        ("qwen3", "float32", "mlx4", {"*embed*": "mlx8", "*.o_proj.*": "keep"}),
        ("mistral", "float32", "mlx6", {}),
        ("mixtral", "float32", "mlx8", {"*.w2.*": "keep"}),
        ("qwen3moe", "float32", "mlx4", {"*.down_proj.*": "mlx6", "*.gate.*": "mlx8"}),
        ("gemma3-pairs", "float32", "mlx4", {}),
        ("phi3", "float32", "mlx4", {}),
        ("smollm", "bfloat16", "mlx4", {}),
        ("llama2", "float16", "mlx4", {}),
    ],
)
def test_mlx_lm_gives_the_decoded_models_logits(kind, dtype, to, overrides, tmp_path):
    source = make(kind, tmp_path / "dense", dtype)
    assert not fx.convert(source, tmp_path / "out", to=to, overrides=overrides).fallbacks
    assert_runs_as_decoded(tmp_path / "out", source, dtype)


@pytest.mark.parametrize("kind", ["llama3", "mixtral", "qwen3moe", "phi3"])
def test_a_config_as_transformers_5_saves_it(kind, tmp_path):
    source = make(kind, tmp_path / "dense", "float32")
    pytest.importorskip("transformers").AutoConfig.from_pretrained(source).save_pretrained(source)
    assert "rope_theta" not in config_of(source)
    fx.convert(source, tmp_path / "out", to="mlx4")
    assert_runs_as_decoded(tmp_path / "out", source)


@pytest.mark.parametrize("kind", ["llama3", "qwen3moe", "gpt2"])
def test_from_gguf(kind, tmp_path):
    source = make(kind, tmp_path / "dense")
    fx.convert(source, tmp_path / "a.gguf", to="q8_0")
    fx.convert(tmp_path / "a.gguf", tmp_path / "out", to="mlx8")
    theirs, ours = mlx_logits(tmp_path / "out")[0], logits(source)
    assert np.linalg.norm(theirs - ours) < 0.15 * np.linalg.norm(ours)


@pytest.mark.parametrize("is_published", [True, False])
def test_gpt2_is_turned_and_renamed(is_published, tmp_path):
    source = make("gpt2", tmp_path / "dense", "float32")
    tensors = read(source)
    if is_published:
        edit_json(source / "config.json", lambda config: config.pop("torch_dtype"))
        bare = {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()}
        write(source / "model.safetensors", bare | {"h.0.attn.bias": np.ones((1, 1, 4, 4), "f4")})
    summary = fx.convert(source, tmp_path / "out", to="mlx4", overrides={"*0.mlp.c_fc*": "keep"})
    assert (summary.tensors["float32", "mlx4"], summary.tensors["float32", "mlx8"]) == (7, 1)
    assert len(summary.dropped) == is_published

    for name, tensor in fx.load(tmp_path / "out").items():
        values = np.asarray(tensor)
        tensors[name.replace("model.", "transformer.")] = values.T if ".c_" in name else values
    write(source / "model.safetensors", tensors, {"format": "pt"})
    theirs, ours = mlx_logits(tmp_path / "out")[0], logits(source)
    assert np.linalg.norm(theirs - ours) < 1e-4 * np.linalg.norm(ours)


def test_gpt2_from_mlx_again(tmp_path):
    fx.convert(make("gpt2", tmp_path / "dense"), tmp_path / "eight", to="mlx8")
    fx.convert(tmp_path / "eight", tmp_path / "four", to="mlx4")
    eight, four = (
        {n: t.shape for n, t in fx.load(tmp_path / f).items()} for f in ("eight", "four")
    )
    assert eight == four


def test_tied_embeddings_under_the_output_layers_name(tmp_path):
    tensors = read(source := make("smollm", tmp_path / "dense"))
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    write(source / "model.safetensors", tensors)
    formats = fx.convert(source, tmp_path / "out", to="mlx4").formats
    assert formats["model.embed_tokens.weight"] == "mlx4" and "lm_head.weight" not in formats


def test_fused_experts_are_refused(tmp_path):
    tensors = read(source := make("qwen3moe", tmp_path / "dense"))
    fused = {"model.layers.0.mlp.experts.gate_up_proj": np.ones((12, 64, 64), "f4")}
    write(source / "model.safetensors", tensors | fused)
    with pytest.raises(ValueError, match="fused experts"):
        fx.convert(source, tmp_path / "out", to="mlx4")


def test_bands_join_up_and_floatx_reads_them_back(tmp_path, monkeypatch):
    monkeypatch.setattr(views, "PIECE_VALUES", 1)
    source = make("mixtral", tmp_path / "dense", intermediate_size=192)
    fx.convert(source, out := tmp_path / "out", to="MLX3")
    assert config_of(out)["quantization"] == {"group_size": 64, "bits": 3, "mode": "affine"}
    dense, packed, moe = read(source), fx.load(out), "model.layers.1.block_sparse_moe"
    for x, q in [
        (dense[EMBEDDINGS], packed[EMBEDDINGS]),
        (dense[f"{moe}.experts.2.w3.weight"], packed[f"{moe}.switch_mlp.up_proj.weight"][2]),
    ]:
        whole = fx.quantize(x, "packed_int", bits=3, symmetric=False, recipe="mlx")
        assert_same_bits(np.asarray(q), np.asarray(whole))


@pytest.mark.parametrize("is_tied", [True, False])
def test_an_output_layer_that_repeats_the_embeddings(is_tied, tmp_path):
    source = make("smollm", tmp_path / "dense", "float32")
    tensors = read(source)
    head = tensors[EMBEDDINGS] * (1 if is_tied else 2)
    write(source / "model.safetensors", tensors | {"lm_head.weight": head})
    summary = fx.convert(source, tmp_path / "out", to="mlx4")
    assert summary.dropped == ("lm_head.weight",) * is_tied
    assert config_of(tmp_path / "out")["tie_word_embeddings"] == is_tied
    assert_runs_as_decoded(tmp_path / "out", source)


def test_what_mlx_lm_may_not_load_is_said(tmp_path):
    source = make("mixtral", tmp_path / "dense", intermediate_size=64)
    edit_json(source / "config.json", lambda config: config.update(model_type="novel"))
    (source / "model.safetensors").rename(source / "weights.safetensors")
    with pytest.warns(UserWarning, match="but not of novel"):
        summary = fx.convert(source, tmp_path / "out", to="mlx4", dry_run=True)
    assert "rename weights.safetensors" in summary.notes[1]
    assert summary.fallbacks and all(".experts." in name for name in summary.fallbacks)


@pytest.mark.parametrize(
    ("to", "overrides", "message"),
    [
        ("mlx7", {}, "MLX has no mlx7, only mlx2, mlx3, mlx4, mlx5, mlx6, mlx8"),
        ("mlx4", {"*.o_proj.*": "w4a16"}, "cannot share a folder"),
        ("mlx4", {"*.experts.1.*": "mlx8"}, "need the same format"),
    ],
)
def test_refusals(to, overrides, message, tmp_path):
    source = make("mixtral", tmp_path / "dense")
    with pytest.raises(ValueError, match=message):
        fx.convert(source, tmp_path / "out", to=to, overrides=overrides)
    assert not (tmp_path / "out").exists()
