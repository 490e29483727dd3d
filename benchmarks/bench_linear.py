"""Products with quantised weights, against ggml's dot products and NumPy's dense ones."""

import ctypes
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

import floatx as fx

from . import ggml
from .blocks import matrix, packed_integers
from .harness import Result, race

SHAPE = (4096, 4096)
# Format: the ggml type to compare with, and the target.
INT8_TARGETS = {
    "q4_0": ("q4_0", 1.2),
    "q8_0": ("q8_0", 1),
    "q4_k": ("q4_k", 1),
    "q6_k": ("q6_k", 1),
    "iq2_xxs": ("iq2_xxs", 1.2),
    "iq3_xxs": ("iq3_xxs", 1.2),
    "iq2_k": ("q4_k", 0.9),
    "iq3_k": ("q4_k", 0.6),
    "iq4_k": ("q4_k", 0.8),
}

WIDTH_TARGETS = {64: 0.4, 128: 0.55, 384: 0.8, 576: 0.8}

rng = np.random.default_rng(0)


@cache
def row_loop() -> Callable[..., None]:
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("ggml_matvec.c"), f"{folder}/matvec.so"
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
        matvec = ctypes.CDLL(library).matvec
    matvec.argtypes = [ctypes.c_void_p] * 5 + [ctypes.c_int] * 3 + [ctypes.c_void_p]
    return matvec


def ggml_product(name: str, data: np.ndarray, x: np.ndarray) -> Callable[[], np.ndarray]:
    traits = ggml.cpu_traits(ggml.type_id(name))
    from_float = ggml.cpu_traits(traits.vec_dot_type).from_float
    room, out = np.zeros(2 * x.size, np.uint8), np.zeros(len(data), np.float32)
    buffers = (x.ctypes.data, room.ctypes.data, data.ctypes.data)

    def run() -> np.ndarray:
        row_loop()(from_float, traits.vec_dot, *buffers, *SHAPE, data.shape[1], out.ctypes.data)
        return out

    run.keep_alive = (x, room, data)
    return run


def assert_close(product: np.ndarray, x: np.ndarray, q: fx.QArray, tolerance: float) -> None:
    expected = (x @ fx.dequantize(q[:256]).T).astype(np.float64)
    assert np.linalg.norm(product[..., :256] - expected) < tolerance * np.linalg.norm(expected)


def int8() -> Iterator[Result]:
    x = rng.normal(size=SHAPE[1]).astype(np.float32)
    for name, (peer, target) in INT8_TARGETS.items():
        q, peer_q = (fx.QArray(matrix(format, SHAPE), format) for format in (name, peer))
        ours = partial(fx.linear, x, q, activations="int8", threads=1)
        theirs = ggml_product(peer, peer_q.data, x)
        assert_close(ours(), x, q, 0.02), assert_close(theirs(), x, peer_q, 0.02)
        speeds = race(np.prod(SHAPE), {"floatx": ours, f"ggml {peer}": theirs}, 21, calls=3)
        yield Result(f"{name}, int8, 1 row", speeds, {f"ggml {peer}": target})


def float32() -> Iterator[Result]:
    codes = rng.integers(0, 127, SHAPE, np.uint8)
    weights = [
        fx.QArray(codes, "float8_e4m3fn", scale=rng.random((32, 32), np.float32)),
        *(fx.QArray(matrix(name, SHAPE), name) for name in ("q4_k", "iq4_k")),
    ]
    for q in weights:
        dense = fx.dequantize(q)
        for n_rows, targets in ((1, {"NumPy": 1.5}), (8, {}), (256, {"NumPy": 0.8})):
            x = rng.normal(size=(n_rows, SHAPE[1])).astype(np.float32)
            ours = partial(fx.linear, x, q, threads=1)
            assert_close(ours(), x, q, 1e-5)
            contenders = {"floatx": ours, "NumPy": partial(np.matmul, x, dense.T)}
            with threadpool_limits(1):
                speeds = race(n_rows * dense.size, contenders, 7)
            yield Result(f"{q.format}, float32, {n_rows} x 4096", speeds, targets)


def repacked() -> Iterator[Result]:
    """Formats that are not GGUF's, against our own Q4_0."""
    x, values = rng.normal(size=SHAPE[1]).astype(np.float32), rng.standard_normal(SHAPE, np.float32)
    peer = partial(
        fx.linear, x, fx.QArray(matrix("q4_0", SHAPE), "q4_0"), activations="int8", threads=1
    )
    weights = {
        "repacked gptq": fx.repack(packed_integers("gptq", SHAPE)),
        "repacked gptq, activation order": fx.repack(packed_integers("gptq", SHAPE, shuffled=True)),
        "repacked awq": fx.repack(packed_integers("awq", SHAPE)),
        **{name: fx.quantize(values, name) for name in ("mxfp4", "nvfp4", "rowwise4", "rowwise8")},
        "int8": fx.quantize(values, "int8", block=-1),
    }
    for name, q in weights.items():
        ours = partial(fx.linear, x, q, activations="int8", threads=1)
        assert_close(ours(), x, q, 0.02)
        speeds = race(np.prod(SHAPE), {"floatx": ours, "our q4_0": peer}, 21, calls=3)
        yield Result(
            f"{name}, int8, 1 row", speeds, {"our q4_0": 0.8} if "repacked" in name else {}
        )


def widths() -> Iterator[Result]:
    """As many weights in short rows as in rows of 4096."""

    def product(name: str, width: int, activations: str) -> Callable[[], np.ndarray]:
        q = fx.QArray(matrix(name, (np.prod(SHAPE) // width, width)), name)
        x = rng.normal(size=width).astype(np.float32)
        run = partial(fx.linear, x, q, activations=activations, threads=1)
        assert_close(run(), x, q, 0.02)
        return run

    for name, activations in (("q4_0", "int8"), ("q8_0", "int8"), ("q4_0", "float32")):
        wide = product(name, SHAPE[1], activations)
        for width, target in WIDTH_TARGETS.items():
            contenders = {"floatx": product(name, width, activations), "width 4096": wide}
            speeds = race(np.prod(SHAPE), contenders, 21, calls=3)
            targets = {"width 4096": target} if activations == "int8" else {}
            yield Result(f"{name}, {activations}, 1 row, width {width}", speeds, targets)


CASES = (int8, float32, repacked, widths)
