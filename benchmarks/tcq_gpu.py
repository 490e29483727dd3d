"""Launches the two published GPU encoders of the trellis formats."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import cupy
import numpy as np

import floatx as fx
from floatx._registry.formats import REGISTRY

HERE, PACKAGE = Path(__file__).parent, Path(fx.__file__).parent
Encoder = Callable[[], Any]


def block_per_group(x: Any, name: str) -> Encoder:
    kernel, out = _kernel("tcq_block_per_group", name), _blocks(x, name)

    def encode() -> Any:
        kernel((len(x),), (fx.tcq.default_codebook(name).levels.size,), (x, out))
        return out

    return encode


def warp_per_group(x: Any, name: str) -> Encoder:
    kernel, out = _kernel("tcq_warp_per_group", name), _blocks(x, name)
    decisions = cupy.empty((len(x), 128, 64), np.uint8)

    def encode() -> Any:
        kernel((-(-len(x) // 8),), (256,), (x, out, len(x), decisions))
        return out

    return encode


def _blocks(x: Any, name: str) -> Any:
    return cupy.zeros((len(x), REGISTRY[name].block_bytes), np.uint8)


def _kernel(file: str, name: str) -> Any:
    """Compiled with fast math, as their authors do."""
    codebook = fx.tcq.default_codebook(name)
    # In one piece, as CuPy's cache does not look at included files.
    code = (HERE / f"{file}.cu").read_text()
    code = code.replace('#include "tcq_gpu.cuh"', (HERE / "tcq_gpu.cuh").read_text())
    folders = (f"-I{PACKAGE / 'cuda'}", f"-I{PACKAGE / 'include'}")
    options = (*folders, f"-DFX_K={codebook.bits}", "--use_fast_math")
    module = cupy.RawModule(code=code, options=options)
    kernel = module.get_function("encode")

    # The first row and column of the Hadamard matrix are all ones, so the rotation's are the signs.
    rotation = np.sign(fx.tcq.rotate(np.eye(128, dtype=np.float32)))
    signs = {"signs_a": rotation[:, 0] * rotation[0, 0], "signs_b": rotation[0]}
    for symbol, table in {"codebook": codebook.levels, **signs}.items():
        constant = cupy.ndarray(table.shape, np.float32, module.get_global(symbol), None)
        constant[...] = cupy.asarray(table)
    return kernel
