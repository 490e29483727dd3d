"""Reads settings of the types that `Settings` has no method for."""

import math
from typing import Any

import numpy as np

from floatx.checkpoint.files.config import Settings

_FLOAT32 = np.finfo(np.float32)


def size(settings: Settings, key: str) -> int:
    value = settings.integer(key)
    if value is None or not 0 < value < 2**31:
        raise settings.error(key, "where a positive integer is expected")
    return value


def real(settings: Settings, key: str, default: float | None = None) -> float:
    value: Any = settings.values.get(key, default)
    if not _is_positive(value):
        raise settings.error(key, "where a positive number is expected")
    return float(value)


def reals(settings: Settings, key: str, count: int) -> list[float]:
    values = settings.values.get(key)
    if not (isinstance(values, list) and len(values) == count and all(map(_is_positive, values))):
        raise settings.error(key, f"where {count} positive numbers are expected")
    return values


def text(settings: Settings, key: str) -> str:
    """Unlike a word, it keeps its case and its spaces."""
    value = settings.values.get(key, "")
    if not isinstance(value, str):
        raise settings.error(key, "where a string is expected")
    return value


def objects(settings: Settings, key: str) -> list[Settings]:
    values = settings.values.get(key, [])
    if not (isinstance(values, list) and all(isinstance(value, dict) for value in values)):
        raise settings.error(key, "where a list of objects is expected")
    return [Settings(value, settings.place) for value in values]


def shortest(value: Any) -> Any:
    """The number of fewest digits that is the same in float32: 1e-05 for 9.999999747e-06."""
    is_narrow = isinstance(value, float) and math.isfinite(value) and _is_positive(abs(value))
    return float(str(np.float32(value))) if is_narrow else value


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and float(_FLOAT32.tiny) <= value <= float(_FLOAT32.max)
