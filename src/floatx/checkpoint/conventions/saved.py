"""floatx's own convention: any QArray in a safetensors file.

A QArray's data is the tensor of its name, and each array beside it a tensor `NAME:OPTION`. The
metadata key "floatx" holds JSON:

    {"version": 1, "tensors": {NAME: {"format": ..., "options": {...}, "arrays": [OPTION, ...]}}}
"""

from collections.abc import Mapping

from floatx._base.errors import FormatError
from floatx._registry.formats import REGISTRY
from floatx.checkpoint.files import safetensors
from floatx.checkpoint.files.stored import Entry, Stored, brief, is_shape, parse_json

KEY = "floatx"
VERSION = 1


def read(tensors: list[Stored], metadata: Mapping[str, str]) -> tuple[list[Entry], list[Stored]]:
    """What the metadata describes, and the other tensors."""
    if not tensors or KEY not in metadata:
        return [], tensors
    entries, others = [], {tensor.name: tensor for tensor in tensors}
    place = f"{tensors[0].file.path}: the metadata {KEY!r}"
    description = parse_json(metadata[KEY], place)
    if (version := description.get("version")) != VERSION:
        raise FormatError(f"{place} is of version {brief(version)}; this floatx reads {VERSION}")
    if not isinstance(described := description.get("tensors"), dict):
        raise FormatError(f"{place} lists no tensors")

    def take(name: str) -> Stored:
        if name not in others:
            raise FormatError(f"{place} needs the tensor {brief(name)}, which is missing")
        entry = safetensors.as_stored(others.pop(name))
        entry.require_readable()
        return entry.data

    for name, fields in described.items():
        match fields:
            case {"format": str(format), "options": dict(options), "arrays": list(keys)} if (
                is_shape(options.get("shape"))
            ):
                options |= {str(key): take(f"{name}:{key}") for key in keys}
            case _:
                raise FormatError(f"{place} describes {brief(name)} as {brief(fields)}")
        entry = Entry(name, format, tuple(options["shape"]), take(name), options, is_verbatim=True)
        if format in REGISTRY:  # a view of a checkpoint layout has a shape of its own
            entries.append(entry._replace(shape=entry.build().shape))
        else:
            entries.append(entry._replace(fault=f"is {brief(format)}, which this floatx lacks"))
    return entries, list(others.values())
