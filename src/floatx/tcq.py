"""Tools for the trellis formats: their codebooks, their rotation, and training."""

from typing import Any

import numpy as np

from floatx._base.arrays import Array
from floatx._interop.devices import moved
from floatx._interop.output import Output
from floatx._interop.runtime import thread_count
from floatx._ops.quantize.verb import quantize
from floatx._ops.rotate import transform
from floatx._qarray.codebook import (
    GROUP,
    SURVIVORS,
    Codebook,
    codebook_for,
    default_codebook,
    trellis_format,
)
from floatx._qarray.indices import flat_rows
from floatx._qarray.qarray import QArray, as_values, on_device_of, values_of

__all__ = [
    "Codebook",
    "decode_rotated",
    "default_codebook",
    "rotate",
    "train",
    "unrotate",
    "whiten",
]


@on_device_of("x")
def rotate(x: Any, *, out: Any = None, threads: int | None = None) -> Any:
    """Applies the formats' orthogonal rotation to each run of 128 values, giving float32."""
    return _transform("rotate", x, "x", out, threads)


@on_device_of("y")
def unrotate(y: Any, *, out: Any = None, threads: int | None = None) -> Any:
    """The inverse of `rotate`."""
    return _transform("unrotate", y, "y", out, threads)


@on_device_of("x")
def whiten(x: Any, *, threads: int | None = None, check: bool = True) -> Any:
    """What the encoder's search sees: each run of 128 values at unit length, and rotated."""
    return _transform("whiten", x, "x", None, threads, check)


@on_device_of("q")
def decode_rotated(
    q: QArray,
    indices: Any = None,
    *,
    dtype: Any = None,
    out: Any = None,
    threads: int | None = None,
    check: bool = True,
) -> Any:
    """`dequantize`, or `get_rows` if given `indices`, without the last step, `unrotate`.

    The rotation keeps inner products, so attention can rotate one query in place of many keys.
    """
    values = values_of(q)
    trellis_format(q.format)
    rows = None if indices is None else flat_rows(values.data, q.shape, indices, check)
    shape = q.shape if rows is None else (*rows.shape, q.shape[-1])
    output = Output(out, shape, dtype, values.arrays())
    return values.decode(rows, output, threads, as_stored=True).result(values.model)


@on_device_of("x")
def train(
    x: Any = None,
    format: Any = "tcq3",
    *,
    start: Any = None,
    iterations: int = 200,
    batch: int = 4096,
    seed: int = 0,
    threads: int | None = None,
) -> Codebook:
    """Trains a codebook by Lloyd's iteration. Given only `format`, it yields the default one.

    Each iteration encodes a batch, and moves every level to the mean of the values that chose it.

    Args:
        x: Values such as `quantize` takes; by default, Gaussian ones drawn afresh for each batch.
        format: A trellis format.
        start: The codebook to improve on; by default, one made of Gaussian quantiles.
        iterations: How many batches to encode.
        batch: The most groups of 128 values in one.
        seed: Decides the batches.
        threads: The most threads to use. The result does not depend on it.
    """
    found, threads = trellis_format(format), thread_count(threads)
    codebook = _quantiles(int(found.bits)) if start is None else codebook_for(found, start)
    for name, count, least in (("iterations", iterations, 0), ("batch", batch, 1)):
        if not isinstance(count, (int, np.integer)):
            raise TypeError(f"{name} must be an integer, not {count!r}")
        if count < least:
            raise ValueError(f"{name} must be at least {least}, not {count}")
    pool = None if x is None else _unit_groups(x, threads)
    random = np.random.RandomState(seed)  # the one generator whose stream NumPy has frozen

    for _ in range(iterations):
        if pool is None:
            groups = random.standard_normal((batch, GROUP)).astype(np.float32)
        else:
            groups = pool if len(pool) <= batch else pool[random.randint(len(pool), size=batch)]
        blocks = quantize(groups, found, codebook=codebook, threads=threads).data
        targets = whiten(groups, threads=threads)
        codebook = _centroids(codebook, moved(blocks, "cpu"), moved(targets, "cpu"))
    return codebook


def _transform(
    name: str, x: Any, argument: str, out: Any, threads: int | None, check: bool = True
) -> Any:
    source = as_values(x, argument)
    return transform(name, source, out, thread_count(threads), check).result(source.model)


def _unit_groups(x: Any, threads: int | None) -> Array:
    """The groups of `x` at unit length, without those that have no direction."""
    groups = transform("whiten", as_values(x, "x"), None, thread_count(threads)).array
    groups = groups.reshape(-1, GROUP)
    groups = groups[groups.any(axis=1)]
    if not len(groups):
        raise ValueError("x has nothing to train on: it is empty or all zeros")
    return unrotate(groups, threads=threads)


def _centroids(codebook: Codebook, blocks: Array, targets: Array) -> Codebook:
    """Each level moved to the mean of its targets. One that has none stays."""
    n_states = codebook.levels.size
    byte, shift = np.divmod(16 + codebook.bits * np.arange(GROUP, dtype=np.uint16), 8)
    pairs = blocks[:, byte] | blocks[:, byte + 1].astype(np.uint16) << 8
    states = (pairs >> shift & n_states - 1).ravel()
    counts = np.bincount(states, minlength=n_states)
    sums = np.bincount(states, targets.ravel(), n_states)
    return Codebook(np.where(counts, sums / np.maximum(counts, 1), codebook.levels))


def _quantiles(bits: int) -> Codebook:
    """64 Gaussian quantiles, dealt to the states by a weighted sum of their base-2^bits digits.

    The branches that enter a survivor, and those that leave it, then both span the whole range.
    Lloyd's iteration only refines such a structure, so the start decides the result.
    """
    from statistics import NormalDist

    weights, gain = {3: ((64, 226, 448), 1.12), 2: ((64, 37, 162, 192), 1.08)}[bits]
    states = np.arange(SURVIVORS << bits)
    sums = sum(w * (states >> bits * i & (1 << bits) - 1) for i, w in enumerate(weights))
    _, ranks = np.unique(sums % states.size, return_inverse=True)
    normal = NormalDist(0, gain / GROUP**0.5)
    return Codebook([normal.inv_cdf((rank + 0.5) / 64) for rank in ranks.tolist()])
