"""The GPT-2 example, on the real model."""

import runpy
import sys
from pathlib import Path

import pytest

pytest.importorskip("transformers")


def test_gpt2(monkeypatch, capsys):
    from huggingface_hub import snapshot_download

    example = runpy.run_path(Path(__file__).parents[2] / "examples" / "gpt2_linear.py")
    try:
        snapshot_download(example["MODEL"], allow_patterns=["config.json", "model.safetensors"])
    except OSError as error:
        pytest.skip(f"the Hub is unreachable: {error}")
    monkeypatch.setattr(sys, "argv", ["gpt2_linear.py", "iq4_k", "--tokens=8"])
    example["main"]()
    _, text, size, divergence = capsys.readouterr().out.splitlines()[-4:]
    assert "Paris" in text
    assert size == "48 layers take 48 MB, from 340 MB"
    assert 0 < float(divergence.split()[-1]) < 0.15
