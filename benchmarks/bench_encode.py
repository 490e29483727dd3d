"""Encoding on one thread: GGUF types against ggml, and FP8 against PyTorch and ml_dtypes."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
import torch

import floatx as fx

from . import ggml
from .harness import Result, assert_same_bits, race

VECTORS = Path(__file__).parents[1] / "tests" / "data" / "encoding" / "weights.npz"
TYPES = [f.name for f in fx.formats().values() if f.family == "gguf" and "quantize" in f.verbs]
DIRECT = ("q4_0", "q4_1", "q5_0", "q5_1", "q8_0")
AGAINST_GGML = {
    **dict.fromkeys(("q2_k", "q3_k", "q4_k", "q5_k", "iq2_k", "iq3_k", "iq4_k"), 4),
    **{"q6_k": 1.5, "iq4_xs": 10, "iq2_xxs": 2, "iq3_xxs": 2},
    **dict.fromkeys(("iq1_s", "iq1_m", "iq2_xs", "iq2_s", "iq3_s"), 3),
}


def weighted_error(x: np.ndarray, data: np.ndarray, name: str, importance: np.ndarray) -> float:
    return float(np.square(x - fx.dequantize(data, name)).sum(0) @ importance)


def with_importance() -> Iterator[Result]:
    """Real weights, repeated to 1024 x 1536. A search is too slow for the caches to matter."""
    vectors = np.load(VECTORS)
    x, importance = np.tile(vectors["weights"], (8, 1)).astype(np.float32), vectors["importance"]
    for name in TYPES:
        if name == "q8_0":  # ggml ignores the importance
            continue
        peer = name if ggml.type_id(name) <= 42 else "q4_k"  # the rest are ik_llama.cpp's
        label = "ggml" if peer == name else "ggml's q4_k"
        ours = partial(fx.quantize, x, name, importance=importance, threads=1)
        theirs = partial(ggml.quantize, x, peer, importance)
        if peer == name:
            errors = [weighted_error(x, d, name, importance) for d in (ours().data, theirs())]
            assert errors[0] <= errors[1]
        speeds = race(x.size * 1e3, {"floatx": ours, label: theirs}, 3)
        targets = {label: AGAINST_GGML[name]} if name in AGAINST_GGML else {}
        yield Result(f"{name}, with importance", speeds, targets, "M values/s")


def without_importance() -> Iterator[Result]:
    """The grid types that ggml encodes without it."""
    x = np.tile(np.load(VECTORS)["weights"], (4, 1)).astype(np.float32)
    for name in ("iq1_m", "iq2_s", "iq3_xxs", "iq3_s"):
        ours, theirs = partial(fx.quantize, x, name, threads=1), partial(ggml.quantize, x, name)
        errors = [weighted_error(x, d, name, np.ones(x.shape[1])) for d in (ours().data, theirs())]
        assert errors[0] <= errors[1]
        speeds = race(x.size * 1e3, {"floatx": ours, "ggml": theirs}, 3)
        yield Result(f"{name}, no importance", speeds, {"ggml": AGAINST_GGML[name]}, "M values/s")


def without_search() -> Iterator[Result]:
    x = np.random.default_rng(0).standard_normal((4096, 4096), np.float32)
    for name in DIRECT:
        ours, theirs = partial(fx.quantize, x, name, threads=1), partial(ggml.quantize, x, name)
        # Where ggml's compiler fuses multiply-adds, a few ties move.
        assert np.mean(ours().data != theirs()) < 1e-4
        yield Result(name, race(x.size, {"floatx": ours, "ggml": theirs}, 3))


def fp8() -> Iterator[Result]:
    torch.set_num_threads(1)
    x = np.random.default_rng(0).standard_normal((7168, 8192), np.float32)
    ours = partial(fx.quantize, x, "float8_e4m3fn", threads=1)
    theirs = partial(torch.from_numpy(x).to, torch.float8_e4m3fn)
    assert_same_bits(ours().data, theirs().view(torch.uint8).numpy())
    speeds = race(x.size, {"floatx": ours, "PyTorch": theirs}, 5)
    speeds |= race(x.size, {"ml_dtypes": partial(x.astype, ml_dtypes.float8_e4m3fn)}, 1)
    yield Result("float32 to e4m3", speeds, {"PyTorch": 3})

    x = x.astype(ml_dtypes.bfloat16)
    for name, block in (
        ("float8_e4m3fn", (128, 128)),
        ("mxfp8", None),
        ("mxfp4", None),
        ("nvfp4", None),
    ):
        scaled = partial(fx.quantize, x, name, block=block, threads=1)
        yield Result(f"bfloat16 to {name}, computed scales", race(x.size, {"floatx": scaled}, 3))


CASES = (with_importance, without_importance, without_search, fp8)
