"""MiMo's fused attention projection: block FP8 in slabs of rows, one for each key-value head.

Each slab was quantised alone, so the blocks start again with each.
"""

import math
from collections.abc import Iterator

import numpy as np

from floatx._base.arrays import Array
from floatx.checkpoint.files.config import Settings
from floatx.checkpoint.files.stored import Derived, Entry

from .pool import CODE_FLOATS, Pool

METHODS = ()


def check(settings: Settings) -> None:
    """The config is that of fp8.py, which also takes a grid that does not fit the slabs."""


def claim(pool: Pool) -> Iterator[Entry]:
    if pool.model.values.get("model_type") != "mimo_v2":
        return
    n_slabs = pool.model.integer("num_key_value_heads") or 0
    block = pool.settings.integers("weight_block_size", 2) or (0, 0)
    if pool.model.word("attention_projection_layout") != "fused_qkv" or min(block) < 1:
        return
    if n_slabs < 1:
        raise pool.model.error("num_key_value_heads", "and it is the number of slabs in qkv_proj")
    pool.notes.append(
        f"qkv_proj keeps the order of its rows. As MiMo is published, that is {n_slabs} slabs, "
        "each of queries, keys and values. Of a dense model, llama.cpp's converter expects all "
        "the queries first"
    )
    for module, scale in pool.ending_in(".qkv_proj.weight_scale_inv"):
        codes = pool.tensors.get(f"{module}.qkv_proj.weight")
        if not codes or codes.dtype not in CODE_FLOATS or len(codes.shape) != 2:
            continue
        slab, rest = divmod(codes.shape[0], n_slabs)
        grid = (n_slabs * -(-slab // block[0]), -(-codes.shape[1] // block[1]))
        if codes.nbytes and not rest and slab % block[0] and scale.shape == grid:
            scale = pool.take(scale.name)
            scale = scale.viewed("float8_e8m0fnu") if scale.dtype == "uint8" else scale
            run = math.gcd(slab, block[0])
            evened = Derived(_for_each_run, (scale, n_slabs, slab // run, block[0] // run))
            options = {"scale": evened, "block": (run, block[1])}
            yield Entry(codes.name, codes.dtype, codes.shape, pool.take(codes.name), options)


def _for_each_run(scale: Array, n_slabs: int, runs_in_slab: int, runs_in_block: int) -> Array:
    """A row of scales for each run of rows, where both slabs and blocks are whole runs."""
    slabs = scale.reshape(n_slabs, -1, scale.shape[1])
    return slabs[:, np.arange(runs_in_slab) // runs_in_block].reshape(-1, scale.shape[1])
