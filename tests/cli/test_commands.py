import json
import os
import subprocess
import sys

import gguf
import numpy as np
import pytest

import floatx as fx
from files import FP8, assert_same_tensors, expected, fixture, read, write, write_gguf
from floatx._cli import main


@pytest.fixture
def floatx(capsys):
    def run(*arguments, status=0):
        assert main(list(map(str, arguments))) == status
        out, err = capsys.readouterr()
        assert err.count("\n") == bool(status)
        return err if status else out

    return run


def words(text):
    return [line.split() for line in text.splitlines()]


def test_convert(floatx, tmp_path):
    out = tmp_path / "out"
    plan = floatx("convert", fixture("fp8-per-tensor"), out, "--dry-run")
    assert not out.exists()
    assert ["7", "float8_e4m3fn", "to", "bfloat16"] in words(plan)
    report = floatx("convert", fixture("fp8-per-tensor"), out, "--to", "BFloat16")
    assert_same_tensors(read(out), expected("fp8-per-tensor"))
    size = f"({sum(path.stat().st_size for path in out.iterdir()):,} bytes"
    assert size in plan and size in report
    assert "already holds" in floatx("convert", fixture("fp8-per-tensor"), out, status=1)


def test_convert_ends_with_size_and_error(floatx, tmp_path):
    overrides = ["--override", "*.q_proj.*=keep", "--override", "*.self_attn.*=fp8"]
    report = floatx("convert", fixture("ct-int8"), tmp_path, "--to", "nvfp4", *overrides)
    assert {("3", "float8_e4m3fn"), ("3", "nvfp4")} <= {(w[0], w[-1]) for w in words(report) if w}
    *_, size, error = report.splitlines()
    assert size.startswith("Wrote") and "bits a value" in size
    assert error.startswith("Relative RMS error") and "over 6 encoded" in error


def test_a_warning_is_one_line(tmp_path, capsys):
    assert main(["convert", str(fixture("mlx-affine-experts")), str(tmp_path), "--to=nvfp4"]) == 0
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("floatx: warning: ") and "--override '*.experts.*=keep'" in line


def test_the_progress_bar(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    assert main(["convert", str(fixture("fp8-block")), str(tmp_path)]) == 0
    assert "kB" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["inspect", "absent.gguf"], "floatx: absent.gguf: No such file or directory\n"),
        (["inspect", "."], "holds no safetensors or GGUF file"),
        (["convert", fixture("comfy-quant-fp8"), "out"], "must end in .safetensors"),
        (["convert", fixture("fp8-block"), "out.gguf"], "has no tokenizer"),
        (["convert", fixture("fp8-block"), "out", "--to", "bfloat"], "did you mean bfloat16"),
        (["convert", fixture("fp8-block"), "out", "--to", "tcq3"], "does not write tcq3"),
        (["convert", fixture("fp8-block"), "out", "--threads", "0"], "threads must be"),
        (["compare", fixture("fp8-block"), fixture("comfy-quant-fp8")], "no tensor in common"),
    ],
)
def test_errors_are_one_line(arguments, message, floatx, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert message in floatx(*arguments, status=1)
    assert not list(tmp_path.iterdir())


def test_inspect_gguf(floatx, tmp_path):
    blocks = (np.zeros((3, 288), np.uint8), "Q4_K")
    path = write_gguf(tmp_path / "m.gguf", {"a": blocks, "b": blocks, "norm": np.ones(8, "f4")})
    report = json.loads(floatx("inspect", path, "--json"))
    assert report["tensors"][0] == {
        **{"name": "a", "shape": [3, 512], "format": "q4_k"},
        **{"values": 1536, "bytes": 864, "bits_per_value": 4.5},
    }
    assert report["formats"] == {
        "q4_k": {"tensors": 2, "values": 3072, "bytes": 1728, "bits_per_value": 4.5},
        "float32": {"tensors": 1, "values": 8, "bytes": 32, "bits_per_value": 32},
    }
    assert report["total"]["bytes"] == 1760
    assert ["a", "3", "x", "512", "q4_k", "4.50", "864", "B"] in words(floatx("inspect", path))


def test_inspect_counts_scales_with_their_weight(floatx):
    report = json.loads(floatx("inspect", fixture("ct-mxfp4"), "--json"))
    assert report["formats"]["mxfp4"]["bits_per_value"] == 4.25
    raw = json.loads(floatx("inspect", fixture("ct-mxfp4"), "--json", "--raw"))
    assert {tensor["name"] for tensor in raw["tensors"]} == read(fixture("ct-mxfp4")).keys()


def test_inspect_leads_with_the_model(floatx, tmp_path):
    def fill(writer):
        writer.add_name("[red]\x1b[2J\nname")
        writer.add_block_count(4), writer.add_context_length(8192), writer.add_file_type(15)
        writer.add_chat_template([{"name": n, "template": "{{ x }}"} for n in ("default", "rag")])
        writer.add_string("quantize.imatrix.file", "i.gguf")
        writer.add_uint32("quantize.imatrix.chunks_count", 1)

    path = write_gguf(tmp_path / "m.gguf", {"w": (np.zeros((3, 288), np.uint8), "Q4_K")}, fill)
    assert floatx("inspect", path).splitlines()[:8] == [
        r"Name           [red]\x1b[2J\nname",
        "Architecture   llama, 4 layers",
        f"Size           {path.stat().st_size / 1000:.3g} kB, 1,536 values",
        "Bits           4.50 a value, 100% of them q4_k; labelled Q4_K_M",
        "Context        8,192 tokens",
        "Chat template  rag, default",
        "Importance     i.gguf, 1 chunk",
        "llama.cpp      mainline does not load it:",
    ]
    report = json.loads(floatx("inspect", path, "--json"))
    assert report["model"]["chat_templates"]["rag"] == "{{ x }}"
    assert report["model"]["importance"]["chunks"] == 1
    assert report["llama_cpp"]["loads"] == "no"


@pytest.mark.parametrize("odd", ["text", 1.5, -1, 0, True, [1, 2], ["a"]], ids=repr)
def test_inspect_passes_over_odd_metadata(odd, floatx, tmp_path):
    keys = ["general.name", "general.type", "general.file_type", "quantize.imatrix.file"]
    keys += [f"llama.{key}" for key in ("block_count", "context_length", "attention.head_count")]
    keys += [f"tokenizer.{key}" for key in ("chat_template", "ggml.tokens", "ggml.scores")]

    def fill(writer):
        writer.add_tokenizer_model("llama")
        for key in keys:
            writer.add_key_value(key, odd, gguf.GGUFValueType.get_type(odd))

    tensors = {"token_embd.weight": np.ones((2, 2), "f4")}
    assert "does not load" in floatx("inspect", write_gguf(tmp_path / "m.gguf", tensors, fill))
    settings = ("model_type", "text_config", "max_position_embeddings", "chat_template")
    for name in ("config.json", "tokenizer_config.json"):
        (tmp_path / name).write_text(json.dumps(dict.fromkeys(settings, odd)))
    write(tmp_path / "model.safetensors", tensors)
    assert "would refuse it" in floatx("inspect", tmp_path, "--raw")


def layers(scale=1):
    return {f"blk.{i}.w": np.full((1, 2), 1 + scale * i, "f4") for i in range(12)}


def test_inspect_folds_layers(floatx, tmp_path):
    halves = {f"blk.{i}.w": np.ones((1, 2), "f2") for i in (3, 7, 8)}
    path = write_gguf(tmp_path / "m.gguf", layers() | halves | {"blk.0.lone": np.ones(1, "f4")})
    assert [row for row in words(floatx("inspect", path)) if row and "blk" in row[0]] == [
        ["blk.*.w", "1", "x", "2", "float32", "32.00", "72", "B", "9", "0-2,4-6,9-11"],
        ["blk.*.w", "1", "x", "2", "float16", "16.00", "12", "B", "3", "3,7-8"],
        ["blk.0.lone", "1", "float32", "32.00", "4", "B"],
    ]
    assert floatx("inspect", path, "--all").count("blk.") == 13
    assert len(json.loads(floatx("inspect", path, "--json"))["tensors"]) == 13


def test_compare_folds_layers_and_weighs(floatx, tmp_path):
    extra = {f"blk.{i}.old": np.ones(1, "f4") for i in range(2)}
    a = write_gguf(tmp_path / "a.gguf", layers(0) | extra)
    b = write_gguf(tmp_path / "b.gguf", layers())
    sums = {"blk.3.w.in_sum2": np.ones((1, 2), "f4"), "blk.3.w.counts": np.ones((1, 1), "f4")}
    imatrix = ["--imatrix", write_gguf(tmp_path / "i.gguf", sums)]
    text = floatx("compare", a, b)
    assert "and 2 more" in text and "blk.1.w" not in text and "rank files wrongly" in text
    assert "Not compared: blk.*.old (2 tensors) is only in A" in text
    assert all(name in floatx("compare", a, b, "--all") for name in layers() | extra)
    assert ["blk.*.w", "float32", "12", "6.49", "3"] in words(floatx("compare", a, b, *imatrix))
    report = json.loads(floatx("compare", a, b, *imatrix, "--json"))
    assert report["weighted_error"] == report["kinds"][0]["weighted_error"] == 3
    assert [t["layer"] for t in report["tensors"] if "weighted_error" in t] == [3]


def test_names_stay_text(floatx, tmp_path):
    name = "[red]$\\frac$\x1b[2J\nx" + "y" * 300
    shown = name.replace("\x1b", "\\x1b").replace("\n", "\\n")
    path = write(tmp_path / "m.safetensors", {name: np.ones(1, FP8)})
    assert shown in floatx("inspect", path)
    assert json.loads(floatx("inspect", path, "--json"))["tensors"][0]["name"] == name
    assert shown in floatx("compare", path, path)


def test_compare(floatx, tmp_path):
    a = {
        "near": [3, 4],
        "far": [3, 4],
        "same": [np.nan, np.inf],
        "nan": [1],
        "cut": [1],
        "old": [1],
    }
    b = a | {"near": [3, 4.5], "far": [0, 4], "nan": [np.nan], "cut": [1, 1]}
    del b["old"]
    paths = [
        write(tmp_path / f"{i}.safetensors", {k: np.float32(v) for k, v in tensors.items()})
        for i, tensors in enumerate((a, b))
    ]
    report = json.loads(floatx("compare", *paths, "--json"))
    assert [(t["name"], t["relative_error"], t["max_error"]) for t in report["tensors"]] == [
        ("nan", None, None),
        ("far", pytest.approx(0.6), 3),
        ("near", pytest.approx(0.1), 0.5),
        ("same", 0, 0),
    ]
    assert report["unmatched"] == {
        "cut": "has shape (1,) in A and (2,) in B",
        "old": "is only in A",
    }
    assert "weighted_error" not in report.keys() | report["tensors"][0].keys()
    assert [row[0] for row in words(floatx("compare", *paths))[1:5]] == [
        "nan",
        "far",
        "near",
        "same",
    ]


@pytest.mark.parametrize("size", [1e-42, 1e-24, 1, 1e20, 6e37])
def test_compare_at_any_magnitude(size, floatx, tmp_path):
    a, b = np.float32([3, 4]) * np.float32(size), np.float32([-3, 4]) * np.float32(size)
    paths = [write(tmp_path / f"{i}.safetensors", {"w": w}) for i, w in enumerate((a, b))]
    assert json.loads(floatx("compare", *paths, "--json"))["relative_error"] == pytest.approx(1.2)


def test_compare_across_kinds_with_a_plot(floatx, tmp_path, rng):
    pytest.importorskip("matplotlib")
    x = rng.normal(size=(1100, 2048)).astype(np.float32)
    q, plot = fx.quantize(x, "nvfp4"), tmp_path / "errors.png"
    fx.save(tmp_path / "b.safetensors", {"$\\w$": q})
    paths = write_gguf(tmp_path / "a.gguf", {"$\\w$": x}), tmp_path / "b.safetensors"
    (tensor,) = json.loads(floatx("compare", *paths, "--json", "--plot", plot))["tensors"]
    error = x.astype(np.float64) - np.asarray(q)
    assert tensor["rms_error"] == pytest.approx(np.sqrt(np.mean(error**2)), rel=1e-5)
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("name", "message"), [("errors", "must end in"), ("absent/errors.png", "cannot go in")]
)
def test_a_plot_is_checked_first(name, message, floatx, tmp_path):
    pytest.importorskip("matplotlib")
    assert message in floatx("compare", "absent", "absent", "--plot", tmp_path / name, status=1)


@pytest.mark.filterwarnings("error")
def test_plotted_names_stay_text(floatx, tmp_path):
    matplotlib = pytest.importorskip("matplotlib")
    path = write(tmp_path / "m.safetensors", {"é重\x1b_$x$": np.ones(1, "f4")})
    with matplotlib.rc_context({"text.usetex": True}):
        floatx("compare", path, path, "--plot", tmp_path / "errors.svg")
    assert r"é\u91cd\x1b_$x$" in (tmp_path / "errors.svg").read_text("utf-8")


@pytest.mark.filterwarnings("error")
def test_the_plot_names_the_files_and_has_a_cell_for_each_layer(floatx, tmp_path, monkeypatch):
    figures = []
    figure = pytest.importorskip("matplotlib.figure").Figure
    save = figure.savefig
    monkeypatch.setattr(figure, "savefig", lambda f, *a, **k: (figures.append(f), save(f, *a, **k)))
    monkeypatch.chdir(tmp_path)
    write_gguf("$\\a$.gguf", layers(0))
    write_gguf("b重.gguf", layers() | {"blk.5.w": np.float32([[np.nan, 1]])})
    floatx("compare", "$\\a$.gguf", "b重.gguf", "--plot", "errors.pdf")
    assert figures[0].get_suptitle() == "Error of b\\u91cd.gguf\nagainst $\\a$.gguf"
    (image,) = (image for axes in figures[0].axes for image in axes.images)
    (row,) = image.get_array().tolist()
    assert row.pop(5) > image.norm.vmax
    assert row == pytest.approx([100 * i for i in range(12) if i != 5])


def test_a_closed_pipe_does_not_cost_the_plot(tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w", buffering=1) as pipe:
        monkeypatch.setattr("sys.stdout", pipe)
        path = str(fixture("fp8-block"))
        assert main(["compare", path, path, "--plot", str(tmp_path / "errors.png")]) == 1
    assert (tmp_path / "errors.png").read_bytes().startswith(b"\x89PNG")


def test_closed_standard_streams(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.stdout", None)
    monkeypatch.setattr("sys.stderr", None)
    assert main(["convert", str(fixture("fp8-block")), str(tmp_path)]) == 0
    sys.stdout.close(), sys.stderr.close()
    assert_same_tensors(read(tmp_path), expected("fp8-block"))


def test_every_command_takes_the_option_that_the_error_advises(floatx, tmp_path):
    codes = np.ones((1, 2), FP8)
    tensors = {"a.weight": codes, "a.weight_scale": np.float32(2), "b.weight": codes}
    path = write(tmp_path / "m.safetensors", tensors)
    for command in (["inspect"], ["compare", path], ["convert", path]):
        last = path.with_stem("out") if command[0] == "convert" else path
        assert "--allow-unscaled" in floatx(*command, last, status=1)
        assert "float8_e4m3fn" in floatx(*command, last, "--allow-unscaled")


@pytest.mark.parametrize("name", ["fp8-block", "mlx-affine4", "ct-int4"])
def test_converting_does_not_wait_for_ml_dtypes(name, tmp_path):
    """And what does need it works in a program that has not imported it."""
    code = """
import sys, floatx as fx, floatx._cli
assert floatx._cli.main() == 0 and "ml_dtypes" not in sys.modules
assert fx.dequantize(b"8", "float8_e4m3fn", dtype="bfloat16").tolist() == [1]"""
    arguments = ["convert", fixture(name), tmp_path]
    subprocess.run([sys.executable, "-c", code, *arguments], check=True)
    assert_same_tensors(read(tmp_path), expected(name))
