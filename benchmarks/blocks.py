"""Large GGUF matrices of realistic blocks."""

from pathlib import Path

import numpy as np

import floatx as fx

VECTORS = Path(__file__).parents[1] / "tests" / "data" / "gguf"


def matrix(name: str, shape: tuple[int, int]) -> np.ndarray:
    """Random bytes, which no branch predictor can learn, with real blocks where that would give
    an infinite or subnormal scale.
    """
    format, rng = fx.formats()[name], np.random.default_rng(0)
    real = np.load(VECTORS / f"{name}.npz")["packed"][:4]
    prefix, size = format._row_extra_bytes, format._unit_bytes

    pool = rng.integers(0, 256, (1 << 15, size), np.uint8)
    with_prefix = np.hstack([np.tile(real[0, :prefix], (len(pool), 1)), pool])
    largest = abs(fx.dequantize(with_prefix, name)).max(axis=1)
    pool = np.vstack([pool[(largest > 1e-2) & (largest < 1e5)], real[:, prefix:].reshape(-1, size)])

    blocks = pool[rng.integers(len(pool), size=(shape[0], shape[1] // format.block))]
    return np.hstack([np.tile(real[0, :prefix], (shape[0], 1)), blocks.reshape(shape[0], -1)])
