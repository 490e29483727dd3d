"""floatx's own convention: any QArray in a safetensors file.

A QArray's data is the tensor of its name, and each array beside it a tensor `NAME:OPTION`. The
metadata key "floatx" holds JSON:

    {"version": 1, "tensors": {NAME: {"format": ..., "options": {...}, "arrays": [OPTION, ...]}}}
"""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._arrays import Array, as_array, contiguous
from .._backend import namespace_of
from .._errors import FormatError
from .._formats import find_format, formats
from .._qarray import QArray
from . import _safetensors
from ._packed import PackedArray
from ._pieces import pieces
from ._stored import MAX_RANK, Entry, Header, Stored, brief, is_shape, parse_json
from ._stream import replacing

KEY = "floatx"
VERSION = 1


class _Part(NamedTuple):
    header: Header
    array: Array


def write(
    path: str | os.PathLike[str], tensors: Mapping[str, Any], metadata: Mapping[str, str]
) -> None:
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
            options = tensor._options()
            if "codebook" in options:
                options["codebook"] = options["codebook"].levels
            arrays = {
                key: options.pop(key) for key in list(options) if hasattr(options[key], "dtype")
            }
            described[name] = {"format": tensor.format, "options": options, "arrays": list(arrays)}
            parts += [_part(f"{name}:{key}", array) for key, array in arrays.items()]
            tensor = tensor.data
        parts.append(_part(name, tensor))
    parts.sort(key=lambda part: _safetensors.aligning_order([part.header]))
    description = json.dumps({"version": VERSION, "tensors": described}, separators=(",", ":"))
    header = _safetensors.header(
        (part.header for part in parts), {"format": "pt", **metadata, KEY: description}
    )

    with replacing(path) as file:
        file.write(header)
        for part in parts:
            for piece in pieces(part.array):
                file.write(contiguous(piece).reshape(-1).view(np.uint8).data)


def read(tensors: list[Stored], metadata: Mapping[str, str]) -> list[Entry]:
    """Whatever the metadata does not describe is as it is stored."""
    entries = {tensor.name: _safetensors.as_stored(tensor) for tensor in tensors}
    if not tensors or KEY not in metadata:
        return list(entries.values())
    place = f"{tensors[0].file.path}: the metadata {KEY!r}"
    description = parse_json(metadata[KEY], place)
    if (version := description.get("version")) != VERSION:
        raise FormatError(f"{place} is of version {brief(version)}; this floatx reads {VERSION}")
    if not isinstance(described := description.get("tensors"), dict):
        raise FormatError(f"{place} lists no tensors")

    known = formats()

    def take(name: str) -> Stored:
        if name not in entries or entries[name].make:
            raise FormatError(f"{place} needs the tensor {brief(name)}, which is missing")
        entries[name].require_readable()
        return entries[name].data

    for name, fields in described.items():
        match fields:
            case {"format": str(format), "options": dict(options), "arrays": list(keys)} if (
                is_shape(options.get("shape"))
            ):
                options |= {str(key): take(f"{name}:{key}") for key in keys}
            case _:
                raise FormatError(f"{place} describes {brief(name)} as {brief(fields)}")
        for key in keys:
            entries.pop(f"{name}:{key}", None)
        entry = Entry(name, format, tuple(options["shape"]), take(name), _restore, options)
        if format in known:  # a view of a checkpoint layout has a shape of its own
            entries[name] = entry._replace(shape=entry.build().shape)
        else:
            entries[name] = entry._replace(fault=f"is {brief(format)}, which this floatx lacks")
    return list(entries.values())


def _part(name: str, value: Any) -> _Part:
    array = as_array(value, brief(name))
    if namespace_of(array) is not np:
        raise TypeError(f"{brief(name)} is on a GPU; move it to the host first")
    if array.dtype.name not in _safetensors.CODES:
        raise TypeError(f"{brief(name)} is {array.dtype}, which safetensors cannot hold")
    if array.ndim > MAX_RANK:
        raise ValueError(f"{brief(name)} has {array.ndim} axes; the limit is {MAX_RANK}")
    return _Part(Header(name, array.dtype.name, array.shape, array.nbytes), array)


def _restore(data: Array, format: str, **options: Any) -> QArray:
    if find_format(format).family == "checkpoint":
        return PackedArray(data, format, **options)
    return QArray(data, format, **options)
