"""Attention on a packed cache against 16-bit peers, and what it costs to fill and to hold."""

import copy
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

import floatx as fx

from .ggml_graph import Attention
from .harness import Result, seconds

HEADS, KV_HEADS, TOKENS, TILE = 32, 8, 8192, 128
TARGETS = {"q8_0": 2, "q4_0": 2, "tcq3": 1.2, "tcq2": None, "float16": None}
BITS = {"tcq3": 3.7, "tcq2": 2.7}

rng = np.random.default_rng(0)


def gaussian(*shape: int) -> np.ndarray:
    return rng.standard_normal(shape, np.float32).astype(np.float16)


def filled(format: str, keys: np.ndarray, values: np.ndarray) -> fx.KVCache:
    cache = fx.KVCache(KV_HEADS, keys.shape[-1], format)
    cache.append(keys, values)
    return cache


def in_turn(layers: list[Callable[[], object]]) -> Callable[[], object]:
    return lambda: [layer() for layer in layers]


def with_pytorch(query: np.ndarray, *cached: np.ndarray) -> Callable[[], torch.Tensor]:
    """With each group's heads folded into the query axis, which is its fastest way."""
    folded = query.reshape(KV_HEADS, -1, query.shape[-1])
    tensors = (torch.from_numpy(x)[None].bfloat16() for x in (folded, *cached))
    return partial(scaled_dot_product_attention, *tensors)


def one_token() -> Iterator[Result]:
    """Each contender goes through enough layers to outgrow the last-level cache."""
    torch.set_num_threads(1)
    for size in (128, 64):
        n_layers, query = 2048 // size, gaussian(HEADS, 1, size).astype(np.float32)
        keys, values = gaussian(2, KV_HEADS, TOKENS, size)
        layers = {
            "ggml float16": [Attention(query, keys, values) for _ in range(n_layers)],
            "PyTorch bfloat16": [with_pytorch(query, keys, values) for _ in range(n_layers)],
        }
        exact, peers = fx.attention(query, keys, values), list(layers)
        (graph, *_), (sdpa, *_) = layers.values()
        graph()
        for theirs in (graph.values(), sdpa().float().numpy().reshape(exact.shape)):
            assert np.linalg.norm(theirs - exact) < 0.03 * np.linalg.norm(exact)
        for format in TARGETS:
            cache = filled(format, keys, values)
            expected = fx.attention(query, *cache.dequantize())
            np.testing.assert_allclose(cache.attend(query), expected, atol=1e-5)
            caches = [copy.deepcopy(cache) for _ in range(n_layers)]
            layers[format] = [partial(each.attend, query, threads=1) for each in caches]
        times = seconds({name: in_turn(calls) for name, calls in layers.items()})
        for format, target in TARGETS.items():
            speeds = {name: n_layers / times[name] for name in (format, *peers)}
            targets = dict.fromkeys(peers, target) if target else {}
            yield Result(f"{format}, heads of {size}", speeds, targets, "calls/s")


def two_threads() -> Iterator[Result]:
    query = gaussian(HEADS, 1, 128)
    cache = filled("tcq3", *gaussian(2, KV_HEADS, TOKENS, 128))
    times = seconds(
        {f"threads={n}": partial(cache.attend, query, threads=n) for n in (2, 1)}, 9, 10
    )
    yield Result("tcq3, heads of 128", {name: 1 / t for name, t in times.items()}, unit="calls/s")


def append() -> Iterator[Result]:
    """A tile's tokens one at a time, against one call of the encoder on as many values."""

    def token_by_token(cache: fx.KVCache, tokens: list[np.ndarray]) -> None:
        for keys, values in tokens:
            cache.append(keys, values, threads=1)

    for size in (128, 64):
        for dtype in ("float16", "float32"):
            tile = gaussian(TILE, 2, KV_HEADS, 1, size).astype(dtype)
            cache = filled("tcq3", *gaussian(2, KV_HEADS, TOKENS, size).astype(dtype))
            contenders = {
                "append": partial(token_by_token, cache, [tuple(token) for token in tile]),
                "search": partial(fx.quantize, tile.reshape(-1, 128), "tcq3", threads=1),
            }
            speeds = {name: TILE / t / 1e3 for name, t in seconds(contenders, rounds=32).items()}
            yield Result(f"tcq3, {size} {dtype}", speeds, {"search": 1 / 1.3}, "k tokens/s")


def bits() -> Iterator[Result]:
    """As more is better in a Result, it sets the allowance against the size."""
    tokens = gaussian(2, KV_HEADS, TOKENS, 128)
    for format, allowed in BITS.items():
        for dtype in ("float16", "float32"):
            held = 8 * filled(format, *tokens.astype(dtype)).nbytes / tokens.size
            yield Result(
                f"{format} of {dtype}", {"allowed": allowed, "held": held}, {"held": 1}, "bits"
            )


CASES = [one_token, two_threads, append, bits]
