"""Lays tensors out in files: one, or as many as a limit on their size asks for."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from floatx.checkpoint.files import gguf, safetensors
from floatx.checkpoint.files.source import WEIGHTS
from floatx.checkpoint.files.stored import File, Header

from .tensors import OutputTensor

_SHARD_BYTES = 5 * 10**9
_LISTING_BYTES = 256
"""More than a header of either kind spends on a tensor, its name aside."""


class OutputFile(NamedTuple):
    name: str
    """Its path within the destination's folder."""
    head: bytes | File
    """A header, the whole of a small file, or a file to copy."""
    tensors: tuple[OutputTensor, ...] = ()
    alignment: int = 1
    """Each tensor is padded to a multiple of this."""

    @property
    def head_bytes(self) -> int:
        return len(self.head) if isinstance(self.head, bytes) else self.head.size

    @property
    def nbytes(self) -> int:
        return self.head_bytes + sum(t.nbytes + -t.nbytes % self.alignment for t in self.tensors)


def headers(outputs: Iterable[OutputTensor]) -> list[Header]:
    return [header for output in outputs for header in output.headers]


def gguf_files(
    name: str, outputs: Sequence[OutputTensor], fields: gguf.Metadata, limit: int | None
) -> list[OutputFile]:
    """Parts are as llama.cpp names them, and the first has the metadata."""
    step = gguf.alignment(fields)

    def file(name: str, tensors: Sequence[OutputTensor], fields: gguf.Metadata) -> OutputFile:
        return OutputFile(name, gguf.header(headers(tensors), fields), tuple(tensors), step)

    whole = file(name, outputs, fields)
    if limit is None or whole.nbytes <= limit:
        return [whole]
    first, other = (len(gguf.header([], gguf.of_part(fields, i, 2, 0))) + step for i in (0, 1))
    parts = _cut(outputs, limit, first, other, step)
    if len(parts) == 1:
        return [whole]
    if len(parts) > gguf.MAX_PARTS:
        raise ValueError(f"that would be {len(parts)} parts, and GGUF has at most {gguf.MAX_PARTS}")
    return [
        file(
            _numbered(name, i, len(parts)), part, gguf.of_part(fields, i, len(parts), len(outputs))
        )
        for i, part in enumerate(parts)
    ]


def safetensors_file(
    name: str, outputs: Iterable[OutputTensor], strings: Mapping[str, str], stale: set[str]
) -> OutputFile:
    metadata = {"format": "pt"} | {key: text for key, text in strings.items() if key not in stale}
    ordered = tuple(sorted(outputs, key=lambda o: safetensors.aligning_order(o.headers)))
    return OutputFile(name, safetensors.header(headers(ordered), metadata), ordered)


def new_shards(outputs: Sequence[OutputTensor], limit: int | None) -> list[OutputFile]:
    """Of a folder, under the names that transformers gives them."""
    parts = list(filter(None, _cut(outputs, limit or _SHARD_BYTES, 64, 64, 0)))
    names = [_numbered(WEIGHTS, i, len(parts)) for i in range(len(parts))]
    return [
        safetensors_file(name if len(parts) > 1 else WEIGHTS, part, {}, set())
        for name, part in zip(names, parts, strict=True)
    ]


def _cut(
    outputs: Iterable[OutputTensor], limit: int, first_head: int, head: int, padding: int
) -> list[list[OutputTensor]]:
    """In order. A tensor that is over the limit gets a part of its own, and so may the metadata."""
    parts: list[list[OutputTensor]] = [[]]
    used = first_head
    for output in outputs:
        needed = sum(
            h.nbytes + padding + len(h.name.encode()) + _LISTING_BYTES for h in output.headers
        )
        if used + needed > limit and (parts[-1] or head + needed <= limit):
            parts.append([])
            used = head
        parts[-1].append(output)
        used += needed
    return parts


def _numbered(name: str, i: int, count: int) -> str:
    path = Path(name)
    return f"{path.stem}-{i + 1:05}-of-{count:05}{path.suffix}"
