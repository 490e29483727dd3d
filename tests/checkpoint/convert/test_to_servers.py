"""Folders to W4A16, MXFP4 and dynamic FP8, as compressed-tensors."""

import json

import numpy as np
import pytest

import floatx as fx
import tiny_models
from files import BF16, edit_json, read, write
from floatx.checkpoint import views
from support import assert_same_bits

DOWN = "model.layers.0.mlp.down_proj.weight"
OPTIONS = {
    "w4a16": {"format": "packed_int", "bits": 4},
    "mxfp4": {"format": "mxfp4", "recipe": "compressed-tensors"},
    "fp8_dynamic": {"format": "float8_e4m3fn", "block": -1, "recipe": "compressed-tensors"},
}


def folder_of(parent, **shapes):
    """A model that has only these layers."""
    (folder := parent / "dense").mkdir()
    tiny_models.dump(folder / "config.json", {"model_type": "llama"})
    tensors = {f"a.{name}_proj.weight": np.ones(shape, BF16) for name, shape in shapes.items()}
    write(folder / "model.safetensors", tensors)
    return folder


def schemes(folder):
    section = json.loads((folder / "config.json").read_text())["quantization_config"]
    return list(section["config_groups"].values())


def logits(folder):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    pytest.importorskip("compressed_tensors")
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values())
    with torch.no_grad():
        return model(torch.arange(12)[None]).logits.float()


def distance(theirs, ours):
    return (theirs - ours).norm() / ours.norm()


@pytest.mark.filterwarnings("error:transformers 5")
@pytest.mark.parametrize(
    ("kind", "dtype", "to", "overrides"),
    [
        ("smollm", "bfloat16", "w4a16", {}),
        ("phi3", "float16", "w4a16", {"lm_head.*": "w4a16"}),
        ("qwen2", "float32", "w4a16", {"*.o_proj.*": "keep"}),
        ("llama3", "bfloat16", "mxfp4", {}),
        ("qwen3", "bfloat16", "w4a16", {"*attn*": "mxfp4", "*.down_proj.*": "nvfp4"}),
        ("qwen3moe", "bfloat16", "w4a16", {}),
        ("qwen3moe", "bfloat16", "mxfp4", {}),
        ("mixtral", "bfloat16", "w4a16", {"*attn*": "mxfp4"}),
        ("mixtral", "bfloat16", "w4a16", {"*.experts.*": "keep"}),
        ("mixtral", "bfloat16", "mxfp4", {"*.experts.*": "keep"}),
    ],
)
def test_transformers_gives_the_decoded_models_logits(kind, dtype, to, overrides, tmp_path):
    source = tiny_models.make(kind, tmp_path / "dense", dtype)
    fx.convert(source, tmp_path / "out", to=to, overrides=overrides)
    fx.convert(tmp_path / "out", tmp_path / "decoded", to=dtype)
    assert distance(logits(tmp_path / "out"), logits(tmp_path / "decoded")) < 1e-6


@pytest.mark.parametrize(
    ("kind", "overrides"), [("smollm", {}), ("mixtral", {}), ("mixtral", {"*.experts.*": "keep"})]
)
def test_dynamic_fp8_differs_only_by_its_activations(kind, overrides, tmp_path):
    source, out = tiny_models.make(kind, tmp_path / "dense"), tmp_path / "out"
    fx.convert(source, out, to="fp8_dynamic", overrides=overrides)
    fx.convert(out, tmp_path / "decoded")
    ours = logits(tmp_path / "decoded")
    assert 0 < distance(logits(out), ours) < 0.2

    def weights_only(config):
        group = config["quantization_config"]["config_groups"]["group_0"]
        assert group.pop("input_activations").items() >= {("strategy", "token"), ("dynamic", True)}

    edit_json(out / "config.json", weights_only)
    assert distance(logits(out), ours) < 1e-6


@pytest.mark.parametrize("to", OPTIONS)
def test_bands_join_up_and_floatx_reads_them_back(to, tmp_path, rng, monkeypatch):
    monkeypatch.setattr(views, "PIECE_VALUES", 1)
    x, source = rng.normal(size=(301, 256)).astype(BF16), folder_of(tmp_path)
    write(source / "model.safetensors", {DOWN: x})
    summary = fx.convert(source, tmp_path / "out", to=to.upper())
    decoded = np.asarray(fx.load(tmp_path / "out")[DOWN])
    assert_same_bits(decoded, np.asarray(fx.quantize(x, **OPTIONS[to])))
    x = x.astype(np.float64)
    assert summary.errors[DOWN] == pytest.approx(np.linalg.norm(x - decoded) / np.linalg.norm(x))
    assert summary.tensors == {("bfloat16", to): 1} and not summary.notes


@pytest.mark.parametrize(("cols", "size"), [(256, 128), (576, 64), (96, 32)])
def test_groups_shrink_until_they_divide_every_row(cols, size, tmp_path):
    source = folder_of(tmp_path, o=(8, cols), down=(8, 1536), odd=(8, 48))
    summary = fx.convert(source, out := tmp_path / "out", to="w4a16")
    assert [scheme["weights"]["group_size"] for scheme in schemes(out)] == [size]
    assert read(out)["a.down_proj.weight_scale"].shape == (8, 1536 // size)
    assert summary.fallbacks == {
        "a.odd_proj.weight": "is dense: it needs rows of a multiple of 32, not 48"
    }
    assert [f"groups of {size} in place of 128" in n for n in summary.notes] == [True][: size < 128]


@pytest.mark.parametrize(
    ("to", "rows", "is_noted"),
    [("fp8", 192, True), ("fp8", 256, False), ("fp8_dynamic", 192, False)],
)
def test_a_note_on_blocks_that_straddle_q_k_and_v(to, rows, is_noted, tmp_path):
    source = folder_of(tmp_path, q=(256, 128), k=(rows, 128), v=(rows, 128), o=(100, 128))
    notes = fx.convert(source, tmp_path / "out", to=to, dry_run=True).notes
    assert len(notes) == is_noted
    assert all("vLLM" in n and "k_proj.weight has 192" in n and "fp8_dynamic" in n for n in notes)


def test_a_note_on_fused_layers_of_two_formats(tmp_path):
    source = folder_of(tmp_path, gate=(8, 128), up=(8, 128))
    (note,) = fx.convert(source, tmp_path / "out", to="w4a16", overrides={"*up*": "keep"}).notes
    assert note == "vLLM joins a.gate_proj and a.up_proj, and needs them in one format"


def test_a_warning_on_experts_of_two_formats(tmp_path):
    source = folder_of(tmp_path, **{f"experts.{i}.down": (8, 128) for i in range(2)})
    with pytest.warns(UserWarning, match="in several formats"):
        fx.convert(source, tmp_path / "out", to="w4a16", overrides={"*.1.*": "keep"})


@pytest.mark.parametrize("to", OPTIONS)
def test_refusals(to, tmp_path):
    source = folder_of(tmp_path)
    write(source / "model.safetensors", {DOWN: np.full((2, 32), np.nan, BF16)})
    with pytest.raises(ValueError, match=r"down_proj.weight' cannot .* \[0, 0\] is nan"):
        fx.convert(source, tmp_path / "out", to=to)
    for name in ("out.safetensors", "out.gguf"):
        with pytest.raises(ValueError, match="to a new folder"):
            fx.convert(tiny_models.make("smollm", tmp_path / name[4:]), tmp_path / name, to=to)
    edit_json(source / "config.json", lambda config: config.update(model_type="gpt2"))
    with pytest.raises(ValueError, match=f"no tensor would be written as {to}: .* Conv1D"):
        fx.convert(source, tmp_path / "out", to=to)
    assert not list(tmp_path.glob("out*"))
