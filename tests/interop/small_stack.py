"""Runs every kernel on a thread with the smallest stack that a C library gives by default."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import floatx as fx
from oracles import sample

MUSL_STACK_BYTES = 128 << 10


def use(name, format, q, x):
    for dtype in ("float32", "bfloat16"):
        fx.dequantize(q, dtype=dtype, threads=1)
    fx.embedding_bag(q, [[0, 1]], threads=1)
    fx.Tables([q, q], remap=[None, [0, -1]])([0, 1], [0, 1, 2], threads=1)
    heads = fx.QArray(x[None], "float16")
    fx.attention(x[None, :9], heads, heads, causal=True, threads=1)
    fx.repack(q, threads=1)
    fx.tcq.rotate(q, threads=1)
    for rows in (1, 9, len(x)):
        for activations in ("float32", "int8"):
            fx.linear(x[:rows], q, activations=activations, threads=1)
    if "quantize" not in format.verbs:
        return
    options = {
        "gguf": {"importance": np.ones(x.shape[1])},
        "trellis": {"codebook": q.codebook},
        "element": {"block": 32} if name in ("int8", "uint8", "float8_e4m3fn") else {},
    }.get(format.family, {})
    fx.quantize(x[:1], name, threads=1, **options)
    if format.family == "gguf" or name in ("mxfp4", "packed_int"):
        fx.quantize(x[:1], name, threads=1, hessian=np.eye(x.shape[1]) + 1)
    if q.codebook:
        fx.quantize(x[:1], name, threads=1, accumulate="float64", **options)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    threading.stack_size(MUSL_STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        for name, format in fx.formats().items():
            print(name, flush=True)
            x = rng.uniform(0.5, 1, (256, 512)).astype(np.float16)
            thread.submit(use, name, format, sample(name, 64, 512, rng).q, x).result()
