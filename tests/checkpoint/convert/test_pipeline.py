"""A diffusers pipeline converts whole to a folder, and is otherwise taken a component at a time."""

import json
import shutil

import pytest

import floatx as fx
from files import assert_same_tensors, contents, copy_of, edit_json, expected, read
from support import DATA

FIXTURE = DATA / "layouts" / "diffusers-pipeline"
ENCODER, WEIGHTS = "fp8-block-ragged-sharded", "diffusion_pytorch_model.safetensors"


@pytest.fixture
def pipeline(tmp_path):
    """The fixture, with a quantised text encoder besides."""
    folder = shutil.copytree(FIXTURE / "input", tmp_path / "pipeline")
    copy_of(ENCODER, folder).rename(folder / "text_encoder")
    more = {"text_encoder": ["transformers", "LlamaModel"], "safety_checker": [None, None]}
    edit_json(folder / "model_index.json", lambda index: index.update(more))
    return folder


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_it_is_not_one_checkpoint(out):
    message = f"is a diffusers pipeline.* {(FIXTURE / 'refuse.txt').read_text().strip()}, vae;"
    with pytest.raises(fx.FormatError, match=message):
        fx.load(FIXTURE / "input")
    with pytest.raises(fx.FormatError, match=message):
        fx.convert(FIXTURE / "input", out.with_suffix(".safetensors"))
    assert fx.load(FIXTURE / "input" / "vae").keys() == read(FIXTURE / "input" / "vae").keys()


def test_each_component_converts_as_it_would_alone(pipeline, out, tmp_path):
    summary = fx.convert(pipeline, out)
    for name in ("transformer", "vae", "text_encoder"):
        fx.convert(pipeline / name, tmp_path / name)
        assert contents(out / name) == contents(tmp_path / name)
    assert_same_tensors(read(out / "text_encoder"), expected(ENCODER))
    assert contents(out).keys() == contents(pipeline).keys()
    assert contents(out / "scheduler") == contents(pipeline / "scheduler")
    assert summary.files == {name: (out / name).stat().st_size for name in summary.files}
    assert list(summary.files)[-1] == "model_index.json" and not summary.notes


def test_resuming(pipeline, out, tmp_path):
    def stop(done, total):
        if (out / "vae" / WEIGHTS).exists():
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fx.convert(pipeline, out, progress=stop)
    assert not (out / "model_index.json").exists()
    assert fx.convert(pipeline, out) == fx.convert(pipeline, tmp_path / "reference")
    assert contents(out) == contents(tmp_path / "reference")


def test_other_copies_of_the_weights(pipeline, out):
    others = ["vae/diffusion_pytorch_model.fp16.safetensors", f"vae/{WEIGHTS}.index.fp16.json"]
    others += ["safety_checker/pytorch_model.bin", "single-file.safetensors"]
    (pipeline / "safety_checker").mkdir()
    for name in (*others, "safety_checker/config.json"):
        (pipeline / name).write_text("{}")
    summary = fx.convert(pipeline, out)
    assert summary.left_out == tuple(others)
    assert summary.notes == (
        "safety_checker/ has no safetensors, so the result has no weights for it",
    )


def test_a_component_that_has_only_a_variant(pipeline, out):
    vae, shard = pipeline / "vae", "diffusion_pytorch_model.fp16-00001-of-00001.safetensors"
    (vae / WEIGHTS).rename(vae / shard)
    index = {"weight_map": dict.fromkeys(read(vae), shard)}
    (vae / f"{WEIGHTS}.index.fp16.json").write_text(json.dumps(index))
    fx.convert(pipeline, out)
    assert contents(out / "vae").keys() == contents(vae).keys()


def test_overrides(pipeline, out):
    fx.convert(pipeline, out, overrides={"vae/*.to_q.weight": "f32", "*.to_q.weight": "f16"})
    for name, dtype in {"vae": "float32", "transformer": "float16"}.items():
        found = {t.dtype.name for key, t in read(out / name).items() if key.endswith("to_q.weight")}
        assert found == {dtype}
    with pytest.raises(ValueError, match="'vae/lm_head.weight' matches no matrix"):
        fx.convert(pipeline, out, overrides={"vae/lm_head.weight": "f16"})


@pytest.mark.parametrize("options", [{"to": "fp8"}, {"overrides": {"lm_head.*": "nvfp4"}}], ids=str)
def test_only_dense_formats(options, pipeline, out):
    with pytest.raises(ValueError, match="is a diffusers pipeline, which converts to"):
        fx.convert(pipeline, out, **options)


def test_a_bad_component_or_destination_is_refused_before_writing(pipeline, out):
    with pytest.raises(ValueError, match="within the source"):
        fx.convert(pipeline, pipeline / "dense")
    max((pipeline / "text_encoder").glob("*.safetensors")).unlink()
    with pytest.raises(fx.FormatError, match="which is missing"):
        fx.convert(pipeline, out)
    assert not out.exists()
