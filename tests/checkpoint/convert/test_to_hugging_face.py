"""Hugging Face folders to block FP8 and NVFP4."""

import json

import numpy as np
import pytest

import floatx as fx
from files import BF16, assert_same_tensors, edit_json, expected, fixture, read, write
from floatx.checkpoint import views as _views
from support import DATA

LAYER = "model.layers.0"
DOWN = f"{LAYER}.mlp.down_proj.weight"
EXPERTS = "mlx-affine-experts"


def dense_folder(parent, name, **tensors):
    fx.convert(fixture(name), folder := parent / "dense")
    write(folder / "model.safetensors", expected(name) | tensors, {"format": "pt"})
    return folder


def formats(path):
    return {name: q.format for name, q in fx.load(path).items() if isinstance(q, fx.QArray)}


def quantisation(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize(
    ("name", "to"), [("fp8-block", "fp8"), ("ct-fp8-block", "fp8"), ("ct-nvfp4", "nvfp4")]
)
def test_the_bytes_are_those_of_the_loaders_own_library(name, to, tmp_path):
    original = np.load(DATA / "recipes" / f"{name}.npz")["source"].view(BF16)
    fx.convert(dense_folder(tmp_path, name, **{DOWN: original}), tmp_path / "out", to=to)
    ours, theirs = (
        {key: tensor for key, tensor in read(folder).items() if key.startswith(DOWN)}
        for folder in (tmp_path / "out", fixture(name))
    )
    assert_same_tensors(ours, theirs)


@pytest.mark.parametrize(
    ("name", "options", "method"),
    [
        ("fp8-block", {"to": "fp8"}, "fp8"),
        ("fp8-block", {"to": "fp8", "overrides": {"*.up_proj.*": "keep"}}, "fp8"),
        ("ct-fp8-block", {"to": "float8_e4m3fn"}, "compressed-tensors"),
        (
            "gptq-v2-asym",
            {"to": "nvfp4", "overrides": {"*.o_proj.*": "keep"}},
            "compressed-tensors",
        ),
        ("ct-int8", {"to": "nvfp4", "overrides": {"*attn*": "fp8"}}, "compressed-tensors"),
        (EXPERTS, {"to": "nvfp4", "overrides": {"*.experts.*": "keep"}}, "compressed-tensors"),
        (EXPERTS, {"to": "fp8", "overrides": {"*.experts.*": "keep"}}, "compressed-tensors"),
    ],
)
def test_transformers_loads_them(name, options, method, tmp_path):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    pytest.importorskip("compressed_tensors")
    fx.convert(fixture(name), tmp_path / "out", **options)
    fx.convert(tmp_path / "out", tmp_path / "decoded")
    assert quantisation(tmp_path / "out")["quant_method"] == method

    def logits(folder):
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype="bfloat16", output_loading_info=True
        )
        assert not any(report.values())
        with torch.no_grad():
            return model(torch.arange(12)[None]).logits.float()

    theirs, ours = logits(tmp_path / "out"), logits(tmp_path / "decoded")
    assert (theirs - ours).norm() < 0.01 * ours.norm()


@pytest.mark.parametrize(
    ("kind", "overrides"), [("llava", {}), ("llava", {"language*attn*": "fp8"}), ("bert", {})]
)
def test_layers_that_the_loader_renames_or_ties(kind, overrides, tmp_path):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    pytest.importorskip("compressed_tensors")
    sizes = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
    if kind == "bert":
        model = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=16, **sizes))
    else:
        config = transformers.LlavaConfig(
            text_config=transformers.LlamaConfig(vocab_size=16, **sizes),
            vision_config=transformers.CLIPVisionConfig(image_size=16, patch_size=8, **sizes),
        )
        model = transformers.LlavaForConditionalGeneration(config)
    model.bfloat16().save_pretrained(tmp_path / "dense")
    fx.convert(tmp_path / "dense", tmp_path / "out", to="nvfp4", overrides=overrides)
    fx.convert(tmp_path / "out", tmp_path / "decoded")

    def logits(folder):
        loaded, report = type(model).from_pretrained(folder, output_loading_info=True)
        assert not any(report.values())
        with torch.no_grad():
            return loaded(input_ids=torch.arange(12)[None]).logits.float()

    theirs, ours = logits(tmp_path / "out"), logits(tmp_path / "decoded")
    assert (theirs - ours).norm() < 0.01 * ours.norm()


@pytest.mark.parametrize(("to", "error"), [("fp8", 0.0265), ("nvfp4", 0.095)])
def test_bands_join_up_and_the_error_is_the_true_one(to, error, tmp_path, rng, monkeypatch):
    monkeypatch.setattr(_views, "PIECE_VALUES", 1)
    x = (rng.normal(size=(300, 208)) * np.arange(1, 301)[:, None]).astype(BF16)
    summary = fx.convert(dense_folder(tmp_path, "ct-int8", **{DOWN: x}), tmp_path / "out", to=to)
    q = fx.load(tmp_path / "out")[DOWN]
    whole = fx.quantize(x, q.format, block=q.block, recipe="compressed-tensors")
    assert np.array_equal(q, whole)
    x = x.astype(np.float64)
    true = np.linalg.norm(x - np.asarray(q)) / np.linalg.norm(x)
    assert summary.errors[DOWN] == pytest.approx(true) == pytest.approx(error, rel=0.05)
    assert summary.relative_error == pytest.approx(true, rel=1e-3)


def test_fused_layers_share_a_global_scale(tmp_path):
    fx.convert(fixture("awq-gemm"), tmp_path, to="nvfp4")
    scale = {n.split(".")[-2]: t.item() for n, t in read(tmp_path).items() if "global_scale" in n}
    assert scale["q_proj"] == scale["k_proj"] == scale["v_proj"] != scale["o_proj"]
    assert scale["gate_proj"] == scale["up_proj"] != scale["down_proj"]


def test_a_warning_on_experts_precedes_the_work(tmp_path):
    def progress(*_):
        assert len(caught) == 1

    with pytest.warns(UserWarning, match="wrong weights") as caught:
        summary = fx.convert(fixture(EXPERTS), tmp_path, to="nvfp4", progress=progress)
    assert caught[0].filename == __file__
    assert summary.notes[0] == str(caught[0].message)
    assert "overrides={'*.experts.*': 'keep'}" in summary.notes[0]


@pytest.mark.filterwarnings("error:transformers 5")
def test_no_warning_where_transformers_reads_the_experts(tmp_path):
    expert = {f"{LAYER}.mlp.experts.0.up_proj.weight": np.ones((128, 128), BF16)}
    source = dense_folder(tmp_path, "fp8-block", **expert)
    assert not fx.convert(source, tmp_path / "out", to="fp8", dry_run=True).notes
    keep = {"*.experts.*": "keep"}
    assert not fx.convert(source, tmp_path / "out", to="nvfp4", overrides=keep).notes


def test_defaults_and_fallbacks(tmp_path):
    kept = ["mlp.gate", "mlp.shared_expert_gate", "mlp.router", "visual.q_proj", "mystery"]
    extra = {f"{LAYER}.{name}.weight": np.ones((4, 16), "f2") for name in kept}
    extra |= {DOWN: np.ones((4, 24), BF16), f"{LAYER}.experts.up_proj": np.ones((2, 4, 16), BF16)}
    extra |= {f"{LAYER}.zero_proj.weight": np.zeros((3, 16), BF16)}
    source = dense_folder(tmp_path, "ct-int8", **extra)
    summary = fx.convert(source, out := tmp_path / "out", to="nvfp4")
    encoded = {name.split(".")[-2].removesuffix("_proj") for name in formats(out)}
    assert encoded == {*"qkvo", "gate", "up", "zero"}
    assert summary.fallbacks == {
        DOWN: "is dense: it needs rows of a multiple of 16, not 24",
        f"{LAYER}.mystery.weight": "is dense: floatx does not know it for a linear layer",
        f"{LAYER}.experts.up_proj": "is dense: it is not the weight of one linear layer",
    }
    assert {f"{LAYER}.{name}" for name in kept} < set(quantisation(out)["ignore"])
    unchanged = {name: t for name, t in read(source).items() if name not in formats(out)}
    assert_same_tensors({name: fx.load(out)[name] for name in unchanged}, unchanged)
    assert not np.asarray(fx.load(out)[f"{LAYER}.zero_proj.weight"]).any()

    fx.convert(source, tmp_path / "more", to="nvfp4", overrides={"*mystery*": "NVFP4"})
    assert formats(tmp_path / "more").keys() - formats(out).keys() == {f"{LAYER}.mystery.weight"}


@pytest.mark.parametrize("to", ["fp8", "nvfp4"])
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_a_value_that_cannot_be_encoded(value, to, tmp_path, monkeypatch):
    monkeypatch.setattr(_views, "PIECE_VALUES", 1)
    x = np.ones((300, 32), BF16)
    x[200, 5] = value
    source = dense_folder(tmp_path, "ct-int8", **{DOWN: x})
    with pytest.raises(ValueError, match=rf"down_proj.weight' cannot .* \[200, 5\] is {value}"):
        fx.convert(source, tmp_path / "out", to=to)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("out", {"to": "fp8", "overrides": {"q_proj": "keep"}}, "'q_proj' matches no matrix"),
        ("out", {"to": "fp8", "overrides": {"*": "keep"}}, "no tensor would be"),
        ("out", {"to": "fp8", "imatrix": "a.dat"}, "is for encoding to GGUF"),
        ("out.safetensors", {"to": "nvfp4"}, "to a new folder"),
    ],
)
def test_refusals(name, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        fx.convert(fixture("ct-int8"), tmp_path / name, **options)
    assert not list(tmp_path.iterdir())


def test_gpt2_has_no_layers_that_loaders_would_decode(tmp_path):
    source = dense_folder(tmp_path, "ct-int8")
    edit_json(source / "config.json", lambda config: config.update(model_type="gpt2"))
    with pytest.raises(ValueError, match="no tensor would be"):
        fx.convert(source, tmp_path / "out", to="fp8")
