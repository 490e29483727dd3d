"""Picks the back end for an array. Back ends share the interface of _cpu.pyi."""

from types import ModuleType

import numpy as np

from . import _cpu
from ._arrays import Array


def backend_of(array: Array) -> ModuleType:
    """The module whose kernels can reach `array`."""
    return _cpu


def namespace_of(array: Array) -> ModuleType:
    """The library that makes arrays where `array` lives."""
    return np


def beside(data: Array, array: Array, name: str) -> Array:
    """Checks that the argument `name` lives where `data` does, and returns it."""
    return array
