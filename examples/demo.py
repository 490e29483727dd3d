"""Makes a small block-FP8 checkpoint, converts it to bfloat16, checks the result and times it."""

import json
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import ml_dtypes
import numpy as np

import floatx as fx

BLOCK = 128
SHAPES = {  # 576 rows end in a short block
    "self_attn.kv_a_proj_with_mqa": (576, 2048),
    "self_attn.o_proj": (2048, 2048),
    "mlp.up_proj": (5632, 2048),
    "mlp.down_proj": (2048, 5632),
}


def make_checkpoint(folder: Path) -> None:
    """Random weights, laid out as DeepSeek and Qwen publish theirs."""
    rng = np.random.default_rng(0)
    tensors = {"model.norm.weight": np.ones(2048, ml_dtypes.bfloat16)}
    for module, shape in SHAPES.items():
        weight = 0.02 * rng.standard_normal(shape, np.float32)
        q = fx.quantize(weight, "float8_e4m3fn", block=(BLOCK, BLOCK))
        tensors[f"model.layers.0.{module}.weight"] = q.data.view(ml_dtypes.float8_e4m3fn)
        tensors[f"model.layers.0.{module}.weight_scale_inv"] = q.scale
    folder.mkdir()
    fx.save(folder / "model.safetensors", tensors)
    quantisation = {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]}
    (folder / "config.json").write_text(json.dumps({"quantization_config": quantisation}))


def by_numpy(codes: np.ndarray, scale: np.ndarray) -> np.ndarray:
    spread = scale.repeat(BLOCK, 0).repeat(BLOCK, 1)[: codes.shape[0], : codes.shape[1]]
    return (codes.astype(np.float32) * spread).astype(ml_dtypes.bfloat16)


def seconds(run: Callable[[], object], rounds: int) -> float:
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return float(np.median(times))


def demonstrate(fp8: Path, dense: Path) -> None:
    make_checkpoint(fp8)
    start = time.perf_counter()
    summary = fx.convert(fp8, dense)
    print(
        f"Converted {summary.source_nbytes / 1e6:.0f} MB of block FP8 to "
        f"{summary.nbytes / 1e6:.0f} MB of bfloat16 in {time.perf_counter() - start:.2f} s"
    )

    stored, result = fx.load(fp8, raw=True), fx.load(dense)
    for name in (f"model.layers.0.{module}.weight" for module in SHAPES):
        codes, scale = stored[name], stored[f"{name}_scale_inv"]
        if result[name].tobytes() != by_numpy(codes, scale).tobytes():
            sys.exit(f"{name} differs from what NumPy and ml_dtypes compute")
    print(f"All {len(SHAPES)} weights equal NumPy's and ml_dtypes' result, bit for bit")

    q = fx.load(fp8)[name]
    ours = seconds(lambda: fx.dequantize(q, dtype="bfloat16", threads=1), 15)
    theirs = seconds(lambda: by_numpy(codes, scale), 3)
    print(
        f"Decoding on one thread: {codes.size / ours / 1e9:.1f} G values/s, "
        f"{theirs / ours:.0f} times the speed of NumPy with ml_dtypes"
    )


def main() -> None:
    cpu = fx.cpu_info()
    quirks = "".join(f" ({quirk})" for quirk in cpu.quirks)
    print(f"floatx {fx.__version__} on {cpu.vendor}, ISA {cpu.isa}{quirks}")
    with tempfile.TemporaryDirectory() as scratch:
        demonstrate(Path(scratch, "fp8"), Path(scratch, "bfloat16"))


if __name__ == "__main__":
    main()
