"""Opening and converting checkpoints. A conversion is timed as a whole process.

The files go to the temporary folder, which must be on a real disk (see TMPDIR) with 17 GB free.
"""

import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import ml_dtypes
import numpy as np

import floatx as fx

from .harness import Result, race

ROWS, COLS = 7168, 8192
SHARDS, MODULES = 2, 5  # to a shard; 0.59 G values in all
FP8 = ml_dtypes.float8_e4m3fn

CONVERT = (sys.executable, "-m", "floatx", "convert")
TORCH = (sys.executable, Path(__file__).with_name("convert_with_torch.py"))
WRITE_AND_SYNC = """
import os, sys
n_bytes, buffer = int(sys.argv[1]), memoryview(os.urandom(1 << 16) * 128)
with open(sys.argv[2], "wb", buffering=0) as file:
    while n_bytes:
        n_bytes -= file.write(buffer[:n_bytes])
    os.fsync(file.fileno())
"""
WRITE_DIRECTLY = """
import mmap, os, sys
buffer = mmap.mmap(-1, 1 << 23)
buffer.write(os.urandom(1 << 16) * 128)
file = os.open(sys.argv[2], os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
for _ in range(0, int(sys.argv[1]), len(buffer)):
    os.write(file, buffer)
os.fsync(file)
"""

rng = np.random.default_rng(0)


class Module(NamedTuple):
    """A quantised layer: its config, and its tensors by the ends of their names."""

    config: dict[str, Any]
    tensors: dict[str, np.ndarray]


def noise(dtype: Any, *shape: int) -> np.ndarray:
    return np.resize(np.frombuffer(rng.bytes(1 << 20), dtype), shape)


def block_fp8(rows: int = ROWS, cols: int = COLS) -> Module:
    codes = (noise(np.uint8, rows, cols) & 0xF7).view(FP8)
    scale = rng.random((-(-rows // 128), -(-cols // 128)), np.float32)
    config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    return Module(config, {".weight": codes, ".weight_scale_inv": scale})


def gptq() -> Module:
    tensors = {
        ".qweight": noise(np.int32, COLS // 8, ROWS),
        ".qzeros": noise(np.int32, COLS // 128, ROWS // 8),
        ".scales": rng.random((COLS // 128, ROWS)).astype(np.float16),
        ".g_idx": np.arange(COLS, dtype=np.int32) // 128,
    }
    return Module({"quant_method": "gptq", "bits": 4, "group_size": 128}, tensors)


def gpt_oss() -> Module:
    groups = (7, 2880, 2880 // 32)
    scales = rng.integers(118, 126, groups, np.uint8)
    tensors = {"_blocks": noise(np.uint8, *groups, 16), "_scales": scales}
    return Module({"quant_method": "mxfp4"}, tensors)


def mlx() -> Module:
    scales = rng.normal(size=(2, ROWS, COLS // 64)).astype(ml_dtypes.bfloat16)
    tensors = {
        ".weight": noise(np.uint32, ROWS, COLS // 8),
        ".scales": scales[0],
        ".biases": scales[1],
    }
    return Module({"bits": 4, "group_size": 64}, tensors)


def rotated_int8() -> Module:
    marker = json.dumps({"format": "int8_tensorwise", "convrot": True}).encode()
    tensors = {
        ".weight": noise(np.int8, ROWS, COLS),
        ".weight_scale": rng.random((ROWS, 1), np.float32),
        ".comfy_quant": np.frombuffer(marker, np.uint8),
    }
    return Module({}, tensors)


@contextmanager
def checkpoint(module: Module, shards: int = SHARDS, modules: int = MODULES) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "source")).mkdir()
        (folder / "config.json").write_text(json.dumps({"quantization_config": module.config}))
        for shard in range(shards):
            tensors = {
                f"model.layers.{shard}.experts.{i}.down_proj{end}": tensor
                for i in range(modules)
                for end, tensor in module.tensors.items()
            }
            fx.save(folder / f"model-{shard + 1:05}-of-{shards:05}.safetensors", tensors)
        yield folder


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def process_speeds(
    work: float, commands: Mapping[str, Sequence[Any]], out: Path, rounds: int
) -> dict[str, float]:
    """As `race`, for commands that write `out`. Removing it is not timed."""
    times: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            remove(out)
            start = time.perf_counter()
            subprocess.run([*map(str, command), out], check=True, stdout=subprocess.DEVNULL)
            times[name].append(time.perf_counter() - start)
    return {name: work / statistics.median(samples) / 1e9 for name, samples in times.items()}


def against_the_disk(case: str, module: Module, targets: dict[str, float]) -> Result:
    with checkpoint(module) as source:
        out = source.with_name("out")
        n_bytes = fx.convert(source, out, dry_run=True).nbytes
        commands = {
            "floatx": (*CONVERT, source),
            "write and sync": (sys.executable, "-S", "-c", WRITE_AND_SYNC, n_bytes),
        }
        if sys.platform == "linux":  # the disk's own limit, with no copy to the page cache
            commands["direct writes"] = (sys.executable, "-S", "-c", WRITE_DIRECTLY, n_bytes)
        return Result(case, process_speeds(n_bytes, commands, out, 5), targets, "GB/s written")


def convert_fp8() -> Iterator[Result]:
    yield against_the_disk("convert block FP8", block_fp8(), {"write and sync": 0.8})


def convert_gptq() -> Iterator[Result]:
    yield against_the_disk("convert GPTQ", gptq(), {})


def convert_gpt_oss() -> Iterator[Result]:
    yield against_the_disk("convert gpt-oss", gpt_oss(), {})


def convert_mlx() -> Iterator[Result]:
    yield against_the_disk("convert MLX, 4 bits", mlx(), {"write and sync": 0.8})


def convert_rotated_int8() -> Iterator[Result]:
    yield against_the_disk("convert rotated int8", rotated_int8(), {"write and sync": 0.8})


def against_torch() -> Iterator[Result]:
    with checkpoint(block_fp8()) as source:
        out, ours = source.with_name("out"), source.with_name("ours")
        commands = {"floatx": (*CONVERT, source), "PyTorch": (*TORCH, source)}
        speeds = process_speeds(fx.convert(source, ours).nbytes, commands, out, 3)
        theirs = fx.load(out)
        assert all(t.tobytes() == theirs[name].tobytes() for name, t in fx.load(ours).items())
    yield Result("convert block FP8", speeds, unit="GB/s written")


def quantise() -> Iterator[Result]:
    """The time includes measuring the error."""
    weight = (0.02 * rng.standard_normal((ROWS, COLS), np.float32)).astype(ml_dtypes.bfloat16)
    with checkpoint(Module({}, {".weight": weight})) as source:
        for to in ("fp8", "nvfp4"):
            command = {"floatx": (*CONVERT, "--to", to, source)}
            speeds = process_speeds(
                SHARDS * MODULES * weight.size, command, source.with_name("out"), 3
            )
            yield Result(f"convert bfloat16 to {to}", speeds)


def peak_anonymous_bytes(source: Path) -> int:
    """Mapped files are left out, as the system drops their pages when it needs to."""
    peak = 0
    with subprocess.Popen(
        [*CONVERT, source, source.with_name("out")], stdout=subprocess.DEVNULL
    ) as process:
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text().partition("RssAnon:")[2]
            peak = max(peak, 1024 * int(status.split()[0]) if status else 0)
            time.sleep(0.005)
    assert process.returncode == 0
    return peak


def memory() -> Iterator[Result]:
    if sys.platform != "linux":
        return
    for case, module, shards, modules in (
        ("0.59 GB", block_fp8(), SHARDS, MODULES),
        ("0.59 GB in one tensor", block_fp8(SHARDS * MODULES * ROWS), 1, 1),
        ("5.9 GB", block_fp8(), 10 * SHARDS, MODULES),
        ("MLX", mlx(), SHARDS, MODULES),
        ("rotated int8", rotated_int8(), SHARDS, MODULES),
        ("100,000 tensors", block_fp8(2, 130), 160, 313),
    ):
        with checkpoint(module, shards, modules) as source:
            peak = peak_anonymous_bytes(source)
        speeds = {"floatx": 1e9 / peak, "256 MB": 1e9 / 256e6}
        yield Result(f"convert {case}: peak {peak / 1e6:.0f} MB", speeds, {"256 MB": 1}, "runs/GB")


def plan() -> Iterator[Result]:
    """As many tensors as DeepSeek-V3 has, and as many shards."""
    with checkpoint(block_fp8(2, 130), 160, 313) as source:
        command = {"floatx": (*CONVERT, "--dry-run", source)}
        speeds = process_speeds(1e9, command, source.with_name("out"), 3)
    case = f"plan 100,000 tensors: {1 / speeds['floatx']:.1f} s"
    yield Result(case, speeds | {"a plan in 10 s": 0.1}, {"a plan in 10 s": 1}, "plans/s")


def vocabulary() -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as scratch:
        writer = gguf.GGUFWriter(path := Path(scratch, "model.gguf"), "llama")
        writer.add_token_list(tokens := [f"token{i}" for i in range(150_000)])
        writer.add_token_types([1] * len(tokens))
        writer.add_token_merges([f"token {i}" for i in range(len(tokens))])
        for i in range(300):
            writer.add_tensor(f"blk.{i}.weight", np.ones((4, 32), np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        assert fx.load(path).metadata["tokenizer.ggml.tokens"] == tokens
        contenders = {
            "floatx": partial(fx.load, path),
            "floatx with .metadata": lambda: fx.load(path).metadata,
            "GGUFReader": partial(gguf.GGUFReader, path),
        }
        speeds = race(1e9, contenders, 3)
    yield Result("open GGUF with 150,000 tokens", speeds, {"GGUFReader": 20}, "files/s")


CASES = (
    *(convert_fp8, convert_gptq, convert_gpt_oss, convert_mlx, convert_rotated_int8),
    *(against_torch, quantise, memory, plan, vocabulary),
)
