"""Turns stored tensors into QArrays, deciding for each module from its own tensors.

A convention is a module with `METHODS`, its values of `quant_method`; `check(settings)`, which
refuses the variants that it would misread; and `claim(pool)`, which takes what it recognises.
"""

from typing import Any

import numpy as np

from floatx._base.arrays import Array
from floatx._base.errors import FormatError
from floatx.checkpoint.files.config import Settings
from floatx.checkpoint.files.stored import Derived, Entry, Stored

from . import (
    auto_round,
    awq,
    bitsandbytes,
    comfyui,
    compressed_tensors,
    fp8,
    gpt_oss,
    gptq,
    leftovers,
    mimo,
    mlx,
    modelopt,
    quark,
    torchao,
)
from .pool import Pool

# The most particular first: fp8 takes any codes that have a scale beside them.
_CONVENTIONS = (
    *(comfyui, torchao, mlx, quark, bitsandbytes, gpt_oss, auto_round, awq, gptq),
    *(modelopt, compressed_tensors, mimo, fp8),
)


def check(settings: Settings) -> None:
    """Refuses what the config alone shows to be unreadable."""
    settings.allow("quant_method", *(method for c in _CONVENTIONS for method in c.METHODS))
    for convention in _CONVENTIONS:
        if settings.word("quant_method") in ("", *convention.METHODS):
            convention.check(settings)


def interpret(pool: Pool, is_lone_shard: bool, allow_unscaled: bool) -> list[Entry]:
    """The dense model's tensors."""
    check(pool.settings)
    try:
        entries = [entry for convention in _CONVENTIONS for entry in convention.claim(pool)]
        pool.is_quantised |= bool(entries) or is_lone_shard
        entries += leftovers.account(pool, entries, allow_unscaled)
    except FormatError as error:
        if is_lone_shard:
            raise FormatError(f"{error}. This is one shard of several; open the folder") from None
        raise
    _validate(entries)
    return entries


def _validate(entries: list[Entry]) -> None:
    """Assembles each QArray, or one of a set that differ in nothing but their bytes."""
    seen = set()
    for entry in entries:
        if entry.options is None or isinstance(entry.options.get("data"), Derived):
            continue
        options = {key: _outline(option) for key, option in entry.options.items()}
        kind = (entry.format, entry.shape, _outline(entry.data), *options.items())
        if kind not in seen or options.get("groups"):  # whose values are checked
            seen.add(kind)
            (next(entry.matrices(), entry) if entry.is_stack else entry).widened(_unread).assemble()


def _unread(scale: Array) -> Array:
    return np.zeros(scale.shape, np.float32)


def _outline(option: Any) -> Any:
    if isinstance(option, Derived):
        return option.function, *map(_outline, option.arguments)
    if isinstance(option, Stored):
        return option.dtype, option.shape
    return repr(option) if isinstance(option, (list, dict)) else option
