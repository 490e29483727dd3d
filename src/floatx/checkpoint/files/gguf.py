"""The GGUF container, versions 2 and 3: metadata, a table of tensors, then their aligned data.

GGUF lists a tensor's sizes from the innermost axis outwards; shapes here are NumPy's.
"""

import math
import re
import struct
from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from floatx._base.dtypes import OUTPUTS, item_bytes
from floatx._base.errors import FormatError
from floatx._registry.formats import BY_GGUF_TYPE

from .llama_cpp import LABELS
from .stored import MAX_RANK, Entry, File, Header, Stored, brief, is_shape

MAGIC = b"GGUF"
QUANTIZATION_VERSION = 2

# Limits on what is read, far above any model's needs.
MAX_TENSORS = 1 << 20
MAX_KEYS = 1 << 16
MAX_ITEMS = 1 << 23  # in all the arrays of the metadata together
MAX_NESTING = 8
MAX_NAME_BYTES = 65535
MAX_ALIGNMENT = 1 << 24
MAX_PARTS = 65535

_ALIGNMENT = 32
"""The default, and the least that llama.cpp works with."""
_Q2_0 = 42
_UNKNOWN_TYPE = "gguf_type_"

_KINDS = (
    *("u8", "i8", "u16", "i16", "u32", "i32", "f32", "bool"),
    *("string", "array", "u64", "i64", "f64"),
)
_STRING, _ARRAY = _KINDS.index("string"), _KINDS.index("array")
_NUMBERS = dict(zip((*range(8), 10, 11, 12), "BbHhIif?Qqd", strict=True))
_INTEGER_TYPES = {24: "int8", 25: "int16", 26: "int32", 27: "int64"}
_TYPE_IDS = {f.name: number for number, f in BY_GGUF_TYPE.items()} | {
    name: number for number, name in _INTEGER_TYPES.items()
}
# general.file_type, which is only a label. llama.cpp works one out for a file that has none.
_FILE_TYPES = {label: number for number, label in LABELS.items()}
_LABEL_OF = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
_LABEL_OF |= {f"q{bits}_k": f"Q{bits}_K_S" for bits in (3, 4, 5)}
_PART_NAME = re.compile(r"(.*)-\d{5}-of-\d{5}(\.gguf)", re.IGNORECASE | re.DOTALL)


class Field(NamedTuple):
    """A value of the metadata, from its type id on. Vocabularies are decoded only on request."""

    file: File
    begin: int
    end: int

    def value(self) -> Any:
        cursor = _Cursor(self.file, self.begin)
        return cursor.value(cursor.number("I"), keep=True)

    def encoded(self) -> bytes:
        return self.file.memory[self.begin : self.end]

    @property
    def kind(self) -> str:
        """Such as "u32" or "array of string"."""
        cursor = _Cursor(self.file, self.begin)
        kind = _KINDS[cursor.number("I")]
        return f"array of {_KINDS[cursor.number('I')]}" if kind == "array" else kind

    @property
    def length(self) -> int:
        """Of an array. Anything else is one item."""
        return _Cursor(self.file, self.begin + 8).number("Q") if "array" in self.kind else 1


class Value(NamedTuple):
    """A value of the metadata that is yet to be written. It answers as a `Field` does."""

    kind: str
    """One of u16, u32, i32, f32, bool and string."""
    given: Any
    """A list is an array of that kind."""

    def value(self) -> Any:
        return self.given

    def encoded(self) -> bytes:
        kind, is_array = _KINDS.index(self.kind), isinstance(self.given, list)
        items = self.given if is_array else [self.given]
        head = (
            struct.pack("<IIQ", _ARRAY, kind, len(items)) if is_array else struct.pack("<I", kind)
        )
        if kind == _STRING:
            return head + b"".join(map(_string, items))
        return head + struct.pack(f"<{len(items)}{_NUMBERS[kind]}", *items)


Metadata: TypeAlias = Mapping[str, Field | Value]


class Model(NamedTuple):
    files: list[File]
    fields: dict[str, Field]
    entries: list[Entry]


def read(file: File) -> Model:
    """The model that `file` holds, or of which it is any one part."""
    given = _read_part(file)
    count = _integer(given.fields, "split.count", 1)
    if count <= 1:
        return given
    name = _PART_NAME.fullmatch(file.path.name)
    if not name:
        raise FormatError(
            f"{file.path} is one of {count} parts, but the others cannot be found, as its name "
            f"does not end like -00001-of-{count:05}.gguf"
        )
    parts = []
    for number in range(count):
        path = file.path.with_name(f"{name[1]}-{number + 1:05}-of-{count:05}{name[2]}")
        if not path.exists():
            raise FormatError(f"{path}, part {number + 1} of {count}, is missing")
        part = given if path == file.path else _read_part(File(path))
        if (found := _integer(part.fields, "split.no", number)) != number:
            raise FormatError(f"{path} holds part {found + 1}, not part {number + 1}")
        parts.append(part)
    entries = [entry for part in parts for entry in part.entries]
    if (listed := _integer(parts[0].fields, "split.tensors.count", len(entries))) != len(entries):
        raise FormatError(f"{file.path}: the parts hold {len(entries)} tensors, not {listed}")
    return Model([part.files[0] for part in parts], parts[0].fields, entries)


def type_number(format: str) -> int:
    """Of the format of one of `read`'s entries."""
    return _TYPE_IDS[format] if format in _TYPE_IDS else int(format.removeprefix(_UNKNOWN_TYPE))


def alignment(fields: Metadata) -> int:
    """Of a file that is written with this metadata."""
    return max(_stated_alignment(fields), _ALIGNMENT)


def _stated_alignment(fields: Metadata) -> int:
    size = _integer(fields, "general.alignment", _ALIGNMENT)
    if not 0 < size <= MAX_ALIGNMENT or size & (size - 1):
        raise _error(fields, "general.alignment", f"a power of two up to {MAX_ALIGNMENT}")
    return size


def joined(fields: Metadata) -> dict[str, Field | Value]:
    """The metadata of a model once it is in one file."""
    values = {key: field for key, field in fields.items() if not key.startswith("split.")}
    if "general.alignment" in values:
        values["general.alignment"] = Value("u32", alignment(fields))
    return values


def relabelled(fields: Metadata, file_type: str) -> dict[str, Field | Value]:
    """The same, once it is also of that mix or mostly of that type."""
    is_dense = file_type in OUTPUTS
    stale = ("general.file_type", *(() if is_dense else ("quantize.imatrix.",)))
    values = {key: field for key, field in joined(fields).items() if not key.startswith(stale)}
    if (number := _FILE_TYPES.get(_LABEL_OF.get(file_type, file_type.upper()))) is not None:
        values["general.file_type"] = Value("u32", number)
    if not is_dense:
        values["general.quantization_version"] = Value("u32", QUANTIZATION_VERSION)
    return values


def of_part(fields: Metadata, number: int, count: int, n_tensors: int) -> Metadata:
    """The metadata of one of a model's parts, counted from 0."""
    own = {key: field for key, field in fields.items() if not number or key == "general.alignment"}
    numbers = {"split.no": Value("u16", number), "split.count": Value("u16", count)}
    return own | numbers | {"split.tensors.count": Value("i32", n_tensors)}


def header(tensors: Iterable[Header], fields: Metadata) -> bytes:
    """All that precedes the data of `tensors`, in one file with the metadata of `fields`."""
    step, values = alignment(fields), {key: field.encoded() for key, field in fields.items()}
    table, offset = [], 0
    for tensor in tensors:
        sizes = tensor.shape[::-1]
        place = struct.pack(
            f"<I{len(sizes)}QIQ", len(sizes), *sizes, _TYPE_IDS[tensor.dtype], offset
        )
        table.append(_string(tensor.name) + place)
        offset += tensor.nbytes + -tensor.nbytes % step
    counts = struct.pack("<IQQ", 3, len(table), len(values))
    text = b"".join([MAGIC, counts, *(_string(key) + v for key, v in values.items()), *table])
    return text + bytes(-len(text) % step)


def _string(text: str) -> bytes:
    encoded = text.encode()
    return len(encoded).to_bytes(8, "little") + encoded


def _integer(fields: Metadata, key: str, default: int) -> int:
    value = fields[key].value() if key in fields else default
    if type(value) is not int:
        raise _error(fields, key, "an integer")
    return value


def _error(fields: Metadata, key: str, expected: str) -> FormatError:
    field = fields[key]
    place = f"{field.file.path}: " if isinstance(field, Field) else ""
    return FormatError(f"{place}{key} is {brief(field.value())}, not {expected}")


class _Cursor:
    """Walks a header, checking each count and length before acting on it."""

    def __init__(self, file: File, position: int) -> None:
        self.file, self.memory, self.position = file, file.memory, position
        self.subject = "the header"
        self.n_items = 0

    def skip(self, n_bytes: int) -> int:
        start = self.position
        self.position += n_bytes
        self.file.require_size(self.position, self.subject)
        return start

    def number(self, code: str) -> Any:
        start = self.skip(struct.calcsize("<" + code))
        return struct.unpack_from("<" + code, self.memory, start)[0]

    def count(self, code: str, what: str, limit: int) -> int:
        count = self.number(code)
        if count > limit:
            raise self.error(f"claims {count} {what}; the limit is {limit}")
        return count

    def name(self) -> str:
        start = self.skip(self.count("Q", "bytes for a name", MAX_NAME_BYTES))
        try:
            return self.memory[start : self.position].decode()
        except UnicodeDecodeError:
            raise self.error(f"has a name that is not UTF-8, at byte {start}") from None

    def value(self, kind: int, keep: bool, depth: int = 0) -> Any:
        """Passes over one value, and with `keep` returns it."""
        if kind != _ARRAY:
            items = self.items(kind, 1, keep, depth)
            return items[0] if keep else None
        if depth == MAX_NESTING:
            raise self.error(f"nests arrays more than {MAX_NESTING} deep, which is the limit")
        kind, count = self.number("I"), self.number("Q")
        # An array within an array costs as much to walk as some tens of strings.
        self.n_items += count * (64 if kind == _ARRAY else 1)
        if self.n_items > MAX_ITEMS:
            raise self.error(f"claims {count} items, past the limit of {MAX_ITEMS} in all")
        return self.items(kind, count, keep, depth + 1)

    def items(self, kind: int, count: int, keep: bool, depth: int) -> list[Any]:
        if kind == _STRING:
            return self.strings(count, keep)
        if kind == _ARRAY:
            return [self.value(kind, keep, depth) for _ in range(count)]
        if kind not in _NUMBERS:
            raise self.error(f"has the unknown value type {kind}")
        dtype = np.dtype("<" + _NUMBERS[kind])
        start = self.skip(count * dtype.itemsize)
        return np.frombuffer(self.memory, dtype, count, start).tolist() if keep else []

    def strings(self, count: int, keep: bool) -> list[str]:
        """The loop that a vocabulary runs through, so its bounds are checked once, at the end."""
        memory, end, length_at = self.memory, self.position, struct.Struct("<Q").unpack_from
        strings = []
        try:
            for _ in range(count):
                start = end + 8
                end = start + length_at(memory, end)[0]
                if keep:
                    strings.append(memory[start:end].decode(errors="surrogateescape"))
        except (struct.error, OverflowError):
            end += 8
        self.skip(end - self.position)
        return strings

    def error(self, fault: str) -> FormatError:
        return FormatError(f"{self.file.path}: {self.subject} {fault}")


def _read_part(file: File) -> Model:
    cursor = _Cursor(file, 0)
    cursor.skip(len(MAGIC))
    if (magic := file.memory[: len(MAGIC)]) != MAGIC:
        raise FormatError(f"{file.path} is not a GGUF file: it starts with {magic!r}")
    version = cursor.number("I")
    if version in (1 << 24, 2 << 24, 3 << 24):
        raise FormatError(f"{file.path} is big-endian; floatx reads little-endian byte order only")
    if version not in (2, 3):
        raise FormatError(f"{file.path} is GGUF version {version}; floatx reads versions 2 and 3")
    n_tensors = cursor.count("Q", "tensors", MAX_TENSORS)
    n_keys = cursor.count("Q", "metadata keys", MAX_KEYS)
    file.require_size(24 * n_tensors + 13 * n_keys, f"a header of {n_tensors + n_keys} entries")

    fields: dict[str, Field] = {}
    for _ in range(n_keys):
        cursor.subject = "the metadata"
        key, begin = cursor.name(), cursor.position
        cursor.subject = f"the key {brief(key)}"
        if key in fields:
            raise cursor.error("occurs twice")
        cursor.value(cursor.number("I"), keep=False)
        fields[key] = Field(file, begin, cursor.position)
    return Model([file], fields, _read_tensors(cursor, n_tensors, _stated_alignment(fields)))


def _read_tensors(cursor: _Cursor, count: int, step: int) -> list[Entry]:
    file = cursor.file
    table: dict[str, tuple[int, int, list[int]]] = {}
    for _ in range(count):
        cursor.subject = "the table of tensors"
        name = cursor.name()
        cursor.subject = f"the tensor {brief(name)}"
        sizes = [cursor.number("Q") for _ in range(cursor.count("I", "axes", MAX_RANK))]
        kind, offset = cursor.number("I"), cursor.number("Q")
        if name in table:
            raise cursor.error("occurs twice")
        if not is_shape(sizes):
            raise cursor.error(f"has the impossible sizes {sizes}")
        if offset % step:
            raise cursor.error(f"is at offset {offset}, not at a multiple of {step}")
        table[name] = offset, kind, sizes

    start = cursor.position + -cursor.position % step
    offsets = sorted({offset for offset, _, _ in table.values()})
    room = {a: max(b - a, 0) for a, b in pairwise([*offsets, file.size - start])}
    spans = [
        (Stored(name, "uint8", tuple(sizes[::-1]), file, start + offset, room[offset]), kind)
        for name, (offset, kind, sizes) in table.items()
    ]
    _refuse_early_q2_0([span for span, kind in spans if kind == _Q2_0], step)
    entries = [_entry(span, kind) for span, kind in spans]
    end = start
    for data in sorted((entry.data for entry in entries), key=lambda d: (d.offset, d.nbytes)):
        if data.offset < end and data.nbytes:
            raise data.error(
                f"overlaps the tensor before it: it starts at {data.offset}, not {end}"
            )
        end = max(end, data.offset + data.nbytes)
        file.require_size(end, f"the tensor {brief(data.name)}")
    return entries


def _refuse_early_q2_0(spans: list[Stored], step: int) -> None:
    """PrismML's first ternary models gave Q2_0's number to blocks of 128 values in 34 bytes. Only
    the offsets tell, and such a file would seem damaged."""
    sizes = [(span.nbytes, math.prod(span.shape)) for span in spans]
    if all(0 <= room - n // 128 * 34 < step and not n % 128 for room, n in sizes):
        for span, (room, n) in zip(spans, sizes, strict=True):
            if room < n // 64 * 18:
                raise span.error(
                    "is Q2_0 with the older groups of 128 values, not 64, which floatx does not "
                    "read. The file is not damaged; look for one with g64 in its name"
                )


def _entry(span: Stored, kind: int) -> Entry:
    """`span` has the decoded shape, and all the bytes up to the next tensor."""
    name, shape, format = span.name, span.shape, BY_GGUF_TYPE.get(kind)
    dtype = format.name if format and format.scales == "none" else _INTEGER_TYPES.get(kind)
    if dtype:
        nbytes = math.prod(shape) * item_bytes(dtype)
        return Entry(name, dtype, shape, span._replace(dtype=dtype, nbytes=nbytes))
    if format is None:
        fault = f"has the GGUF type {kind}, which floatx does not decode"
        return Entry(name, f"{_UNKNOWN_TYPE}{kind}", shape, span, fault=fault)
    try:
        stored = (*shape[:-1], format.row_bytes(shape[-1] if shape else 1))
    except ValueError as error:
        raise span.error(f"has an impossible shape: {error}") from None
    data = span._replace(shape=stored, nbytes=math.prod(stored))
    return Entry(name, format.name, shape, data, {})
