"""The examples, on a tiny model."""

import io
import re
import runpy
from pathlib import Path

import pytest

import floatx as fx
import tiny_models

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def gguf(tiny, tmp_path_factory):
    path = tmp_path_factory.mktemp("examples") / "model.gguf"
    fx.convert(tiny("smollm"), path, to="q4_0")
    return str(path)


def test_chat(gguf, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
    runpy.run_path(str(EXAMPLES / "chat.py"))["main"](gguf)
    assert re.fullmatch(r"> .+\n> ", capsys.readouterr().out, re.DOTALL)


def test_lora(gguf, capsys):
    pytest.importorskip("peft")
    runpy.run_path(str(EXAMPLES / "lora.py"))["main"](gguf)
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", capsys.readouterr().out)]
    assert len(losses) == 12 and losses == sorted(set(losses), reverse=True)


def test_kv_cache(tmp_path, monkeypatch, capsys):
    folder = tiny_models.make("smollm", tmp_path / "model", head_dim=32)
    (text := tmp_path / "text").write_text("The quick brown fox. " * 100)
    monkeypatch.setattr("sys.argv", ["", f"--model={folder}", f"--text={text}", "--tokens=2"])
    runpy.run_path(str(EXAMPLES / "kv_cache.py"))["main"]()
    sizes = [float(size) for size in re.findall(r"(\S+) MB", capsys.readouterr().out)]
    assert len(sizes) == 4 and sizes == sorted(set(sizes), reverse=True)
