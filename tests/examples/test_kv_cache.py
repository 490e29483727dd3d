"""The KV-cache example: its cache under a small random model, and all of it on the real one."""

import runpy
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(Path(__file__).parents[2] / "examples" / "kv_cache.py")


def test_the_cache_gives_the_models_own_logits(example):
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "num_attention_heads": 6, "num_key_value_heads": 3}
    config = transformers.LlamaConfig(
        vocab_size=50, intermediate_size=32, num_hidden_layers=2, initializer_range=0.1, **sizes
    )
    model, text = transformers.LlamaForCausalLM(config), torch.randint(50, (1, 12))
    cache = example["quantized_cache"](config, 12, "rowwise8")
    with torch.inference_mode():
        exact = model(text).logits
        ours = torch.cat([model(part, cache=cache).logits for part in text.split([7, 1, 4], 1)], 1)
    assert cache.get_seq_length() == 12
    assert 0 < (ours - exact).norm() < 0.02 * exact.norm()


def test_smollm2(example, monkeypatch, capsys):
    from huggingface_hub import snapshot_download

    try:
        snapshot_download(example["MODEL"], allow_patterns=["*.json", "model.safetensors"])
    except OSError as error:
        pytest.skip(f"the Hub is unreachable: {error}")
    monkeypatch.setattr(sys, "argv", ["kv_cache.py", "tcq3", "tcq2", "--tokens=16"])
    example["main"]()
    three, two = (line.split() for line in capsys.readouterr().out.splitlines()[-2:])
    assert three[:3] == ["tcq3", "6240", "73%"]
    assert two[:3] == ["tcq2", "4320", "81%"]
    assert 0 < float(three[3]) < min(0.3, float(two[3]))
