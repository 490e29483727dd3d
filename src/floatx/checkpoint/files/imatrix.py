"""llama.cpp's importance matrices: the mean square of the activation that meets each column."""

import math
import os
import struct
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

import numpy as np

from floatx._base.arrays import Array, Shape
from floatx._base.errors import FormatError

from . import gguf
from .publishing import replacing
from .stored import File, Header, Stored, brief

_SUMS, _COUNTS = ".in_sum2", ".counts"
_ORIGIN = ("imatrix.datasets", "imatrix.chunk_count")
_LONGEST_NAME = 127


class Importance(NamedTuple):
    """Of one weight: a vector for each of its experts, end to end."""

    sums: Stored
    counts: Stored | int
    """Of tokens: for each expert, or one for all the matrices of a dense weight."""

    @property
    def reads(self) -> list[Stored]:
        return [self.sums]

    def check(self, shape: Shape) -> None:
        """That it suits a weight of this shape."""
        n_experts, cols = math.prod(shape[:-2]), shape[-1]
        n_counts = 1 if isinstance(self.counts, int) else math.prod(self.counts.shape)
        found = math.prod(self.sums.shape)
        if found != n_experts * cols or n_counts not in (1, n_experts):
            raise self.sums.error(
                f"has {found} values, but the weight of shape {shape} needs {n_experts} x {cols}; "
                "is this another model's importance matrix?"
            )
        for expert in range(n_experts):
            vector = self.of(expert, cols)
            if not (usable := np.isfinite(vector) & (vector >= 0)).all():
                col = int(usable.argmin())
                raise self.sums.error(
                    f"gives the importance {vector[col]} at {expert * cols + col}, "
                    "where it must be finite and not negative"
                )

    def of(self, expert: int, cols: int) -> Array:
        """An expert that met no token has equal weights."""
        counts = self.counts
        count = (
            counts
            if isinstance(counts, int)
            else counts.array().flat[expert % math.prod(counts.shape)]
        )
        if count == 0:
            return np.ones(cols, np.float32)
        with np.errstate(all="ignore"):
            return self.sums.array().reshape(-1, cols)[expert] / np.float32(count)


class Imatrix(NamedTuple):
    file: File
    weights: dict[str, Importance]
    dataset: str | None = None
    n_chunks: int = 0

    @property
    def fields(self) -> dict[str, gguf.Value]:
        """What a model that is encoded with it says of it. Paths lose their folders, which may
        be private."""
        fields = {"file": _file_name(self.file.path.name)}
        fields |= {"dataset": _file_name(self.dataset)} if self.dataset else {}
        fields |= {"entries_count": gguf.Value("u32", len(self.weights))}
        fields |= {"chunks_count": gguf.Value("u32", self.n_chunks)} if self.n_chunks > 0 else {}
        return {f"quantize.imatrix.{key}": value for key, value in fields.items()}


def _file_name(path: str) -> gguf.Value:
    name = PureWindowsPath(path).name.encode(errors="replace")  # after either kind of slash
    return gguf.Value("string", name[:_LONGEST_NAME].decode(errors="ignore"))


def read(path: str | os.PathLike[str]) -> Imatrix:
    """Either format, whatever the file's name."""
    file = File(Path(path))
    return _read_gguf(file) if file.memory[:4] == gguf.MAGIC else _read_legacy(file)


def write(
    path: Path, sums: Mapping[str, tuple[Array, Array]], dataset: str, chunks: tuple[int, int]
) -> None:
    """For each weight, the sums `[experts, columns]` and their counts of tokens `[experts]`.
    `chunks` is how many there were, and their length."""
    arrays: dict[str, Array] = {}
    for name, (squares, counts) in sums.items():
        arrays |= {
            name + _SUMS: squares.astype("<f4"),
            name + _COUNTS: counts[:, None].astype("<f4"),
        }
    fields = {
        "general.type": gguf.Value("string", "imatrix"),
        _ORIGIN[0]: gguf.Value("string", [_file_name(dataset).given]),
        _ORIGIN[1]: gguf.Value("u32", chunks[0]),
        "imatrix.chunk_size": gguf.Value("u32", chunks[1]),
    }
    with replacing(path) as file:
        file.write(
            gguf.header([Header.of(n, "float32", a.shape) for n, a in arrays.items()], fields)
        )
        for array in arrays.values():
            file.write(array.tobytes() + bytes(-array.nbytes % gguf.alignment(fields)))


def _read_gguf(file: File) -> Imatrix:
    _, fields, entries = gguf.read(file)
    tensors = {entry.name: entry.data for entry in entries}
    names = [name.rpartition(".")[0] for name in tensors if name.endswith((_SUMS, _COUNTS))]
    if not names:
        raise FormatError(f"{file.path} is GGUF, but not an importance matrix: it has no *{_SUMS}")

    def part(name: str) -> Stored:
        if name not in tensors:
            raise FormatError(f"{file.path} lacks {brief(name)}")
        return tensors[name].expect("float32")

    weights = {name: Importance(part(name + _SUMS), part(name + _COUNTS)) for name in names}
    match [fields[key].value() if key in fields else None for key in _ORIGIN]:
        case [[str(dataset), *_], int(n_chunks)] if n_chunks < 2**32:
            return Imatrix(file, weights, dataset, n_chunks)
    return Imatrix(file, weights)


def _read_legacy(file: File) -> Imatrix:
    """A count of entries, then for each: a name, a count of calls, and sums over those calls.
    A count of chunks and the name of the calibration text may follow."""
    position = 0

    def skip(n_bytes: int) -> int:
        nonlocal position
        position += n_bytes
        file.require_size(position, "an importance matrix that starts as it does")
        return position - n_bytes

    def integer(what: str, allowed: range) -> int:
        (number,) = struct.unpack_from("<i", file.memory, skip(4))
        if number not in allowed:
            raise FormatError(f"{file.path} is not an importance matrix: it claims {number} {what}")
        return number

    weights = {}
    for _ in range(integer("entries", range(1, gguf.MAX_TENSORS + 1))):
        start = skip(integer("bytes for a name", range(1, gguf.MAX_NAME_BYTES + 1)))
        name = file.memory[start:position].decode(errors="surrogateescape")
        n_calls, size = integer("calls", range(2**31)), integer("values", range(1, 2**31))
        sums = Stored(name, "float32", (size,), file, skip(4 * size), 4 * size)
        if name in weights:
            raise sums.error("occurs twice")
        weights[name] = Importance(sums, n_calls or 1)
    n_chunks, size = struct.unpack("<ii", file.memory[position : position + 8].ljust(8, b"\0"))
    dataset = file.memory[position + 8 : position + 8 + max(size, 0)].decode(errors="replace")
    return Imatrix(file, weights, dataset, n_chunks)
