"""Launches attention (tokens.cuh), and the steps of a cache."""

import ctypes
from ctypes import c_float, c_int64, c_uint64, c_void_p
from typing import Any, NamedTuple

import cupy
import numpy as np

from floatx._base.arrays import Array
from floatx._base.backend import Context, Scoring, Segment
from floatx._registry.formats import REGISTRY
from floatx.cuda.launch import WARP, address, by_value, ceil_div, faults, lanes_for, launch
from floatx.cuda.ops.decode import as_floats
from floatx.cuda.tensor import ABSENT, Tensor, format_id, rows_of

_TILE, _BLOCK = 128, 4  # tokens, and rows of queries
_QUAD_BYTES = 16
_GROUP = REGISTRY["tcq3"].block_values
_WORK_BYTES = 256 << 20  # for a round, unless one block needs more


class _Work(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("scores", "peaks", "totals", "sums")),
        *((name, c_uint64) for name in ("first_block", "n_blocks", "n_tiles", "n_rows")),
    )


class _Side(ctypes.Structure):
    _fields_ = (
        ("centres", c_void_p),
        *((name, c_uint64) for name in ("size", "head_rows", "first_tile", "n_tiles")),
        ("spans", c_uint64 * 3 * 2),
    )


class _Scoring(ctypes.Structure):
    _fields_ = (
        ("queries", c_void_p),
        *((name, c_int64) for name in ("n_queries", "n_tokens", "window", "causal")),
        *((name, c_float) for name in ("scale", "softcap")),
    )


class _Reading(NamedTuple):
    """The keys or the values of one launch."""

    tensor: Tensor
    side: _Side
    constants: dict[str, int]

    def launch(self, name: str, work: _Work, *more: Any, **constants: int) -> None:
        arguments = (self.tensor.argument, by_value(self.side), by_value(work), *more)
        n_threads = work.n_blocks * self.side.n_tiles * WARP
        launch(name, n_threads, *arguments, **self.constants, **constants)


def attend(
    queries: Array,
    context: Context,
    mask: Tensor | None,
    scoring: Scoring,
    out: Array,
    lse: Array,
    threads: int,
) -> None:
    (n_queries, key_size), value_size = queries.shape[-2:], context.value_size
    n_heads, readings, n_tiles = context.n_heads, [], 0
    for segments in _in_pairs(context.segments):
        first = segments[0]
        keys = _reading(first.keys, first.key_centres, key_size, n_heads, segments, n_tiles)
        values = _reading(first.values, first.value_centres, value_size, n_heads, segments, n_tiles)
        readings.append((keys, values))
        n_tiles += keys.side.n_tiles
    how = by_value(
        _Scoring(address(queries), n_queries, context.n_tokens, context.window, *scoring)
    )
    formats = {"query": format_id(queries), "mask": mask.constants["format"] if mask else ABSENT}

    n_rows, row_quads = lse.size // n_heads, ceil_div(value_size, 4)
    n_blocks = n_heads * ceil_div(n_rows, _BLOCK)
    slot_bytes = [_QUAD_BYTES * n for n in (_TILE, 1, 1, _BLOCK * row_quads)]
    step = min(max(_WORK_BYTES // (sum(slot_bytes) * max(n_tiles, 1)), 1), n_blocks)
    room = cupy.empty(step * n_tiles * sum(slot_bytes), np.uint8)
    parts = [room.data.ptr + step * n_tiles * sum(slot_bytes[:i]) for i in range(4)]
    for first_block in range(0, n_blocks, step):
        work = _Work(*parts, first_block, min(step, n_blocks - first_block), n_tiles, n_rows)
        for keys, values in readings:
            keys.launch("score_tokens", work, how, (mask or keys.tensor).argument, **formats)
            values.launch("weigh_tokens", work)
        n_threads = work.n_blocks * _BLOCK * row_quads * WARP
        launch("join_tiles", n_threads, by_value(work), value_size, out, lse, dtype=format_id(out))


def _in_pairs(segments: list[Segment]) -> list[list[Segment]]:
    """A cache's first and last tokens lie in one array, and so share their launches."""
    segments = [segment for segment in segments if segment.n_tokens]
    if len(segments) > 1 and segments[0].keys is segments[-1].keys:
        return [[segments[0], segments[-1]], *([segment] for segment in segments[1:-1])]
    return [[segment] for segment in segments]


def _reading(
    tensor: Tensor,
    centres: Array | None,
    size: int,
    n_heads: int,
    segments: list[Segment],
    first_tile: int,
) -> _Reading:
    if tensor.is_rotated and size % _GROUP and _GROUP % size:  # a warp would not read one group
        tensor = as_floats(tensor)
    side = _Side(
        *(address(centres), size, tensor.rows // n_heads, first_tile),
        sum(ceil_div(segment.n_tokens, _TILE) for segment in segments),
        tuple((segment.position, segment.skip, segment.n_tokens) for segment in segments),
    )
    constants = tensor.constants | {
        "lanes": max(lanes_for(size, 4), _BLOCK),
        "row_shift": (tensor.layout.cols // size).bit_length() - 1,
        "rotated": tensor.is_rotated and not size % _GROUP and not tensor.layout.adjustments,
    }
    return _Reading(tensor, side, constants)


def put_tokens(keys: Tensor, values: Tensor, room: Array, check: bool) -> None:
    with faults(check) as fault:
        for side, tokens in enumerate((keys, values)):
            arguments = (tokens.argument, rows_of(room[side]).argument, fault)
            n_threads = tokens.rows * tokens.layout.cols // 4
            launch("put_tokens", n_threads, *arguments, dtype=format_id(room), **tokens.constants)


def centre_tiles(
    tokens: Tensor, peak_bits: int, least_exponent: int, out: Array, centres: Array
) -> None:
    arguments = (tokens.argument, peak_bits, least_exponent, out, centres)
    launch("centre_tiles", tokens.rows // _TILE * WARP, *arguments, **tokens.constants)
