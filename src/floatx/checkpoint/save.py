"""The verb that stores QArrays, in floatx's own convention (conventions/saved.py)."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from floatx._base.arrays import Array
from floatx._interop.arrays import as_array, contiguous
from floatx._interop.devices import namespace_of
from floatx._qarray.qarray import QArray, values_of

from .conventions.saved import KEY, VERSION
from .files import safetensors
from .files.publishing import replacing
from .files.stored import MAX_RANK, Header, brief
from .pieces import pieces


class _Part(NamedTuple):
    header: Header
    array: Array


def save(
    path: str | os.PathLike[str],
    tensors: Mapping[str, Any],
    *,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Writes QArrays and plain arrays to a safetensors file, which `load` maps back unchanged.

    The file appears whole or not at all, and replaces any other at `path`. If the process is
    killed, the next save to that path removes the hidden files that it leaves.
    """
    metadata = metadata or {}
    if not isinstance(tensors, Mapping):
        raise TypeError(f"tensors must map names to arrays, not be a {type(tensors).__name__}")
    if not isinstance(metadata, Mapping) or not all(
        isinstance(text, str) for pair in metadata.items() for text in pair
    ):
        raise TypeError("metadata must map strings to strings")
    if KEY in metadata:
        raise ValueError(f"the metadata key {KEY!r} is floatx's own")
    if Path(path).suffix.lower() == ".gguf":
        raise ValueError(f"save writes safetensors, which the name {path} would belie")

    parts, described = [], {}
    for name, tensor in tensors.items():
        if not isinstance(name, str):
            raise TypeError(f"a tensor's name must be a string, not {name!r}")
        if isinstance(tensor, QArray):
            arrays, options = values_of(tensor).apart()
            described[name] = {"format": tensor.format, "options": options, "arrays": list(arrays)}
            parts += [_part(f"{name}:{key}", array) for key, array in arrays.items()]
            tensor = tensor.data
        parts.append(_part(name, tensor))
    parts.sort(key=lambda part: safetensors.aligning_order([part.header]))
    description = json.dumps({"version": VERSION, "tensors": described}, separators=(",", ":"))
    header = safetensors.header(
        (part.header for part in parts), {"format": "pt", **metadata, KEY: description}
    )

    with replacing(path) as file:
        file.write(header)
        for part in parts:
            for piece in pieces(part.array):
                file.write(contiguous(piece).reshape(-1).view(np.uint8).data)


def _part(name: str, value: Any) -> _Part:
    array = as_array(value, brief(name))
    if namespace_of(array) is not np:
        raise TypeError(f"{brief(name)} is on a GPU; move it to the host first")
    if array.dtype.name not in safetensors.CODES:
        raise TypeError(f"{brief(name)} is {array.dtype}, which safetensors cannot hold")
    if array.ndim > MAX_RANK:
        raise ValueError(f"{brief(name)} has {array.ndim} axes; the limit is {MAX_RANK}")
    return _Part(Header(name, array.dtype.name, array.shape, array.nbytes), array)
