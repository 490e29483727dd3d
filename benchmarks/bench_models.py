"""From a Hugging Face folder to Q4_K_M, as whole processes, against llama.cpp's two steps.

The peer is llama.cpp's converter and then `llama-quantize`, from the PATH. That does its work in
libggml-base, so the one that `make bench` builds for this machine is loaded in place of its own.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes
import numpy as np
from huggingface_hub import snapshot_download

import floatx as fx

from .harness import Result

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
THREADS = fx.cpu_info().threads
ROUNDS = 3
# A child's peak starts from its parent's, so a small process stands between.
PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
"""


def run(*command: Any, **environment: str) -> tuple[float, int]:
    """Its seconds, and its peak resident bytes, which include those of mapped files."""
    start, arguments = time.perf_counter(), [sys.executable, "-S", "-c", PEAK, *map(str, command)]
    peak = subprocess.check_output(arguments, env=os.environ | environment)
    return time.perf_counter() - start, int(peak)


def types(path: Path) -> dict[str, int]:
    return {tensor.name: tensor.tensor_type for tensor in gguf.GGUFReader(path).tensors}


def race(case: str, folder: Path) -> Iterator[Result]:
    if sys.platform != "linux" or not shutil.which("llama-quantize"):
        print(f"{case} was not run: it needs Linux, and llama-quantize on the PATH")
        return
    ggml = Path(os.environ["FLOATX_BENCH_GGML"]).resolve()
    converter = max(
        ggml.parents[1].glob("llama_cpp_python-*/vendor/llama.cpp/convert_hf_to_gguf.py")
    )
    native, rounds = str(ggml / "libggml-base.so"), []
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as scratch:
            ours, dense, theirs = (Path(scratch, f"{name}.gguf") for name in "abc")
            options = ("--mix", "Q4_K_M", "--threads", THREADS)
            rounds.append(
                (
                    run(sys.executable, "-m", "floatx", "convert", folder, ours, *options),
                    run(sys.executable, converter, folder, "--outfile", dense),
                    run("llama-quantize", dense, theirs, "Q4_K_M", THREADS, LD_PRELOAD=native),
                )
            )
            assert types(ours) == types(theirs)
    steps = list(zip(*rounds, strict=True))
    floatx, first, second = (statistics.median(seconds for seconds, _ in step) for step in steps)
    peak, *others = (max(n_bytes for _, n_bytes in step) for step in steps)
    speeds = {"floatx": floatx, "llama.cpp": first + second, "llama-quantize alone": second}
    speeds = {name: 60 / seconds for name, seconds in speeds.items()}
    yield Result(f"{case}: {floatx:.1f} s", speeds, {"llama.cpp": 5}, "runs/minute")
    speeds = {"floatx": 1e9 / peak, "512 MB": 1e9 / 512e6, "llama.cpp": 1e9 / max(others)}
    yield Result(f"{case}: peak {peak / 1e6:.0f} MB", speeds, {"512 MB": 1}, "runs/GB")


def published() -> Path:
    return Path(snapshot_download(SMOL, allow_patterns=["*.json", "model.safetensors"]))


def write_random_llama(folder: Path, n_layers: int, width: int = 2048, inner: int = 8192) -> None:
    """By default with the layers of Llama 3.2 1B. The tokenizer is SmolLM2's."""
    for path in published().glob("tokenizer*.json"):
        shutil.copyfile(path, folder / path.name)
    config = json.loads((published() / "config.json").read_bytes())
    config |= {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": n_layers}
    config |= {"num_attention_heads": width // 64, "num_key_value_heads": width // 256}
    (folder / "config.json").write_text(json.dumps(config))
    layer = {
        **dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (width,)),
        **dict.fromkeys(("self_attn.q_proj", "self_attn.o_proj"), (width, width)),
        **dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (width // 4, width)),
        **dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (inner, width)),
        "mlp.down_proj": (width, inner),
    }
    shapes = {f"layers.{i}.{name}": shape for i in range(n_layers) for name, shape in layer.items()}
    shapes |= {"embed_tokens": (config["vocab_size"], width), "norm": (width,)}
    noise = np.random.default_rng(0).normal(0, 0.02, 1 << 22).astype(ml_dtypes.bfloat16)
    arrays = {
        shape: np.resize(noise if shape[1:] else noise + 1, shape) for shape in {*shapes.values()}
    }
    fx.save(
        folder / "model.safetensors", {f"model.{n}.weight": arrays[s] for n, s in shapes.items()}
    )


def smollm2() -> Iterator[Result]:
    yield from race("SmolLM2-135M to Q4_K_M", published())


def random_llama() -> Iterator[Result]:
    """SmolLM2's rows are too short for Q4_K, and its time is mostly that of starting."""
    with tempfile.TemporaryDirectory() as scratch:
        write_random_llama(Path(scratch), n_layers=16)
        yield from race("a random 1.1B Llama to Q4_K_M", Path(scratch))


CASES = (smollm2, random_llama)
