"""`convert` with calibration, on tiny models."""

import json
import re
import shutil

import numpy as np
import pytest

import floatx as fx
import tiny_models
from floatx._cli import main
from floatx.checkpoint import views
from oracles import llama_cpp

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from floatx.calibrate import fitting, job, stage  # noqa: E402
from floatx.calibrate.evaluation import evaluate  # noqa: E402


@pytest.fixture
def calibrated(tiny, text, tmp_path):
    def convert(source, name="out.gguf", **options):
        options = dict(calibrate=text, calibration_tokens=2048, threads=1) | options
        source = tiny(source) if isinstance(source, str) else source
        return fx.convert(source, tmp_path / name, **options)

    return convert


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Its rows take every type."""
    folder = tmp_path_factory.mktemp("wide") / "model"
    return tiny_models.make("llama3", folder, hidden_size=256, intermediate_size=256)


def divergences(reference, paths, text):
    options = dict(context=256, chunks=4, activations="float32", threads=1)
    return [score.kl.value for score in evaluate(reference, paths, text, **options).models]


@pytest.mark.parametrize(
    ("kind", "source", "to", "suffix"),
    [
        *((kind, None, "q4_0", ".gguf") for kind in ("smollm", "qwen3moe", "gemma3-pairs", "gpt2")),
        ("phi3", None, "iq4_nl", ".gguf"),
        ("gptneox", "float32", "q4_1", ".gguf"),
        ("mixtral", "bfloat16", "q4_0", ".gguf"),
        ("llama3", "bfloat16", "w4a16", ""),
        ("mixtral", None, "mlx3", ""),
        ("smollm", None, "mlx4", ""),
        *(("qwen2", None, to, "") for to in ("mxfp4", "nvfp4", "fp8", "fp8_dynamic")),
    ],
)
def test_a_better_model_in_the_same_bytes(
    kind, source, to, suffix, calibrated, tiny, text, tmp_path, monkeypatch
):
    monkeypatch.setattr(views, "PIECE_VALUES", 1)
    paths = tmp_path / f"ours{suffix}", tmp_path / f"plain{suffix}"
    ours = calibrated(tiny(kind, source), paths[0].name, to=to)
    plain = fx.convert(tiny(kind, source), paths[1], to=to)
    assert (ours.nbytes, ours.formats, ours.notes) == (plain.nbytes, plain.formats, plain.notes)
    assert sorted(tmp_path.iterdir()) == sorted(paths)
    kl, plain_kl = divergences(tiny(kind), paths, text)
    assert kl < 0.9 * plain_kl


def test_the_models_own_text(calibrated, tiny, text, tmp_path):
    calls = []
    calibrated("llama3", to="q4_0", calibrate=True, progress=lambda *call: calls.append(call))
    kl, plain = divergences(tiny("llama3"), [tmp_path / "out.gguf", tiny("llama3", "q4_0")], text)
    assert kl < plain
    assert calls == sorted(calls) and len({total for _, total in calls}) == 1
    assert calls[-1][0] == calls[-1][1]


def test_a_size(calibrated, wide, text, tmp_path):
    mix = calibrated(wide, "mix.gguf", mix="Q3_K_M")
    planned = calibrated(wide, size=mix.nbytes, dry_run=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["mix.gguf"]
    sized = calibrated(wide, size=mix.nbytes)
    assert planned.formats == sized.formats and len(set(sized.formats.values())) > 3
    assert 0.99 * mix.nbytes <= (tmp_path / "out.gguf").stat().st_size <= mix.nbytes
    kl, mixed = divergences(wide, [tmp_path / "out.gguf", tmp_path / "mix.gguf"], text)
    assert kl < mixed
    assert np.isfinite(llama_cpp.logits(tmp_path / "out.gguf", "The quick fox")[1]).all()


def test_a_size_with_overrides_and_parts(calibrated, tmp_path):
    summary = calibrated("smollm", bits=8, overrides={"*_v.*": "q8_0"}, split_max_size="30KB")
    n_bytes = sum(path.stat().st_size for path in tmp_path.iterdir())
    assert 0.99 * summary.n_values <= n_bytes <= summary.n_values and len(summary.files) > 2
    assert summary.formats["blk.1.attn_v.weight"] == "q8_0"
    assert all(f"of-{len(summary.files):05}" in note for note in summary.notes)
    with pytest.raises(FileExistsError, match="already exists"):
        calibrated("smollm", bits=9, split_max_size="30KB")


def test_the_range_of_a_refused_size_is_possible(calibrated):
    with pytest.raises(ValueError, match="but not 1,000") as refusal:
        calibrated("llama3", size="1KB")
    for end in re.search(r"(\S+) to (\S+) bytes", str(refusal.value)).groups():
        n_bytes = int(end.replace(",", ""))
        assert 0.99 * n_bytes <= calibrated("llama3", size=n_bytes, dry_run=True).nbytes <= n_bytes
    with pytest.raises(ValueError, match="bits a value, but not"):
        calibrated("llama3", bits=16)


@pytest.mark.parametrize("stop", ["blk.1.ffn_up.weight", "output.weight", "writing"])
def test_it_resumes(stop, calibrated, tmp_path, monkeypatch):
    calibrated("llama3", "whole.gguf", bits=7)
    monkeypatch.setattr(fitting, "SAVE_SECONDS", 0)
    encode, encoded = stage.Stage.encode, []

    def noting(self, matrix, *rest):
        encoded.append(matrix.name)
        if matrix.name == stop:
            raise KeyboardInterrupt
        return encode(self, matrix, *rest)

    def progress(done, total):
        if stop == "writing" and done > 0.99 * total:
            raise KeyboardInterrupt

    monkeypatch.setattr(stage.Stage, "encode", noting)
    with pytest.raises(KeyboardInterrupt):
        calibrated("llama3", bits=7, progress=progress, save_imatrix=tmp_path / "imatrix")
    with pytest.raises(FileExistsError, match="had the options"):
        calibrated("llama3", bits=7, calibrate=True)
    first = {"blk.1.ffn_up.weight": ["blk.1.attn_q.weight"], "writing": []}.get(stop, [stop])
    stop, encoded[:] = None, []
    for step in ("survey", "costs"):
        monkeypatch.delattr(job, step)
    calibrated("llama3", bits=7, save_imatrix=tmp_path / "imatrix")
    assert encoded[:1] == first
    assert (tmp_path / "out.gguf").read_bytes() == (tmp_path / "whole.gguf").read_bytes()
    assert len([*tmp_path.iterdir()]) == 3


@pytest.mark.parametrize("kind", ["gpt2", "mixtral"])
def test_the_importance_matrix_is_llama_cpps(kind, calibrated, tiny, text, tmp_path, monkeypatch):
    ours, theirs, dense = tmp_path / "ours.gguf", tmp_path / "theirs.gguf", tiny(kind, "float32")
    chunks = torch.tensor(llama_cpp.ids(dense, text.read_text("utf-8"))[:2048]).view(4, 512)
    if kind == "mixtral":
        chunks[:, 0] = int(chunks[0, 0])  # BOS
    monkeypatch.setattr(job.passages, "from_file", lambda *_: chunks)
    calibrated(kind, to="q4_0", save_imatrix=ours)
    llama_cpp.run("llama-imatrix", "-m", dense, "-f", text, "-o", theirs, "-t", 1, "--chunks", 4)
    found = fx.load(ours)
    for name, sums in fx.load(theirs).items():
        if "gate_inp" not in name:
            assert found[name].size == sums.size
            assert np.linalg.norm(found[name].ravel() - sums.ravel()) < 0.02 * np.linalg.norm(sums)
    log = llama_cpp.log("llama-quantize", "--imatrix", ours, dense, tmp_path / "q.gguf", "IQ4_NL")
    assert "did not find weights for blk" not in log
    fallbacks = fx.convert(dense, tmp_path / "r.gguf", to="q4_0", imatrix=ours).fallbacks
    assert not any(name.startswith("blk") for name in fallbacks)


def test_an_expert_that_meets_no_token(calibrated, tmp_path):
    from safetensors.torch import load_file, save_file

    folder = tiny_models.make("mixtral", tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.0.block_sparse_moe.gate.weight"].zero_()
    save_file(tensors, folder / "model.safetensors")
    summary = calibrated(folder, to="q4_0")
    assert "6 of the matrices met no token" in summary.notes[-1] and summary.relative_error < 0.15


def test_a_weight_that_is_not_finite(calibrated, tiny, tmp_path):
    source = tiny_models.spoil(shutil.copy(tiny("llama3", "float32"), tmp_path), np.nan)
    with pytest.raises(ValueError, match=r"blk.0.ffn_norm.weight.* is nan"):
        calibrated(tmp_path / source, to="q4_0")
    assert len([*tmp_path.iterdir()]) == 1


def test_text_as_users_save_it(calibrated, text, tmp_path):
    lines = text.read_text("utf-8").replace("e ", "e\n")
    (tmp_path / "a").write_bytes(lines.encode())
    (tmp_path / "b").write_bytes(lines.replace("\n", "\r\n").encode("utf-8-sig"))
    for name in "ab":
        calibrated("gpt2", f"{name}.gguf", to="q4_0", calibrate=tmp_path / name)
    assert (tmp_path / "a.gguf").read_bytes() == (tmp_path / "b.gguf").read_bytes()


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        (dict(to="q4_0", calibrate="short"), ValueError, r"only \d tokens, .* at least 2,048"),
        (dict(to="q4_0", calibrate="absent"), FileNotFoundError, "absent"),
        (dict(to="q4_0", calibrate=5), TypeError, "True or a text file"),
        (dict(to="q4_0", calibration_tokens=10), ValueError, "2,048 to"),
        (dict(to="q4_0", calibrate=None), ValueError, "need calibration"),
        (dict(to="q4_0", imatrix="short"), ValueError, "takes no importance matrix"),
        (dict(to="q4_0", save_imatrix="short"), FileExistsError, "already exists"),
        (dict(to="q4_0", save_imatrix="out.gguf"), ValueError, "apart from the model"),
        (dict(to="mxfp4", name="m", save_imatrix="m/config.json"), ValueError, "apart from"),
        (dict(to="q4_0", save_imatrix=True), TypeError, "save_imatrix must"),
        (dict(to="q4_0", calibration_tokens="4096"), TypeError, "calibration_tokens must"),
        (dict(to="float16"), ValueError, "no tensor would be encoded"),
        ({}, ValueError, "give a format, a mix or a size"),
        (dict(mix="Q4_K_M", bits=5), ValueError, "takes no format or mix"),
        (dict(size=10**5, bits=5), ValueError, "not both"),
        (dict(bits=float("nan")), ValueError, "such as 3.5"),
        (dict(bits=6, name="folder"), ValueError, r"only a new \.gguf file"),
    ],
)
def test_refusals(options, kind, message, calibrated, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "short").write_text("a b")
    with pytest.raises(kind, match=message):
        calibrated("llama3", **options)
    assert [path.name for path in tmp_path.iterdir()] == ["short"]


def test_a_short_text_is_noted(calibrated):
    with pytest.warns(UserWarning, match="of the 100,000 tokens"):
        calibrated("gpt2", to="q4_0", calibration_tokens=100_000, dry_run=True)


def test_a_transposed_weight(calibrated):
    with pytest.raises(ValueError, match="held transposed"):
        calibrated("gpt2", "out", to="w4a16", overrides={"*attn.c_proj.weight": "w4a16"})


def test_a_copy_of_tied_embeddings(calibrated, tiny, tmp_path):
    from safetensors.torch import load_file, save_file

    path = shutil.copytree(tiny("smollm"), tmp_path / "model") / "model.safetensors"
    tensors = load_file(path)
    save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}, path)
    summary = calibrated(path.parent, "out", to="w4a16", overrides={"lm_head.weight": "w4a16"})
    assert "one is in lm_head.weight" in summary.notes[-1]


def test_settings_that_have_no_bearing(calibrated, tiny, tmp_path):
    calibrated("llama3", "clean.gguf", to="q4_0")
    folder = shutil.copytree(tiny("llama3"), tmp_path / "llama3")
    config = json.loads((folder / "config.json").read_bytes())
    idle = dict(attn_implementation="flash_attention_2", return_dict=False)
    tiny_models.dump(folder / "config.json", config | idle)
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.inference_mode():
            calibrated(folder, to="q4_0")
    finally:
        torch.set_default_dtype(torch.float32)
    assert (tmp_path / "out.gguf").read_bytes() == (tmp_path / "clean.gguf").read_bytes()


def test_too_little_memory(calibrated, monkeypatch):
    monkeypatch.setattr(job, "survey", lambda *_: torch.empty(1 << 60))
    with pytest.raises(MemoryError, match="fewer tokens"):
        calibrated("gpt2", to="q4_0")


def test_an_unknown_family(calibrated, tiny, tmp_path):
    folder = shutil.copytree(tiny("llama3"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_bytes())
    tiny_models.dump(folder / "config.json", config | {"model_type": "granite"})
    with pytest.raises(fx.FormatError, match="cannot be calibrated.*granite.*llama"):
        calibrated(folder, "out", to="w4a16")


def test_the_command_shows_its_choice(tiny, text, tmp_path, capsys):
    source, options = tiny("gpt2"), ["--bits", "14.5", "--calibrate", str(text), "--dry-run"]
    capsys.readouterr()
    assert main(["convert", str(source), str(tmp_path / "out.gguf"), *options]) == 0
    out, err = capsys.readouterr()
    assert re.search(r"block +attn_qkv +attn_output +ffn_up +ffn_down\n +0( +i?q\w+){4}\n", out)
    assert "token_embd.weight: " in out and "Would write" in out and not err
