import json
import os
import re
import shutil
import subprocess
import sys

import pytest

import floatx as fx
import tiny_models
from floatx._cli import main

OPTIONS = ["--text", "sample.txt", "--context", "32", "--chunks", "3", "--threads", "1"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("evaluate")
    (root / "sample.txt").write_text(tiny_models.prose(), "utf-8")
    tiny_models.make("llama3", root / "original")
    for to in ("q4_0", "q8_0"):
        fx.convert(root / "original", root / f"{to}.gguf", to=to)
    tiny_models.spoil(shutil.copy(root / "q4_0.gguf", root / "nan.gguf"), float("nan"))
    return root


@pytest.fixture
def evaluate(folder, capsys, monkeypatch):
    """Returns what was printed to each stream."""
    monkeypatch.chdir(folder)

    def run(*arguments, status=0):
        capsys.readouterr()
        assert main(["evaluate", *OPTIONS, "original", *map(str, arguments)]) == status
        out, err = capsys.readouterr()
        assert err.count("\n") == bool(status) and "\r" not in err
        return out, err

    return run


@pytest.fixture
def figures(monkeypatch):
    saved, figure = [], pytest.importorskip("matplotlib.figure").Figure
    save = figure.savefig
    monkeypatch.setattr(figure, "savefig", lambda f, *a, **k: (saved.append(f), save(f, *a, **k)))
    return saved


def cells(table):
    return [re.split(r"  +", line) for line in table.splitlines()]


def test_the_table_the_json_and_the_plot_agree(evaluate, figures, tmp_path):
    table, _ = evaluate("q8_0.gguf", "q4_0.gguf", "--plot", tmp_path / "kl.png")
    report = json.loads(evaluate("q8_0.gguf", "q4_0.gguf", "--json")[0])
    _, reference, *rows, _, (summary,) = cells(table)
    assert (reference[0], reference[2]) == (report["reference"]["name"], "reference")
    assert summary.startswith("45 tokens scored, in 3 chunks of 32 from sample.txt")
    assert [report[key] for key in ("tokens", "chunks", "context")] == [45, 3, 32]
    scales = {"kl": 1, "kl_99": 1, "same_top": 100, "perplexity": 1, "perplexity_ratio": 1}
    for (name, _, *row), model in zip(rows, report["models"], strict=True):
        assert (name, os.path.getsize(name)) == (model["name"], model["bytes"])
        for cell, (key, scale) in zip(row, scales.items(), strict=True):
            shown = [float(part.strip("()")) / scale for part in cell.split()]
            assert shown == pytest.approx([*model[key].values()], abs=model[key]["error"] / 15)

    (axes,) = figures[0].axes
    points = [bars.lines[0].get_xydata().tolist() for bars in axes.containers]
    assert points == [[[m["bytes"], m["kl"]["value"]]] for m in report["models"][::-1]]
    assert [name.get_text() for name in axes.get_legend().texts] == ["q4_0.gguf", "q8_0.gguf"]
    assert axes.get_yscale() == "log" and (tmp_path / "kl.png").read_bytes()[1:4] == b"PNG"


def test_a_broken_model_fails_after_the_others_are_shown(evaluate, figures, tmp_path):
    models = "nan.gguf", "q4_0.gguf", "original"
    table, error = evaluate(*models, "--plot", tmp_path / "kl.svg", status=1)
    assert error == "floatx: the logits of nan.gguf are not finite\n"
    assert cells(table)[2][2:] == ["not finite", "-", "-", "-", "-"]
    assert cells(table)[4][2] == "0 (0)" and "only GGUF files had int8" in table
    (axes,) = figures[0].axes
    assert axes.get_legend().texts[0].get_text() == "nan.gguf: not finite"
    assert (len(axes.containers), axes.get_yscale()) == (2, "linear")
    assert json.loads(evaluate("nan.gguf", "--json", status=1)[0])["models"][0]["kl"] is None


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such names")
@pytest.mark.filterwarnings("error")
def test_names_stay_text(evaluate, tmp_path):
    matplotlib = pytest.importorskip("matplotlib")
    name = shutil.copy("q4_0.gguf", "_$\\x$[red]重\x1b.gguf")
    with matplotlib.rc_context({"text.usetex": True}):
        table, _ = evaluate(name, "--plot", tmp_path / "kl.svg")
    assert r"_$\x$[red]重\x1b.gguf" in table
    assert r"_$\x$[red]\u91cd\x1b.gguf" in (tmp_path / "kl.svg").read_text("utf-8")
    assert json.loads(evaluate(name, "--json")[0])["models"][0]["name"] == name


def test_mistakes_get_one_message(evaluate):
    assert "absent.gguf: No such file" in evaluate("absent.gguf", status=1)[1]
    assert "absent.txt: No such file" in evaluate("x.gguf", "--text", "absent.txt", status=1)[1]
    assert "q4_0.gguf is not UTF-8" in evaluate("original", "--text", "q4_0.gguf", status=1)[1]


def test_the_plot_is_checked_first(evaluate):
    pytest.importorskip("matplotlib")
    assert "must end in" in evaluate("absent.gguf", "--plot", "kl", status=1)[1]


@pytest.mark.parametrize("absent", ["torch", "transformers"])
def test_without_the_extra(absent):
    code = f"""
import sys, floatx._cli
assert "torch" not in sys.modules
sys.modules[{absent!r}] = None
sys.exit(floatx._cli.main())"""
    command = [sys.executable, "-c", code, "evaluate", "a.gguf", "b.gguf", "--text", "c.txt"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr == "floatx: evaluate needs PyTorch and transformers; install floatx[torch]\n"
