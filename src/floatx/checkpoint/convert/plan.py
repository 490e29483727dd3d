"""Works out every file of a conversion, to the byte, before any is written."""

import hashlib
import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from floatx._base.version import __version__
from floatx.checkpoint.compare import Squares
from floatx.checkpoint.contents import Contents
from floatx.checkpoint.files import config, gguf, safetensors, side_files
from floatx.checkpoint.files.source import WEIGHTS
from floatx.checkpoint.files.stored import File, Header

from . import targets
from .summary import Summary
from .targets.request import Choices
from .tensors import OutputTensor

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


class Plan(NamedTuple):
    checkpoint: Contents
    destination: Path
    choices: Choices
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
        request = self.choices.request
        return {
            "options": {"to": request.to, "overrides": list(map(list, request.overrides.items()))},
            "source": {name: list(file.stamp) for name, file in self.inputs.items()},
            "headers": heads.hexdigest(),
            "version": __version__,
        }

    def summary(self, squares: Mapping[str, Squares]) -> Summary:
        outputs = self.choices.outputs
        errors = {name: sums.relative_error for name, sums in squares.items()}
        return Summary(
            files={file.name: file.nbytes for file in self.files},
            tensors=dict(Counter((o.source.format, o.format) for o in outputs).most_common()),
            dropped=tuple(self.checkpoint.dropped),
            left_out=tuple(self.left_out),
            fallbacks=self.choices.fallbacks,
            notes=tuple(self.choices.notes),
            source_nbytes=sum(file.size for file in self.checkpoint.files),
            n_values=sum(math.prod(output.source.shape) for output in outputs),
            errors=dict(sorted(errors.items(), key=lambda item: -item[1])),
            relative_error=Squares().joined(*squares.values()).relative_error,
        )


def make_plan(checkpoint: Contents, destination: str | os.PathLike[str], **request: Any) -> Plan:
    source, path = checkpoint.source, Path(destination)
    container = _container(checkpoint, path)
    choices = targets.choose(checkpoint, container, **request)
    inputs = {file.path.name: file for file in checkpoint.files}
    if not checkpoint.is_gguf:
        names = (config.CONFIG, *config.QUANTISATION_FILES, source.index_name)
        described = [source.folder / name for name in names if name]
        inputs = source.shards | {p.name: File(p) for p in described if p.exists()}
    if choices.imatrix:
        inputs["the importance matrix"] = choices.imatrix

    if container != "folder":
        if container == ".gguf":
            file = _gguf_file(checkpoint, path.name, choices)
        else:
            strings = {} if checkpoint.is_gguf else checkpoint.metadata
            file = _safetensors_file(path.name, choices.outputs, strings, checkpoint.spent_keys)
        return Plan(checkpoint, path, choices, False, [file], [], inputs, [])
    shards = _shards(checkpoint, choices.outputs)
    copied, left_out = side_files.find(source.folder, set(inputs))
    beside = {name: File(source.folder / name) for name in copied}
    rest = [_side_file(name, file) for name, file in beside.items()]
    rest += _descriptions(checkpoint, shards, choices)
    return Plan(checkpoint, path, choices, True, shards, rest, inputs | beside, left_out)


def _container(checkpoint: Contents, path: Path) -> str:
    suffix = path.suffix.lower()
    if suffix == ".gguf" and not checkpoint.is_gguf:
        raise ValueError(f"{path} can be made from a GGUF file only, whose metadata it needs")
    if suffix in FILE_SUFFIXES:
        return suffix
    if not checkpoint.source.whole_folder:
        endings = " or ".join(FILE_SUFFIXES if checkpoint.is_gguf else FILE_SUFFIXES[:1])
        raise ValueError(
            f"a single file converts to a single file, so {path} must end in {endings}"
        )
    return "folder"


def _headers(outputs: Iterable[OutputTensor]) -> list[Header]:
    return [header for output in outputs for header in output.headers]


def _gguf_file(checkpoint: Contents, name: str, choices: Choices) -> OutputFile:
    fields = checkpoint.metadata
    header = gguf.header(_headers(choices.outputs), fields, choices.request.to)
    return OutputFile(name, header, tuple(choices.outputs), gguf.alignment(fields))


def _safetensors_file(
    name: str, outputs: list[OutputTensor], strings: dict[str, str], stale: set[str]
) -> OutputFile:
    metadata = {"format": "pt"} | {key: text for key, text in strings.items() if key not in stale}
    ordered = tuple(sorted(outputs, key=lambda o: safetensors.aligning_order(o.headers)))
    return OutputFile(name, safetensors.header(_headers(ordered), metadata), ordered)


def _shards(checkpoint: Contents, tensors: list[OutputTensor]) -> list[OutputFile]:
    """A tensor goes to the shard that held its codes. A shard that held only scales goes."""
    homes = defaultdict(list)
    for tensor in tensors:
        homes[tensor.source.data.file].append(tensor)
    source = checkpoint.source
    renamed = not source.index_name and _has_any_name(checkpoint) and WEIGHTS
    return [
        _safetensors_file(
            renamed or name, homes[file], checkpoint.strings[file], checkpoint.spent_keys
        )
        for name, file in source.shards.items()
        if file in homes or not tensors
    ]


def _has_any_name(checkpoint: Contents) -> bool:
    """GPTQ's and AWQ's own loaders take such as `gptq_model-4bit-128g.safetensors`. transformers,
    which is to load the result, does not."""
    is_theirs = any(entry.format in ("gptq", "awq") for entry in checkpoint.entries.values())
    return is_theirs and "model_type" in (checkpoint.config or {})


def _descriptions(
    checkpoint: Contents, shards: list[OutputFile], choices: Choices
) -> Iterator[OutputFile]:
    source = checkpoint.source
    if source.index_name:
        index = {
            "metadata": {"total_size": sum(t.nbytes for s in shards for t in s.tensors)},
            "weight_map": dict(
                sorted((t.name, s.name) for s in shards for t in _headers(s.tensors))
            ),
        }
        standard = WEIGHTS + side_files.INDEX_SUFFIX
        name = standard if _has_any_name(checkpoint) else source.index_name
        yield OutputFile(name, config.json_file(index))
    if checkpoint.config is not None:
        converted = config.converted(checkpoint.config, choices.dtype) | choices.config
        yield OutputFile(config.CONFIG, config.json_file(converted))


def _side_file(name: str, file: File) -> OutputFile:
    params = config.converted_mistral(file.path) if name == config.MISTRAL else None
    return OutputFile(name, file if params is None else config.json_file(params))
