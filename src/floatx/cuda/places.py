"""Indices along the rows of many heads, as kernels take them (tiles/places.cuh)."""

import ctypes
import functools
from ctypes import c_uint64, c_void_p
from typing import Any

import cupy
import numpy as np

from floatx._base.arrays import Array

from .launch import address, by_value, faults, launch

_ONLY_PASS, _TRIAL, _AFTER_TRIAL = range(3)
_MOST_SEARCHED = 256  # indices of a head; more are quicker to claim, in two launches


class _Structure(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("indices", "claims", "fault")),
        *((name, c_uint64) for name in ("index_bytes", "n", "head_step", "height", "step")),
    )


class Places:
    def __init__(self, indices: Array, n_heads: int, height: int) -> None:
        self.indices, self.n_rows, self.height = indices, n_heads * height, height
        self.n_mentions = n_heads * indices.shape[1]

    def argument(self, claims: Array | None, fault: Array | None, step: int = _ONLY_PASS) -> Array:
        n_lines, n = self.indices.shape
        pointers = map(address, (self.indices, claims, fault))
        numbers = (self.indices.itemsize, n, n if n_lines > 1 else 0, self.height, step)
        return by_value(_Structure(*pointers, *numbers))

    @functools.cached_property
    def claims(self) -> Array | None:
        if self.indices.shape[1] <= _MOST_SEARCHED:
            return None
        claims, argument = cupy.empty(self.n_rows, np.uint64), self.argument(None, None)
        for is_cleared in (0, 1):
            launch("claim_rows", self.n_mentions, argument, self.n_mentions, claims, is_cleared)
        return claims


def find_rows(places: Places, check: bool) -> Array:
    rows = cupy.empty(places.n_mentions, np.int64)
    with faults(check) as fault:
        launch("find_rows", rows.size, places.argument(None, fault), rows.size, rows)
    return rows


def launch_writer(
    places: Places | None, check: bool, name: str, n_threads: int, *arguments: Any, **constants: int
) -> None:
    """For a kernel whose last argument is an fx_places. To `check`, it synchronises once."""
    with faults(check) as fault:
        if places is None:
            passes = [by_value(_Structure(fault=address(fault)))]
        else:
            steps = (_TRIAL, _AFTER_TRIAL) if check else (_ONLY_PASS,)
            passes = [places.argument(places.claims, fault, step) for step in steps]
        for argument in passes:
            launch(name, n_threads, *arguments, argument, **constants)
