import runpy
from pathlib import Path

import pytest

hub = pytest.importorskip("huggingface_hub")
pytest.importorskip("tokenizers")


def test_neighbours_survive_quantisation(capsys):
    example = runpy.run_path(Path(__file__).parents[2] / "examples" / "vector_search.py")
    try:
        hub.hf_hub_download(example["MODEL"], "model.safetensors")
    except OSError as error:
        pytest.skip(f"the Hub is unreachable: {error}")
    example["main"]()
    harbour, *_, eight, four = capsys.readouterr().out.splitlines()
    assert harbour.startswith("harbour: harbor,")
    assert float(eight.split()[-1]) > 0.98 and float(four.split()[-1]) > 0.9
