"""The safetensors container: an 8-byte length, that much JSON, then the tensors end to end."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from floatx._base.dtypes import item_bytes
from floatx._base.errors import FormatError

from .stored import MAX_JSON_BYTES, Entry, File, Header, Stored, brief, is_shape, parse_json

DTYPES = {
    "BOOL": "bool",
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
CODES = {name: code for code, name in DTYPES.items()}
ITEM_BYTES = {name: item_bytes(name) for name in CODES}
METADATA = "__metadata__"
FP4 = "float4_e2m1fn_x2"
"""The dtype F4, which is only read. The header counts its values, and a `Stored` its bytes."""


def read(file: File) -> tuple[list[Stored], dict[str, str]]:
    """The tensors, in the order of their bytes, and the metadata."""
    start = file.memory[:9]
    if start[8:] not in (b"", b"{", b" ", b"\n"):
        raise FormatError(f"{file.path} is not a safetensors file: it starts with {start!r}")
    file.require_size(8, "the length of the header")
    length = int.from_bytes(start[:8], "little")
    if length > MAX_JSON_BYTES:
        raise FormatError(
            f"{file.path} claims a header of {length} bytes; the limit is {MAX_JSON_BYTES}"
        )
    end = 8 + length
    file.require_size(end, "the header")
    header = parse_json(file.memory[8:end], f"{file.path}: the header", object_pairs_hook=_unique)

    metadata = header.pop(METADATA, None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(v, str) for v in metadata.values()):
        raise FormatError(f"{file.path}: {METADATA} is {brief(metadata)}, not a map of strings")
    tensors = [_stored(file, end, name, fields) for name, fields in header.items()]
    tensors.sort(key=lambda tensor: (tensor.offset, tensor.nbytes))
    for tensor in tensors:
        if tensor.offset != end:
            fault = "overlaps the tensor before it" if tensor.offset < end else "follows a gap"
            raise tensor.error(f"{fault}: it starts at byte {tensor.offset}, not {end}")
        end += tensor.nbytes
    file.require_size(end, "its data")
    if end < file.size:
        raise FormatError(f"{file.path} has {file.size} bytes, but its tensors end at {end}")
    return tensors, metadata


def fault_of(tensor: Stored) -> str | None:
    if tensor.dtype in CODES or tensor.dtype == FP4:
        return None
    return f"has the dtype {brief(tensor.dtype)}, which floatx does not read"


def as_stored(tensor: Stored) -> Entry:
    if tensor.dtype == FP4:  # NumPy has no such type
        shape = (*tensor.shape[:-1], 2 * tensor.shape[-1])
        return Entry(tensor.name, FP4, shape, tensor.viewed("uint8"), {})
    return Entry(tensor.name, tensor.dtype, tensor.shape, tensor, fault=fault_of(tensor))


def aligning_order(headers: Sequence[Header]) -> int:
    """A key for runs of tensors. Those that keep the widest alignment come first."""
    widest = max(ITEM_BYTES[tensor.dtype] for tensor in headers)
    return -math.gcd(widest, sum(tensor.nbytes for tensor in headers))


def header(tensors: Iterable[Header], metadata: Mapping[str, str]) -> bytes:
    """All that precedes the data of `tensors`."""
    fields: dict[str, Any] = {METADATA: dict(metadata)}
    offset = 0
    for tensor in tensors:
        if tensor.name in fields:
            raise ValueError(f"the name {brief(tensor.name)} is already taken in the file")
        fields[tensor.name] = {
            "dtype": CODES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": (offset, offset := offset + tensor.nbytes),
        }
    try:
        text = json.dumps(fields, separators=(",", ":"), ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        around = error.object[max(error.start - 30, 0) : error.end + 30]
        raise ValueError(f"a name or the metadata is not valid Unicode, in {around!r}") from None
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_JSON_BYTES:
        raise ValueError(f"the header takes {len(text)} bytes; readers stop at {MAX_JSON_BYTES}")
    return len(text).to_bytes(8, "little") + text


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"{brief(key)} occurs twice")
    return fields


def _stored(file: File, data_start: int, name: str, fields: Any) -> Stored:
    match fields:
        case {"dtype": str(code), "shape": shape, "data_offsets": [int(begin), int(end)]} if (
            is_shape(shape) and 0 <= begin <= end and code not in CODES and code != FP4
        ):
            dtype = DTYPES.get(code, code)
            tensor = Stored(name, dtype, tuple(shape), file, data_start + begin, end - begin)
        case _:
            raise FormatError(
                f"{file.path}: {brief(name)} is described as {brief(fields)}, "
                "not by a valid dtype, shape and data_offsets"
            )
    if code == "F4":
        if not shape or shape[-1] % 2:
            raise tensor.error(f"is F4 {shape}, whose rows are not whole bytes")
        tensor = tensor.viewed(FP4, (*shape[:-1], shape[-1] // 2))
    needed = math.prod(tensor.shape) * ITEM_BYTES.get(dtype, 1)
    if needed != tensor.nbytes and not fault_of(tensor):
        raise tensor.error(f"has {tensor.nbytes} bytes, but {code} {shape} takes {needed}")
    return tensor
