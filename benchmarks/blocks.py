"""Large matrices of realistic blocks."""

from pathlib import Path

import numpy as np

import floatx as fx
from floatx._qarray.qarray import wrap
from floatx._qarray.values import rebuild
from floatx._registry.formats import REGISTRY

VECTORS = Path(__file__).parents[1] / "tests" / "data" / "gguf"


def matrix(name: str, shape: tuple[int, int]) -> np.ndarray:
    """Random bytes, which no branch predictor can learn, with real blocks where that would give
    an infinite or subnormal scale.
    """
    format, rng = REGISTRY[name], np.random.default_rng(0)
    real = np.load(VECTORS / f"{name}.npz")["packed"][:4]
    prefix, size = format.row_extra_bytes, format.block_bytes

    pool = rng.integers(0, 256, (1 << 15, size), np.uint8)
    with_prefix = np.hstack([np.tile(real[0, :prefix], (len(pool), 1)), pool])
    largest = abs(fx.dequantize(with_prefix, name)).max(axis=1)
    pool = np.vstack([pool[(largest > 1e-2) & (largest < 1e5)], real[:, prefix:].reshape(-1, size)])

    blocks = pool[rng.integers(len(pool), size=(shape[0], shape[1] // format.block))]
    return np.hstack([np.tile(real[0, :prefix], (shape[0], 1)), blocks.reshape(shape[0], -1)])


def packed_integers(name: str, shape: tuple[int, int], shuffled: bool = False) -> fx.QArray:
    """4-bit GPTQ or AWQ as `load` gives it, in groups of 128 with zero points."""
    (rows, cols), rng = shape, np.random.default_rng(0)

    def words(*size: int) -> np.ndarray:
        return rng.integers(0, 2**32, size, np.uint32).view(np.int32)

    scale = rng.uniform(0.005, 0.02, (cols // 128, rows)).astype(np.float16)
    parts = {"shape": shape, "scale": scale, "zeros": words(cols // 128, rows // 8)}
    if name == "awq":
        return wrap(rebuild(words(cols, rows // 8), name, group_size=128, **parts))
    groups = np.arange(cols, dtype=np.int32) // 128
    parts["groups"] = rng.permutation(groups) if shuffled else groups
    return wrap(rebuild(words(cols // 8, rows), name, bits=4, version=1, **parts))
