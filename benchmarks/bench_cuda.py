"""The CUDA kernels beside the card's memory bandwidth, and beside the published trellis encoders.

Every contender is replayed from a CUDA graph, so the time of Python is in none of the figures.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import cupy
import ml_dtypes
import numpy as np

import floatx as fx
from floatx._qarray.qarray import values_of, wrap
from floatx._qarray.values import rebuild
from floatx._registry.formats import REGISTRY

from . import tcq_gpu
from .blocks import matrix
from .harness import Contenders, Result, assert_same_bits, seconds

Shape = tuple[int, int]

PACKED_TABLES = ("iq2_k", "iq3_k", "iq4_k")
CHECKED_ROWS = 32


def decode(shape: Shape = (16384, 16384)) -> Iterator[Result]:
    """To bfloat16, counting the bytes read and written."""
    out = cupy.empty(shape, np.uint16).view(ml_dtypes.bfloat16)
    for name, format in REGISTRY.items():
        if format.family == "dense" or name.startswith("turbo"):
            continue
        q = _weights(name, shape)
        on_gpu = q.to("cuda")
        run = functools.partial(fx.dequantize, on_gpu, out=out)
        first_rows = run().view(np.uint16)[:CHECKED_ROWS].get()
        assert_same_bits(first_rows, fx.dequantize(q[:CHECKED_ROWS], dtype="bfloat16"))
        is_headline = name in PACKED_TABLES or format.kernel.startswith(("float8", "float4"))
        target = 0.8 if is_headline else 0.7
        yield _beside_a_copy(f"{name} to bfloat16", run, q.nbytes + out.nbytes, out, target)


def linear(shape: Shape = (32768, 16384)) -> Iterator[Result]:
    """One row of x, counting the bytes of the weights."""
    x = np.random.default_rng(0).standard_normal(shape[1], np.float32)
    x_on_gpu, room = cupy.asarray(x), cupy.empty((shape[0], shape[1] // 2), np.uint8)
    cases = [(name, "int8") for name in (*PACKED_TABLES, "q4_k", "q8_0")]
    for name, activations in [*cases, ("float8_e4m3fn", "float32"), ("q4_k", "float32")]:
        q = _weights(name, shape)
        run = functools.partial(fx.linear, x_on_gpu, q.to("cuda"), activations=activations)
        expected = fx.linear(x, q[:CHECKED_ROWS], activations=activations)
        tolerance = 1e-4 * abs(expected).max()
        np.testing.assert_allclose(run()[:CHECKED_ROWS].get(), expected, atol=tolerance)
        yield _beside_a_copy(f"linear {name}, {activations} x", run, q.nbytes, room, 0.7)


def tcq(batches: tuple[int, int] = (65536, 8)) -> Iterator[Result]:
    for name in ("tcq3", "tcq2"):
        for n_groups, targets in zip(batches, ((3.74, 1.3), (1, 1)), strict=True):
            x = cupy.asarray(np.random.default_rng(0).standard_normal((n_groups, 128), np.float32))
            baselines = {
                "block per group": tcq_gpu.block_per_group(x, name),
                "warp per group": tcq_gpu.warp_per_group(x, name),
            }
            ours = functools.partial(fx.quantize, x, name, check=False)
            expected = ours().data.get()
            for encode in baselines.values():  # fast math may tip a near tie, or a scale
                assert (encode().get() == expected).all(axis=1).mean() > 0.85
            times = _seconds({"floatx": ours, **baselines})
            yield Result(
                f"encode {name}, {n_groups} groups",
                {contender: n_groups / time / 1e6 for contender, time in times.items()},
                dict(zip(baselines, targets, strict=True)),
                "M groups/s",
            )


def _beside_a_copy(
    case: str, run: Callable[[], Any], n_bytes: int, room: Any, target: float
) -> Result:
    """The bandwidth is that of copying one half of `room` to the other."""
    source, destination = room.view(np.uint32).reshape(2, -1)
    copy = functools.partial(destination.__setitem__, ..., source)
    times = _seconds({"floatx": run, "bandwidth": copy})
    speeds = {"floatx": n_bytes / times["floatx"], "bandwidth": room.nbytes / times["bandwidth"]}
    return Result(case, {k: v / 1e9 for k, v in speeds.items()}, {"bandwidth": target}, "GB/s")


def _seconds(contenders: Contenders, calls: int = 20) -> dict[str, float]:
    replays = {name: _recorded(run, calls) for name, run in contenders.items()}
    return {name: time / calls for name, time in seconds(replays).items()}


def _recorded(run: Callable[[], object], calls: int) -> Callable[[], None]:
    run()  # whatever must be compiled
    cupy.cuda.get_current_stream().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        for _ in range(calls):
            run()
        graph = stream.end_capture()

    def replay() -> None:
        graph.launch(stream)
        stream.synchronize()

    return replay


def _weights(name: str, shape: Shape) -> fx.QArray:
    """On the CPU. Element formats have the scales that checkpoints usually give them."""
    format, (rows, cols) = REGISTRY[name], shape
    if format.family == "gguf":
        return fx.QArray(matrix(name, shape), name)
    if format.family == "checkpoint":
        return _packed(name, rows, cols)
    x = np.random.default_rng(0).standard_normal((min(rows, 128), cols), np.float32)
    if name == "float8_e8m0fnu":
        x = abs(x)
    takes_block = format.family == "element" and not format.scale_dtype and "e8m0" not in name
    band = fx.quantize(x, name, block=(128, 128) if takes_block else None)
    options = values_of(band).options() | {"shape": shape}
    for key in options.keys() & {"scale", "bias"}:
        options[key] = np.tile(options[key], (rows // len(x), 1))
    return fx.QArray(np.tile(band.data, (rows // len(x), 1)), name, **options)


def _packed(name: str, rows: int, cols: int) -> fx.QArray:
    rng, groups = np.random.default_rng(0), cols // 128

    def codes(*shape: int, dtype: Any = np.int32) -> np.ndarray:
        info = np.iinfo(dtype)
        return rng.integers(info.min, info.max, shape, dtype, endpoint=True)

    def scales(*shape: int, dtype: Any = np.float16) -> np.ndarray:
        return rng.uniform(0.01, 0.1, shape).astype(dtype)

    parts: dict[str, Any]
    if name in ("gptq", "awq"):
        data = codes(cols // 8, rows) if name == "gptq" else codes(cols, rows // 8)
        parts = {"scale": scales(groups, rows), "zeros": codes(groups, rows // 8)}
        parts |= {"group_size": 128} | ({"bits": 4, "version": 2} if name == "gptq" else {})
    elif name == "packed_int":
        data = codes(rows, cols // 8)
        parts = {"scale": scales(rows, groups), "bits": 4, "group_size": 128}
    elif name == "bnb4":
        data = codes(rows * cols // 2, dtype=np.uint8)
        parts = {"scale": scales(rows * cols // 64, dtype=np.float32), "group_size": 64}
        parts["levels"] = np.linspace(-1, 1, 16, dtype=np.float32)
    elif name == "bnb8":
        data, parts = codes(rows, cols, dtype=np.int8), {"scale": scales(rows, dtype=np.float32)}
    elif name == "nvfp4_transposed":
        data, parts = codes(rows // 2, cols, dtype=np.uint8), {"global_scale": np.ones(1, "f4")}
        parts["scale"] = scales(rows // 16, cols, dtype=ml_dtypes.float8_e4m3fn)
    else:
        data = codes(cols, rows // 2, dtype=np.uint8)
        parts = {"scale": scales(cols, rows // 32, dtype=ml_dtypes.float8_e8m0fnu)}
    return wrap(rebuild(data, name, shape=(rows, cols), **parts))


CASES = [decode, linear, tcq]
