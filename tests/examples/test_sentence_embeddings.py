"""The example that pools a real model's token embeddings."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

hub = pytest.importorskip("huggingface_hub")
pytest.importorskip("tokenizers")
torch = pytest.importorskip("torch")
safetensors = pytest.importorskip("safetensors")


def test_minilm_gives_pytorchs_cosines(monkeypatch, capsys):
    example = runpy.run_path(Path(__file__).parents[2] / "examples" / "sentence_embeddings.py")
    try:
        path = hub.hf_hub_download(example["MODEL"], "model.safetensors")
    except OSError as error:
        pytest.skip(f"the Hub is unreachable: {error}")
    monkeypatch.setattr(sys, "argv", ["sentence_embeddings.py", "rowwise8", "rowwise4"])
    example["main"]()
    lines = [line.split() for line in capsys.readouterr().out.splitlines()[-2:]]

    with safetensors.safe_open(path, "pt") as file:
        table = file.get_tensor(example["TENSOR"])
    tokens, lengths = example["tokenize"](example["SENTENCES"])
    bags = torch.from_numpy(tokens), torch.from_numpy(np.cumsum(lengths) - lengths)
    exact = torch.nn.functional.embedding_bag(bags[0], table, bags[1])
    for (_, megabytes, mean, least, *_), kind in zip(lines, ("byte", "4bit"), strict=True):
        packed = getattr(torch.ops.quantized, f"embedding_bag_{kind}_prepack")(table)
        sums = getattr(torch.ops.quantized, f"embedding_bag_{kind}_rowwise_offsets")(packed, *bags)
        cosines = torch.cosine_similarity(sums, exact).numpy()
        assert megabytes == f"{packed.nbytes / 1e6:.2f}"
        assert [float(mean), float(least)] == pytest.approx(
            [cosines.mean(), min(cosines)], abs=1e-5
        )
