"""Trellis formats: the whole encode against a plain C search alone, decoding against a fill."""

import ctypes
import os
import platform
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

import floatx as fx

from .harness import Result, assert_same_bits, on_isa, race, seconds

GROUPS = 8192
FORMATS = {"tcq3": 2.1, "tcq2": 1.4}

# Compilers keep to 256-bit vectors on most AVX-512 machines unless asked, so both are raced.
BUILDS = {"plain C": []}
if platform.machine() == "x86_64" and "avx512" in fx.cpu_info().available:
    BUILDS["plain C, 512-bit"] = ["-mprefer-vector-width=512"]

rng = np.random.default_rng(0)


def gaussian(*shape: int) -> np.ndarray:
    return rng.standard_normal(shape, np.float32)


def plain_search(x: np.ndarray, q: fx.QArray, flags: list[str]) -> Callable[[], object]:
    """Builds tcq_baseline.c, and checks that it finds the paths that `q` holds."""
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("tcq_baseline.c"), Path(folder, "baseline.so")
        options = ["-O3", "-march=native", "-shared", "-fPIC", f"-DK={q.codebook.bits}", *flags]
        subprocess.run([os.environ.get("CC", "cc"), *options, source, "-o", library], check=True)
        search = ctypes.CDLL(str(library)).search
    y, levels, states = fx.tcq.whiten(x), q.codebook.levels, np.empty(x.shape, np.uint16)
    run = partial(search, y.ctypes, levels.ctypes, states.ctypes, len(x))
    run()
    scales = q.data[:, :2].view(np.float16).astype(np.float32)
    assert_same_bits(fx.tcq.decode_rotated(q), levels[states] * scales)
    return run


def groups_a_second(contenders: dict[str, Callable[[], object]]) -> dict[str, float]:
    return race(1e6 * GROUPS, contenders)


def encode() -> Iterator[Result]:
    x = gaussian(GROUPS, 128)
    for name, target in FORMATS.items():
        ours = partial(fx.quantize, x, name, threads=1)
        peers = {build: plain_search(x, ours(), flags) for build, flags in BUILDS.items()}
        speeds = groups_a_second({"floatx": ours, **peers})
        yield Result(f"encode {name}", speeds, dict.fromkeys(BUILDS, target), "k groups/s")


def encode_variants() -> Iterator[Result]:
    x = gaussian(GROUPS, 128)
    for name in FORMATS:
        ours = partial(fx.quantize, x, name, threads=1)
        variants = {"2 threads": partial(ours, threads=2)}
        variants["float64"] = partial(ours, accumulate="float64")
        if fx.cpu_info().isa == "avx512":
            variants["avx2"] = on_isa("avx2", ours)
        speeds = groups_a_second({"floatx": ours, **variants})
        yield Result(f"encode {name}", speeds, unit="k groups/s")


def decode() -> Iterator[Result]:
    for name in FORMATS:
        blocks = fx.quantize(gaussian(GROUPS, 128), name).data
        for groups in (GROUPS, 32 * GROUPS):
            q = fx.QArray(np.tile(blocks, (groups // GROUPS, 1)), name)
            out = np.empty(q.shape, np.float32)
            ours = partial(fx.dequantize, q, out=out, threads=1)
            contenders = {"floatx": ours, "fill": partial(out.fill, 1)}
            contenders["rotated"] = partial(fx.tcq.decode_rotated, q, out=out, threads=1)
            if fx.cpu_info().isa == "avx512":
                contenders["avx2"] = on_isa("avx2", ours)
            speeds = race(out.size, contenders, calls=32 * GROUPS // groups)
            yield Result(f"decode {name}, {groups} groups", speeds, {"fill": 0.4})


def one_token() -> Iterator[Result]:
    """What a generated token costs a layer: 8 heads of 128 values."""
    x, position = gaussian(8, 1, 128), np.array([1000])
    for name in FORMATS:
        cache = fx.zeros((8, 4096, 128), name)
        contenders = {
            "set_rows": partial(fx.set_rows, cache, position, x),
            "quantize": partial(fx.quantize, x, name),
        }
        speeds = {call: 1e-3 / t for call, t in seconds(contenders, calls=200).items()}
        yield Result(f"set_rows {name}, one token", speeds, unit="k calls/s")


CASES = [encode, encode_variants, decode, one_token]
