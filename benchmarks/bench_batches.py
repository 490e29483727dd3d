"""Products with many rows of int8 activations, against ggml's faster matrix product."""

import math
import statistics
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch

import floatx as fx

from .bench_linear import SHAPE, assert_close
from .blocks import matrix, packed_integers
from .ggml_graph import Product
from .harness import Result, race, seconds

FORMATS = ("q4_0", "q8_0", "q4_k", "q6_k", "iq4_xs", "iq2_xxs")
UNIT = "G products/s"

rng = np.random.default_rng(0)


def ours(x: np.ndarray, q: fx.QArray, threads: int = 1) -> Callable[[], object]:
    """Into `out`, as ggml's graph has its result allocated."""
    out = np.zeros((len(x), len(q)), np.float32)
    run = partial(fx.linear, x, q, activations="int8", out=out, threads=threads)
    assert_close(run(), x, q, 0.02)
    return run


def activations(n_rows: int, cols: int = SHAPE[1]) -> np.ndarray:
    return rng.standard_normal((n_rows, cols), np.float32)


def against_ggml(name: str, n_rows: int) -> Result:
    x, q = activations(n_rows), fx.QArray(matrix(name, SHAPE), name)
    products = {buffer: Product(name, q.data, x, buffer) for buffer in ("CPU", "CPU_REPACK")}
    peers = {buffer: product for buffer, product in products.items() if product.is_supported}
    for product in peers.values():
        product()
        assert_close(product.values(), x, q, 0.03)
    rounds = 5 if n_rows > 32 else 15
    speeds = race(n_rows * math.prod(SHAPE), {"floatx": ours(x, q), **peers}, rounds)
    speeds = {"floatx": speeds.pop("floatx"), "ggml": max(speeds.values())}
    return Result(f"{name}, {n_rows} rows", speeds, {"ggml": 1}, UNIT)


def ggml() -> Iterator[Result]:
    results = []
    for name in FORMATS:
        for n_rows in (8, 32, 128, 512):
            results.append(against_ggml(name, n_rows))
            yield results[-1]
    means = {
        who: statistics.geometric_mean(r.speeds[who] for r in results) for who in ("floatx", "ggml")
    }
    yield Result(
        "geometric mean", means, {"ggml": 1.25 if fx.cpu_info().isa == "avx512" else 1}, UNIT
    )


def one_row() -> Iterator[Result]:
    for name in (*FORMATS, "iq3_xxs"):
        yield against_ggml(name, 1)


def formats() -> Iterator[Result]:
    """Those that ggml lacks, against our own Q4_K."""
    x, values = activations(512), activations(SHAPE[0])
    peer = ours(x, fx.QArray(matrix("q4_k", SHAPE), "q4_k"))
    weights = {
        **{name: fx.QArray(matrix(name, SHAPE), name) for name in ("iq2_k", "iq3_k", "iq4_k")},
        **{name: fx.quantize(values, name) for name in ("mxfp4", "nvfp4")},
        "repacked gptq": fx.repack(packed_integers("gptq", SHAPE)),
    }
    for name, q in weights.items():
        speeds = race(len(x) * values.size, {"floatx": ours(x, q), "our q4_k": peer}, 7)
        yield Result(f"{name}, 512 rows", speeds, {"our q4_k": 0.8}, UNIT)


def small_weights() -> Iterator[Result]:
    torch.set_num_threads(1)
    x, values = activations(512, 576), activations(1536, 576)
    dense = [torch.from_numpy(array).bfloat16() for array in (x, values)]
    for name in ("q4_0", "q8_0"):
        contenders = {
            "floatx": partial(
                fx.linear, x, fx.quantize(values, name), activations="int8", threads=1
            ),
            "PyTorch bfloat16": partial(torch.nn.functional.linear, *dense),
            "PyTorch float32": partial(torch.nn.functional.linear, *(t.float() for t in dense)),
        }
        speeds = race(len(x) * values.size, contenders, 15)
        yield Result(f"{name}, 512 rows, 1536 x 576", speeds, {"PyTorch bfloat16": 1}, UNIT)


def threads() -> Iterator[Result]:
    q = fx.QArray(matrix("q4_k", SHAPE), "q4_k")
    for n_rows in (32, 128, 512):
        x = activations(n_rows)
        speeds = race(
            n_rows * math.prod(SHAPE), {"floatx": ours(x, q, 2), "1 thread": ours(x, q)}, 15
        )
        yield Result(f"q4_k, {n_rows} rows, 2 threads", speeds, {"1 thread": 1.8}, UNIT)


def call() -> Iterator[Result]:
    torch.set_num_threads(1)
    x, weights = torch.from_numpy(activations(1, 32)), torch.from_numpy(activations(16, 32))
    for kind in ("float32", "int8"):
        contenders = {
            "floatx": partial(fx.linear, x, fx.quantize(weights, "q8_0"), activations=kind),
            "PyTorch": partial(torch.nn.functional.linear, x, weights),
        }
        speeds = {who: 1e-6 / t for who, t in seconds(contenders, 21, calls=500).items()}
        yield Result(f"16 x 32, tensors, {kind}", speeds, {"PyTorch": 0.5}, "M calls/s")


CASES = (ggml, one_row, formats, small_weights, threads, call)
