"""Decoding FP8 and FP4 to bfloat16, against widening as many bytes, PyTorch and ml_dtypes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import ml_dtypes
import numpy as np
import torch

import floatx as fx

from .harness import Result, assert_same_bits, on_isa, race

LARGE, IN_CACHE = (7168, 8192), (256, 1024)
BF16 = ml_dtypes.bfloat16

torch.set_num_threads(1)
rng = np.random.default_rng(0)


@dataclass
class Workload:
    name: str
    q: fx.QArray
    pytorch: Callable[[], torch.Tensor]
    ml_dtypes: Callable[[], np.ndarray]

    def floatx(self, out: np.ndarray | None = None, threads: int = 1) -> np.ndarray:
        return fx.dequantize(self.q, dtype="bfloat16", out=out, threads=threads)

    def peers(self) -> dict[str, Callable[[], object]]:
        assert_same_bits(self.floatx(), self.ml_dtypes())
        assert_same_bits(self.floatx(), self.pytorch().view(torch.int16).numpy())
        return {"PyTorch": self.pytorch, "ml_dtypes": self.ml_dtypes}


def finite_codes(shape: tuple[int, ...]) -> np.ndarray:
    codes = rng.integers(0, 256, shape, np.uint8)
    codes[codes & 0x7F == 0x7F] = 0
    return codes


def block_fp8(shape: tuple[int, int]) -> Workload:
    codes = finite_codes(shape)
    tiled = codes.reshape(shape[0] // 128, 128, shape[1] // 128, 128)
    scale = rng.uniform(1e-4, 1e-2, (len(tiled), 1, tiled.shape[2], 1)).astype(np.float32)
    weights, scales = torch.from_numpy(tiled).view(torch.float8_e4m3fn), torch.from_numpy(scale)
    values = tiled.view(ml_dtypes.float8_e4m3fn)
    return Workload(
        "block FP8",
        fx.QArray(codes, "float8_e4m3fn", scale=scale[:, 0, :, 0], block=(128, 128)),
        lambda: (weights.float() * scales).bfloat16().view(shape),
        lambda: (values.astype(np.float32) * scale).astype(BF16).reshape(shape),
    )


def nvfp4(shape: tuple[int, int]) -> Workload:
    packed = rng.integers(0, 256, (shape[0], shape[1] // 2), np.uint8)
    scale, global_scale = finite_codes((shape[0], shape[1] // 16)), np.float32(0.003)
    table = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)

    def with_pytorch() -> torch.Tensor:
        both = torch.from_numpy(packed)
        codes = torch.stack([both & 15, both >> 4], -1).view(*scale.shape, 16)
        factor = torch.from_numpy(scale).view(torch.float8_e4m3fn).float() * global_scale
        return (torch.from_numpy(table)[codes.int()] * factor[..., None]).bfloat16().view(shape)

    def with_ml_dtypes() -> np.ndarray:
        codes = np.stack([packed & 15, packed >> 4], -1).reshape(*scale.shape, 16)
        factor = scale.view(ml_dtypes.float8_e4m3fn).astype(np.float32) * global_scale
        values = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32)
        return (values * factor[..., None]).astype(BF16).reshape(shape)

    q = fx.QArray(packed, "nvfp4", scale=scale, global_scale=global_scale)
    return Workload("NVFP4", q, with_pytorch, with_ml_dtypes)


def fresh_output() -> Iterator[Result]:
    codes = finite_codes(LARGE)
    for work in (block_fp8(LARGE), nvfp4(LARGE)):
        speeds = race(
            codes.size, {"floatx": work.floatx, "astype": partial(codes.astype, np.uint16)}
        )
        speeds |= race(codes.size, work.peers(), rounds=1)
        yield Result(f"{work.name}, fresh output", speeds, {"astype": 0.9})


def into_out() -> Iterator[Result]:
    codes, room = finite_codes(LARGE), np.zeros(2 * np.prod(LARGE) + 128, np.uint8)
    for work in (block_fp8(LARGE), nvfp4(LARGE)):
        for offset in (0, 16, 1):
            start = -room.ctypes.data % 64 + offset
            out = room[start : start + 2 * codes.size].view(BF16).reshape(LARGE)
            aligned = room[: 2 * codes.size].view(np.uint16).reshape(LARGE)
            contenders = {
                "floatx": partial(work.floatx, out),
                "copyto": partial(np.copyto, aligned, codes),
            }
            case = f"{work.name}, into out at 64n + {offset}"
            yield Result(case, race(codes.size, contenders), {"copyto": 1.1})


def in_cache() -> Iterator[Result]:
    for work in (block_fp8(IN_CACHE), nvfp4(IN_CACHE)):
        speeds = race(np.prod(IN_CACHE), {"floatx": work.floatx, **work.peers()}, 21, calls=10)
        yield Result(f"{work.name}, 256 x 1024", speeds, {"PyTorch": 15})


def tiny_call() -> Iterator[Result]:
    q = fx.QArray(finite_codes((32,)), "float8_e4m3fn", scale=0.5)
    speeds = race(1e3, {"floatx": partial(fx.dequantize, q, dtype="bfloat16")}, calls=2000)
    speeds["a call in 5 microseconds"] = 0.2
    yield Result("32 values", speeds, {"a call in 5 microseconds": 1}, "M calls/s")


def avx2() -> Iterator[Result]:
    if "avx512" not in fx.cpu_info().available:
        return
    for shape, calls, targets in ((LARGE, 1, {"AVX-512": 0.95}), (IN_CACHE, 20, {})):
        out = np.zeros(shape, BF16)
        for work in (block_fp8(shape), nvfp4(shape)):
            run = partial(work.floatx, out)
            contenders = {"floatx": on_isa("avx2", run), "AVX-512": on_isa("avx512", run)}
            case = f"{work.name}, {shape[0]} x {shape[1]}, AVX2"
            yield Result(case, race(out.size, contenders, 15, calls), targets)


def two_threads() -> Iterator[Result]:
    for shape, calls in ((LARGE, 1), ((1024, 1024), 10), (IN_CACHE, 50)):
        run = partial(block_fp8(shape).floatx, np.zeros(shape, BF16))
        speeds = race(np.prod(shape), {"floatx": partial(run, 2), "one thread": run}, 15, calls)
        yield Result(f"block FP8, {shape[0]} x {shape[1]}, two threads", speeds)


def layouts() -> Iterator[Result]:
    """Every way of scaling, and the other elements and outputs, against block e4m3 to bfloat16."""
    (rows, cols), e4m3 = LARGE, "float8_e4m3fn"
    codes = finite_codes(LARGE)
    outs = {dtype: np.zeros(LARGE, dtype) for dtype in ("bfloat16", "float16", "float32")}
    grid = np.full((rows // 128, cols // 128), 0.01, np.float32)

    def scaled(block: tuple[int, int], format: str = e4m3, **options: object) -> fx.QArray:
        shape = (-(-rows // block[0]), -(-cols // block[1]))
        return fx.QArray(codes, format, scale=np.full(shape, 0.01, BF16), block=block, **options)

    cases = {
        "no scale": fx.QArray(codes, e4m3),
        "1-D, one scale": fx.QArray(codes.ravel(), e4m3, scale=0.01),
        "a scale per row": scaled((1, cols)),
        "a scale per column": scaled((rows, 1)),
        "a scale per value": scaled((1, 1)),
        "runs of 3": scaled((128, 3)),
        "runs of 100": scaled((1, 100)),
        "divide": scaled((128, 128), divide=True),
        "uint8, zero point": scaled((128, 128), "uint8", zero_point=grid),
        "uint8, bias": scaled((128, 128), "uint8", bias=grid),
        "mxfp8": fx.QArray(codes, "mxfp8", scale=np.full((rows, cols // 32), 120, np.uint8)),
        "e5m2": scaled((128, 128), "float8_e5m2"),
        "e4m3fnuz": scaled((128, 128), "float8_e4m3fnuz"),
        "e5m2fnuz": scaled((128, 128), "float8_e5m2fnuz"),
    }
    targets = dict.fromkeys(("mxfp8", "e5m2", "e4m3fnuz", "e5m2fnuz", "to float16"), 0.85)
    targets |= dict.fromkeys(
        ("a scale per column", "divide", "uint8, zero point", "uint8, bias"), 0.6
    )
    usual = partial(fx.dequantize, scaled((128, 128)), out=outs["bfloat16"], threads=1)
    runs = [(name, q, "bfloat16") for name, q in cases.items()]
    runs += [(f"to {dtype}", scaled((128, 128)), dtype) for dtype in ("float16", "float32")]
    for name, q, dtype in runs:
        ours = partial(fx.dequantize, q, out=outs[dtype].reshape(q.shape), threads=1)
        speeds = race(codes.size, {"floatx": ours, "block e4m3": usual})
        yield Result(name, speeds, {"block e4m3": targets[name]} if name in targets else {})


CASES = (fresh_output, into_out, in_cache, tiny_call, avx2, two_threads, layouts)
