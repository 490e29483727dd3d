"""Works out every file of a conversion, to the byte, before any is written."""

import hashlib
import math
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
from .encoded import Encoded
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


class Model(NamedTuple):
    checkpoint: Contents
    choices: Choices

    @property
    def dropped(self) -> list[str]:
        """A GGUF weight that is copied takes along what a dense one would do without."""
        written = {output.source.name for output in self.choices.outputs}
        return [name for name in self.checkpoint.dropped if name not in written]


class Plan(NamedTuple):
    destination: Path
    is_folder: bool
    sources: list[Path]
    """The folders or files that must not be written to."""
    models: dict[str, Model]
    """By what their names start with: "", or in a pipeline such as "vae/"."""
    shards: list[OutputFile]
    rest: list[OutputFile]
    """Written after the shards and in order, so that what makes a folder loadable comes last."""
    inputs: dict[str, File]
    """The files that are read as the shards are written."""
    digests: dict[str, str]
    """Of the small files that said how to read those."""
    left_out: list[str]
    notes: list[str]

    @property
    def files(self) -> list[OutputFile]:
        return self.shards + self.rest

    def fingerprint(self) -> dict[str, Any]:
        """What must be the same for a run to carry on with another's shards, as JSON would give it
        back."""
        heads = hashlib.sha256()
        for file in self.shards:
            heads.update(file.head if isinstance(file.head, bytes) else b"")
        requests = {prefix: model.choices.request for prefix, model in self.models.items()}
        overrides = [[p + k, v] for p, r in requests.items() for k, v in r.overrides.items()]
        return {
            "options": {"to": next(iter(requests.values())).to, "overrides": overrides},
            "source": {name: list(file.stamp) for name, file in self.inputs.items()} | self.digests,
            "headers": heads.hexdigest(),
            "version": __version__,
        }

    def summary(self, squares: Mapping[str, Squares]) -> Summary:
        models = self.models.items()
        outputs = [output for _, model in models for output in model.choices.outputs]
        errors = {name: sums.relative_error for name, sums in squares.items()}
        return Summary(
            files={file.name: file.nbytes for file in self.files},
            tensors=dict(Counter((o.source.format, o.format) for o in outputs).most_common()),
            dropped=tuple(p + name for p, model in models for name in model.dropped),
            left_out=tuple(self.left_out),
            fallbacks={p + n: why for p, m in models for n, why in m.choices.fallbacks.items()},
            notes=tuple(self.notes),
            source_nbytes=sum(file.size for _, model in models for file in model.checkpoint.files),
            n_values=sum(math.prod(output.source.shape) for output in outputs),
            errors=dict(sorted(errors.items(), key=lambda item: -item[1])),
            relative_error=Squares().joined(*squares.values()).relative_error,
        )


def make_plan(checkpoint: Contents, destination: Path, **request: Any) -> Plan:
    source, container = checkpoint.source, _container(checkpoint, destination)
    choices = targets.choose(checkpoint, container, **request)
    inputs, described = {file.path.name: file for file in checkpoint.files}, {}
    if not checkpoint.is_gguf:
        names = filter(None, (config.CONFIG, *config.QUANTISATION_FILES, source.index_name))
        described = {n: File(source.folder / n) for n in names if (source.folder / n).exists()}
        inputs = dict(source.shards)
    if choices.imatrix:
        inputs["the importance matrix"] = choices.imatrix

    rest, left_out = [], list[str]()
    if container == ".gguf":
        shards = [_gguf_file(checkpoint, destination.name, choices)]
    elif container == ".safetensors":
        strings, stale = {} if checkpoint.is_gguf else checkpoint.metadata, checkpoint.spent_keys
        shards = [_safetensors_file(destination.name, choices.outputs, strings, stale)]
    else:
        shards = _shards(checkpoint, choices.outputs)
        copied, left_out = side_files.find(source.folder, {*inputs, *described})
        rest = [side_file(source.folder, name) for name in copied]
        rest += _descriptions(checkpoint, shards, choices)
    read = [file.path for file in (inputs | described).values()]
    return Plan(
        destination,
        is_folder=container == "folder",
        sources=[source.folder] if source.whole_folder else read,
        models={"": Model(checkpoint, choices)},
        shards=shards,
        rest=rest,
        inputs=inputs,
        digests={name: hashlib.sha256(file.memory).hexdigest() for name, file in described.items()},
        left_out=left_out,
        notes=[*choices.notes, *_notes(checkpoint, choices)],
    )


def side_file(folder: Path, name: str) -> OutputFile:
    file = File(folder / name)
    open(file.path, "rb").close()  # to fail now, and not after the shards
    params = config.converted_mistral(file.path) if name == config.MISTRAL else None
    return OutputFile(name, file if params is None else config.json_file(params))


def _notes(checkpoint: Contents, choices: Choices) -> Iterator[str]:
    if list(checkpoint.source.shards) == [side_files.ADAPTER_WEIGHTS]:
        yield "the source is an adapter, so the result too is of use only with its base model"
    if any(isinstance(o, Encoded) and o.source.is_quantised for o in choices.outputs):
        yield (
            "the source is already quantised, and errors are measured against it; "
            "the original weights would give a better result"
        )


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
