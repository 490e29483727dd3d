"""How far a packed cache moves a model's predictions, against plain caches of the same formats.

Each passage's first tokens are a prompt, which attends to itself exactly. The rest come one at a
time, and their predictions are compared with those from a float32 cache. A plain cache holds each
token in the format as it is, with none exact and no centring.
"""

import argparse
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Cache, DynamicCache, DynamicLayer

import floatx as fx
import floatx.torch as fxt


class Score(NamedTuple):
    format: str
    is_plain: bool
    bits: float
    mean: float
    p99: float


class PlainLayer(DynamicLayer):
    def __init__(self, format: str) -> None:
        super().__init__()
        self.format = format

    def update(self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        rounded = (fx.dequantize(fx.quantize(x, self.format)) for x in (keys, values))
        return super().update(*rounded)


def predictions(model: Any, cache: Cache, tokens: torch.Tensor, step: int) -> torch.Tensor:
    logits = [model(part, cache=cache).logits for part in tokens.split(step, dim=1)]
    return torch.cat(logits, dim=1).log_softmax(-1)


def scores(
    model: Any, passages: torch.Tensor, n_scored: int, formats: list[str], plain: list[str]
) -> Iterator[Score]:
    stock, scored = DynamicCache(), passages[:, -n_scored:]
    model(passages[:, :-n_scored], cache=stock, logits_to_keep=1)
    prompts = [(layer.keys, layer.values) for layer in stock.layers]
    exact = predictions(model, stock, scored, n_scored)
    n_values = sum(layer.keys.numel() + layer.values.numel() for layer in stock.layers)

    def divergence(cache: Cache, step: int) -> tuple[float, float]:
        found = predictions(model, cache, scored, step)
        each = (exact.exp() * (exact - found)).sum(-1)
        return each.mean().item(), each.quantile(0.99).item()

    for format in plain:
        cache = Cache([PlainLayer(format) for _ in prompts])
        for layer, prompt in zip(cache.layers, prompts, strict=True):
            layer.update(*prompt)
        yield Score(format, True, fx.formats()[format].bits, *divergence(cache, n_scored))
    for format in formats:
        cache = fxt.Cache(model, format)
        for layer, prompt in zip(cache.layers, prompts, strict=True):
            layer.take_prompt(*prompt, None)
        found = divergence(cache, 1)
        yield Score(format, False, 8 * cache.nbytes / n_values, *found)


def plot(found: list[Score], title: str, path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "floatx"}
    figure, axes = plt.subplots(figsize=(6.4, 4), layout="constrained")
    for is_plain, label in ((False, "floatx.torch.Cache"), (True, "A plain cache")):
        points = sorted((s.bits, s.mean, s.format) for s in found if s.is_plain == is_plain)
        axes.plot([p[0] for p in points], [p[1] for p in points], "o-", label=label)
        for *place, format in points:
            axes.annotate(format, place, xytext=(6, 3), textcoords="offset points")
    axes.set(xlabel="Bits a value, all counted", ylabel="Mean KL divergence, nats", yscale="log")
    axes.set(title=title, xlim=(2, math.ceil(max(s.bits for s in found) + 0.5)))
    axes.legend()
    figure.savefig(path, metadata={"Date": None})


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cache_quality", description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--context", type=int, default=1024, help="the tokens of a passage")
    parser.add_argument("--scored", type=int, default=256, help="how many of them, from the end")
    parser.add_argument("--passages", type=int, default=4)
    parser.add_argument("--formats", nargs="*", default=["q4_0", "tcq3", "tcq2"])
    parser.add_argument("--plain", nargs="*", default=["q4_0"])
    parser.add_argument("--plot", type=Path)
    given = parser.parse_args()

    model = AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.float32)
    text = AutoTokenizer.from_pretrained(given.model)(given.text.read_text("utf-8")).input_ids
    passages = torch.tensor(text[: given.passages * given.context]).view(given.passages, -1)
    found = []
    print(f"{'cache':<12}  bits  mean KL  99th percentile")
    for s in scores(model, passages, given.scored, given.formats, given.plain):
        found.append(s)
        name = "plain " * s.is_plain + s.format
        print(f"{name:<12} {s.bits:5.2f} {s.mean:8.5f} {s.p99:8.4f}", flush=True)
    if given.plot:
        plot(found, f"{given.model.split('/')[-1]}, {given.context} tokens", given.plot)


if __name__ == "__main__":
    main()
