"""SmolLM2-135M in transformers, on packed weights against bfloat16. It downloads the model."""

import functools
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, DynamicCache

import floatx as fx
import floatx.torch as fxt

from .harness import Result, seconds

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FORMATS = ("q4_0", "q8_0")
N_PROMPT, N_NEW, N_LONG = 512, 32, 8192

_scratch = tempfile.TemporaryDirectory()


@functools.cache
def gguf(format: str) -> Path:
    fx.convert(MODEL, path := Path(_scratch.name, f"{format}.gguf"), to=format)
    return path


@functools.cache
def models() -> dict[str, Any]:
    dense = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    packed = {
        f"{format}, {dtype}": fxt.load_model(gguf(format), dtype=dtype, activations="int8")
        for format in FORMATS
        for dtype in ("float32", "bfloat16")
    }
    with torch.inference_mode():
        ids = tokens(128)
        expected = dense(ids).logits.float().log_softmax(-1)
        for model in packed.values():
            found = model(ids).logits.float().log_softmax(-1)
            assert (expected.exp() * (expected - found)).sum(-1).mean() < 0.5
    return packed | {"bfloat16": dense}


def tokens(n: int) -> torch.Tensor:
    text = (Path(__file__).parents[1] / "LICENSE").read_text("utf-8")
    return fxt.load_tokenizer(MODEL)(text, return_tensors="pt").input_ids[:, :n]


def against_bfloat16(
    case: str, run: Callable[[Any], object], n_tokens: int, target: float, threads: int
) -> Iterator[Result]:
    contenders = {name: functools.partial(run, model) for name, model in models().items()}
    torch.set_num_threads(threads)
    with torch.inference_mode():
        speeds = {name: n_tokens / t for name, t in seconds(contenders, rounds=3).items()}
    dense = speeds.pop("bfloat16")
    for name, speed in speeds.items():
        title = f"{case}, {name}, {threads} thread{'s' * (threads > 1)}"
        yield Result(title, {"floatx": speed, "bfloat16": dense}, {"bfloat16": target}, "tokens/s")


def generation(threads: tuple[int, ...] = (1, 2)) -> Iterator[Result]:
    def run(model: Any) -> object:
        return model.generate(ids, min_new_tokens=N_NEW, max_new_tokens=N_NEW, do_sample=False)

    ids = tokens(1)
    for n in threads:
        yield from against_bfloat16("generate", run, N_NEW, 2, n)


def prompt(threads: tuple[int, ...] = (1, 2)) -> Iterator[Result]:
    ids = tokens(N_PROMPT)
    for n in threads:
        yield from against_bfloat16("prompt", lambda m: m(ids, logits_to_keep=1), N_PROMPT, 1, n)


def long_context(threads: tuple[int, ...] = (1, 2)) -> Iterator[Result]:
    """New tokens after 8192, whose keys and values are noise, on each cache."""

    def run(model: Any, cache: Any) -> None:
        for token in ids.split(1, dim=1):
            model(token, cache=cache)
        cache.crop(-ids.shape[1])

    ids, formats = tokens(16), ("tcq3", "q4_0")
    for name in ("bfloat16", "q4_0, float32"):
        model, config = models()[name], models()[name].config
        caches = {format: fxt.Cache(model, format) for format in formats} | {
            "stock": DynamicCache()
        }
        for i in range(config.num_hidden_layers):
            past = torch.randn(2, 1, config.num_key_value_heads, N_LONG, config.head_dim)
            caches["stock"].update(*past.to(model.dtype), i)
            for format in formats:
                caches[format].layers[i].take_prompt(*past.to(model.dtype), None)
        for n in threads:
            torch.set_num_threads(n)
            with torch.inference_mode():
                times = seconds({k: functools.partial(run, model, c) for k, c in caches.items()}, 3)
            for format in formats:
                speeds = {k: ids.shape[1] / times[k] for k in (format, "stock")}
                yield Result(f"{format} cache, {name}, threads={n}", speeds, unit="tokens/s")


_PEAK = """
import re, sys, torch, floatx.torch as fxt
from transformers import LlamaForCausalLM

def peak():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])

before = peak()
model = fxt.load_model(sys.argv[1], activations="int8")
loaded = peak()
with torch.inference_mode():
    model(torch.tensor([[1]]))
print(loaded - before, peak() - before)
"""


def memory() -> Iterator[Result]:
    """On Linux. As more is better in a Result, it sets the allowance against the peak."""
    for format in FORMATS:
        peaks = subprocess.check_output([sys.executable, "-c", _PEAK, gguf(format)]).split()
        allowed = gguf(format).stat().st_size / 1e6 + 100
        for when, peak in zip(("loaded", "after a token"), peaks, strict=True):
            sizes = {"file + 100 MB": allowed, "peak": int(peak) / 1e6}
            yield Result(f"{format}, {when}", sizes, {"peak": 1}, "MB")


CASES = [generation, prompt, long_context, memory]
