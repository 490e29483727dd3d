"""The CUDA kernels beside the card's bandwidth, cuBLAS, PyTorch and the published trellis encoders.

Every contender is replayed from a CUDA graph, which leaves out the time of Python. floatx is also
timed without one.
"""

import functools
import importlib.util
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
CHECKED_ROWS, CALLS, N_LAYERS = 32, 20, 8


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


def batches(shape: Shape = (28672, 8192)) -> Iterator[Result]:
    """With float16 in and out. Both sides are timed without a graph, which cannot hold cuBLAS."""
    for name in ("q4_k", "iq4_k"):
        band = np.random.default_rng(0).standard_normal((min(shape[0], 128), shape[1]), np.float32)
        blocks = fx.quantize(band / 50, name).data  # random ones would overflow float16
        q = fx.QArray(np.tile(blocks, (shape[0] // len(band), 1)), name).to("cuda")
        dense = fx.dequantize(q, dtype="float16")
        for n_rows, target in ((1, 2.2), (16, 1.5), (512, 0.6)):
            x = _normal((n_rows, shape[1]), np.float16)
            ours = functools.partial(fx.linear, x, q, activations="int8", dtype="float16")
            theirs = functools.partial(x.dot, dense.T)
            expected = theirs().get().astype(np.float32)
            np.testing.assert_allclose(ours().get(), expected, atol=0.03 * abs(expected).max())
            times = seconds({"floatx": _called(ours), "dense": _called(theirs)})
            speeds = {contender: CALLS / time / 1e3 for contender, time in times.items()}
            yield Result(f"linear {name}, {n_rows} rows", speeds, {"dense": target}, "k calls/s")


def bags(shape: Shape = (4_000_000, 128)) -> Iterator[Result]:
    """Bags of 40 random rows, twice as many in all as the table has, counting their bytes."""
    indices = np.random.default_rng(0).integers(0, shape[0], (-(-shape[0] // 20), 40))
    there, offsets = cupy.asarray(indices.ravel()), cupy.arange(len(indices)) * 40
    for name in ("rowwise8", "rowwise4"):
        table = _weights(name, shape)
        on_gpu = table.to("cuda")
        run = functools.partial(fx.embedding_bag, on_gpu, there, offsets, check=False)
        expected = fx.embedding_bag(table, indices[:CHECKED_ROWS])
        np.testing.assert_allclose(run()[:CHECKED_ROWS].get(), expected, atol=1e-4)
        n_bytes, room = indices.size * table.data.shape[1], cupy.empty(shape, np.uint8)
        yield _beside_a_copy(f"bags of {name}", run, n_bytes, room, None)


def attention(shape: tuple[int, int, int] = (8, 32768, 128)) -> Iterator[Result]:
    """One token, with four query heads for each key head, over 8 layers to outgrow the cache."""
    keys, values = (_normal(shape, np.float16, seed) for seed in (1, 2))
    query = _normal((4 * shape[0], 1, shape[2]), np.float16)
    exact = fx.attention(query, keys, values).get()
    for name, target in (("tcq3", 1), ("q4_0", 1.5)):
        layers = [fx.KVCache(shape[:1], shape[2], name, like=keys) for _ in range(N_LAYERS)]
        for cache in layers:
            cache.append(keys, values)
        assert np.linalg.norm(layers[0].attend(query).get() - exact) < 0.4 * np.linalg.norm(exact)
        times = _seconds({"floatx": lambda layers=layers: [c.attend(query) for c in layers]})
        times |= _pytorchs_attention(query, keys, values)
        speeds = {contender: N_LAYERS / time / 1e3 for contender, time in times.items()}
        targets = {"PyTorch": target} if "PyTorch" in times else {}
        yield Result(f"attention on {name}", speeds, targets, "k calls/s")


def _pytorchs_attention(*arrays: Any) -> dict[str, float]:
    """In bfloat16 and a graph, with each group's heads folded into the query axis."""
    torch = importlib.util.find_spec("torch") and importlib.import_module("torch")
    if not (torch and torch.cuda.is_available()):
        return {}
    query, keys, values = (torch.from_dlpack(array).bfloat16()[None] for array in arrays)
    query = query.view(1, keys.shape[1], -1, query.shape[-1])
    layers, graph = (
        [(keys.clone(), values.clone()) for _ in range(N_LAYERS)],
        torch.cuda.CUDAGraph(),
    )
    attend = functools.partial(torch.nn.functional.scaled_dot_product_attention, query)
    attend(keys, values)
    with torch.cuda.graph(graph):
        for layer in layers * CALLS:
            attend(*layer)
    time = seconds({"PyTorch": lambda: (graph.replay(), torch.cuda.synchronize())})["PyTorch"]
    return {"PyTorch": time / CALLS}


def calls(shape: tuple[int, int, int] = (8, 1024, 128)) -> Iterator[Result]:
    """One token's calls, which take as long as their Python and their launches."""
    x, index = _normal((shape[0], 1, shape[2]), np.float16), cupy.arange(1)
    for name in ("tcq3", "q4_0", "nvfp4"):
        q = fx.zeros(shape, name, like=x)
        runs = {
            "set_rows": functools.partial(fx.set_rows, q, index, x, check=False),
            "get_rows": functools.partial(fx.get_rows, q, index, check=False),
            "linear": functools.partial(fx.linear, x, q[0], dtype="float16"),
        }
        for verb, run in runs.items():
            speeds = {contender: 1e-3 / t for contender, t in _seconds({"floatx": run}).items()}
            yield Result(f"{verb}, {name}, one token", speeds, unit="k calls/s")


def tcq(sizes: tuple[int, int] = (65536, 8)) -> Iterator[Result]:
    for name in ("tcq3", "tcq2"):
        for n_groups, targets in zip(sizes, ((3.74, 1.3), (1, 1)), strict=True):
            x = _normal((n_groups, 128), np.float32)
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
    case: str, run: Callable[[], Any], n_bytes: int, room: Any, target: float | None
) -> Result:
    """The bandwidth is that of copying one half of `room` to the other."""
    source, destination = room.view(np.uint32).reshape(2, -1)
    copy = functools.partial(destination.__setitem__, ..., source)
    times = _seconds({"floatx": run, "bandwidth": copy})
    speeds = {k: (room.nbytes if k == "bandwidth" else n_bytes) / t / 1e9 for k, t in times.items()}
    return Result(case, speeds, {"bandwidth": target} if target else {}, "GB/s")


def _normal(shape: tuple[int, ...], dtype: Any, seed: int = 0) -> Any:
    return cupy.asarray(
        np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)
    )


def _seconds(contenders: Contenders) -> dict[str, float]:
    runs = {name: _recorded(run) for name, run in contenders.items()}
    runs["floatx without a graph"] = _called(contenders["floatx"])
    return {name: time / CALLS for name, time in seconds(runs).items()}


def _called(run: Callable[[], object]) -> Callable[[], None]:
    def call() -> None:
        for _ in range(CALLS):
            run()
        cupy.cuda.get_current_stream().synchronize()

    return call


def _recorded(run: Callable[[], object]) -> Callable[[], None]:
    run()  # whatever must be compiled
    cupy.cuda.get_current_stream().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        for _ in range(CALLS):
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


CASES = [decode, linear, batches, bags, attention, calls, tcq]
