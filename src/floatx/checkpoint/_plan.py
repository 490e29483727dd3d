"""Works out every file of a conversion, to the byte, before any is written."""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from .._dtypes import output_name
from . import _config, _gguf, _safetensors
from ._checkpoint import Checkpoint
from ._conventions import comfyui
from ._outputs import OutputTensor, dense
from ._source import INDEX_SUFFIX, OTHER_WEIGHTS, Source
from ._stored import File

FILE_SUFFIXES = (".safetensors", ".gguf")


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


@dataclass(frozen=True)
class Summary:
    """What `convert` wrote, or with `dry_run` would write."""

    files: dict[str, int]
    """The size of each file, in the order in which they appear."""
    tensors: dict[tuple[str, str], int]
    """How many tensors go from each format to each other."""
    dropped: tuple[str, ...]
    """Tensors that have no part in the result, such as activation scales."""
    left_out: tuple[str, ...]
    """Files of the source's folder that are not passed on, such as other copies of the weights."""

    @property
    def nbytes(self) -> int:
        return sum(self.files.values())


class Plan(NamedTuple):
    checkpoint: Checkpoint
    destination: Path
    options: dict[str, Any]
    """All besides the source on which the bytes depend."""
    is_folder: bool
    shards: list[OutputFile]
    rest: list[OutputFile]
    """Written after the shards and in order, so that what makes a folder loadable comes last."""
    inputs: dict[str, File]
    left_out: list[str]

    @property
    def files(self) -> list[OutputFile]:
        return self.shards + self.rest

    def fingerprint(self) -> dict[str, Any]:
        """What must be the same for a run to carry on from another, as JSON would give it back."""
        heads = hashlib.sha256()
        for file in self.files:
            heads.update(file.head if isinstance(file.head, bytes) else b"")
        return {
            "options": self.options,
            "source": {name: list(file.stamp) for name, file in self.inputs.items()},
            "headers": heads.hexdigest(),
        }

    def summary(self) -> Summary:
        changes = Counter((t.source.format, t.dtype) for f in self.shards for t in f.tensors)
        return Summary(
            files={file.name: file.nbytes for file in self.files},
            tensors=dict(changes.most_common()),
            dropped=tuple(self.checkpoint._dropped),
            left_out=tuple(self.left_out),
        )


def make_plan(checkpoint: Checkpoint, destination: str | os.PathLike[str], to: Any) -> Plan:
    source, path = checkpoint._source, Path(destination)
    dtype = output_name(to.lower() if isinstance(to, str) else to)
    tensors = [tensor for entry in checkpoint._entries.values() for tensor in dense(entry, dtype)]
    inputs = {file.path.name: file for file in checkpoint._files}
    if not checkpoint._is_gguf:
        names = (_config.CONFIG, *_config.QUANTISATION_FILES, source.index_name)
        described = [source.folder / name for name in names if name]
        inputs = source.shards | {p.name: File(p) for p in described if p.exists()}

    is_folder = path.suffix.lower() not in FILE_SUFFIXES
    left_out: list[str] = []
    if not is_folder:
        shards, rest = [_single_file(checkpoint, path, tensors, dtype)], []
    elif source.whole_folder:
        shards = _shards(checkpoint, tensors)
        side_files, left_out = _side_files(source, inputs)
        inputs |= side_files
        rest = [OutputFile(name, file) for name, file in side_files.items()]
        rest += _descriptions(checkpoint, shards, dtype)
    else:
        endings = " or ".join(FILE_SUFFIXES if checkpoint._is_gguf else FILE_SUFFIXES[:1])
        raise ValueError(
            f"a single file converts to a single file, so {path} must end in {endings}"
        )
    return Plan(checkpoint, path, {"to": dtype}, is_folder, shards, rest, inputs, left_out)


def _single_file(
    checkpoint: Checkpoint, path: Path, tensors: list[OutputTensor], dtype: str
) -> OutputFile:
    if path.suffix.lower() == ".safetensors":
        return _safetensors_file(checkpoint, path.name, tensors)
    if not checkpoint._is_gguf:
        raise ValueError(f"{path} can be made from a GGUF file only, whose metadata it needs")
    fields = checkpoint._metadata
    header = _gguf.header(tensors, fields, dtype)
    return OutputFile(path.name, header, tuple(tensors), _gguf.alignment(fields))


def _safetensors_file(checkpoint: Checkpoint, name: str, tensors: list[OutputTensor]) -> OutputFile:
    metadata = {} if checkpoint._is_gguf else dict(checkpoint.metadata)
    metadata.pop(comfyui.METADATA_KEY, None)
    ordered = tuple(sorted(tensors, key=_safetensors.widest_first))
    return OutputFile(name, _safetensors.header(ordered, {"format": "pt"} | metadata), ordered)


def _shards(checkpoint: Checkpoint, tensors: list[OutputTensor]) -> list[OutputFile]:
    """A tensor goes to the shard that held its codes. A shard that held only scales goes."""
    homes = defaultdict(list)
    for tensor in tensors:
        homes[tensor.source.data.file].append(tensor)
    return [
        _safetensors_file(checkpoint, name, homes[file])
        for name, file in checkpoint._source.shards.items()
        if file in homes or not tensors
    ]


def _descriptions(
    checkpoint: Checkpoint, shards: list[OutputFile], dtype: str
) -> Iterator[OutputFile]:
    source = checkpoint._source
    if source.index_name:
        index = {
            "metadata": {"total_size": sum(t.nbytes for s in shards for t in s.tensors)},
            "weight_map": dict(sorted((t.name, s.name) for s in shards for t in s.tensors)),
        }
        yield OutputFile(source.index_name, _config.json_file(index))
    if checkpoint._config is not None:
        yield OutputFile(_config.CONFIG, _config.dense_config(checkpoint._config, dtype))


def _side_files(source: Source, inputs: dict[str, File]) -> tuple[dict[str, File], list[str]]:
    """The files to copy, and the names of those to leave. Hidden ones belong to other tools."""
    weights = tuple(
        s + index for s in (".safetensors", *OTHER_WEIGHTS) for index in ("", INDEX_SUFFIX)
    )
    copied, left_out = {}, []

    def visit(folder: Path) -> None:
        for path in sorted(folder.iterdir()):
            name = path.relative_to(source.folder).as_posix()
            if name in inputs or path.name.startswith("."):
                continue
            if path.is_dir() and not path.is_symlink():
                visit(path)
            elif name.lower().endswith(weights) or (path.exists() and not path.is_file()):
                left_out.append(name)
            else:
                copied[name] = File(path)

    visit(source.folder)
    return copied, left_out
