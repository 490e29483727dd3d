"""A QArray as tensors and a string, which is all that buffers and operators can hold."""

import functools
import json
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from floatx._interop.arrays import exposed, is_torch
from floatx._qarray.qarray import QArray, values_of

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

_assembled: dict[int, tuple[Any, QArray]] = {}
"""By the id of the first part, for as long as that lives: the parts' state, and their QArray."""


def taken_apart(q: QArray) -> tuple[dict[str, Tensor], str]:
    """The tensors hold the parts' bits as integers, which no cast of a model's floats touches."""
    values_of(q)  # which checks its type
    arrays, description = q.to_parts()
    tensors = {name: as_tensor(array).contiguous() for name, array in arrays.items()}
    description["dtypes"] = [str(t.dtype).removeprefix("torch.") for t in tensors.values()]
    bits = {name: t.view(_INTEGERS[t.itemsize]) for name, t in tensors.items()}
    return bits, json.dumps(description | {"shape": q.shape}, sort_keys=True)


def as_tensor(array: Any) -> Tensor:
    """A view if PyTorch can have one, and else a copy."""
    if is_torch(array):
        return array
    return exposed(torch.empty(0), np.asarray(array) if np.isscalar(array) else array)


def assembled(parts: Sequence[Tensor], description: str) -> QArray:
    """Checking the parts takes longer than a small product, so the result is kept."""
    data = parts[0]
    state = (description, data.data_ptr(), *map(_state, parts[1:]))
    kept = _assembled.get(id(data))
    if kept and kept[0] == state:
        return kept[1]
    fields = fields_of(description)
    named = zip(("data", *fields["arrays"]), parts, fields["dtypes"], strict=True)
    # Of aliases, which keep the memory alive but not the tensors.
    arrays = {name: part.detach().view(getattr(torch, dtype)) for name, part, dtype in named}
    q = QArray.from_parts(arrays, fields)
    if not kept:
        weakref.finalize(data, _assembled.pop, id(data), None)
    _assembled[id(data)] = state, q
    return q


def forget(data: Tensor) -> None:
    """After a write that no version has counted, as in inference mode."""
    if kept := _assembled.get(id(data)):
        _assembled[id(data)] = None, kept[1]


def shape_of(description: str) -> list[int]:
    return fields_of(description)["shape"]


def _state(part: Tensor) -> tuple[int, int]:
    """A QArray has copies of some parts, such as GPTQ's groups, which a write would leave stale."""
    return part.data_ptr(), 0 if part.is_inference() else part._version


fields_of = functools.lru_cache(1024)(json.loads)
