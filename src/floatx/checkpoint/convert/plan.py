"""Works out every file of a conversion, to the byte, before any is written."""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from floatx._base.version import __version__
from floatx.checkpoint.contents import Contents
from floatx.checkpoint.files import config, side_files
from floatx.checkpoint.files.source import WEIGHTS
from floatx.checkpoint.files.stored import File
from floatx.checkpoint.meter import Squares

from . import targets
from .encoded import Encoded
from .output_files import OutputFile, gguf_files, headers, new_shards, safetensors_file
from .summary import Summary
from .targets.request import Choices
from .tensors import OutputTensor

FILE_SUFFIXES = (".safetensors", ".gguf")
_INDEX = WEIGHTS + side_files.INDEX_SUFFIX


class Model(NamedTuple):
    checkpoint: Contents
    choices: Choices

    @property
    def dropped(self) -> list[str]:
        """A GGUF weight that is copied takes along what a dense one would do without."""
        written = {output.source.name for output in self.choices.outputs}
        dropped = (*self.checkpoint.dropped, *self.choices.dropped)
        return [name for name in dropped if name not in written]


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
    options: dict[str, Any] = {}  # noqa: RUF012
    """Those that were given, besides the formats."""
    scratch_bytes: int = 0
    """What the job needs on the disk besides its files."""

    @property
    def files(self) -> list[OutputFile]:
        return self.shards + self.rest

    @property
    def nbytes(self) -> int:
        return sum(file.nbytes for file in self.files)

    @property
    def choices(self) -> Choices:
        """Of a plan that is not for a pipeline."""
        return self.models[""].choices

    def revised(self, change: Callable[[OutputTensor], OutputTensor], **fields: Any) -> "Plan":
        """With other outputs, and other `fields` of its choices. Only in a GGUF file may an output
        change its headers."""
        outputs = {id(output): change(output) for output in self.choices.outputs}
        choices = replace(self.choices, outputs=[*outputs.values()], **fields)
        if choices.metadata:
            split = self.options.get("split_max_size")
            shards = gguf_files(self.destination.name, choices.outputs, choices.metadata, split)
        else:
            shards = [
                shard._replace(tensors=tuple(outputs[id(tensor)] for tensor in shard.tensors))
                for shard in self.shards
            ]
        return self._replace(models={"": self.models[""]._replace(choices=choices)}, shards=shards)

    def fingerprint(self) -> dict[str, Any]:
        """What must be the same for a run to carry on with another's shards, as JSON would give it
        back."""
        heads = hashlib.sha256()
        for file in self.shards:
            heads.update(file.head if isinstance(file.head, bytes) else b"")
        requests = {prefix: model.choices.request for prefix, model in self.models.items()}
        overrides = [[p + k, v] for p, r in requests.items() for k, v in r.overrides.items()]
        return {
            "options": {"to": next(iter(requests.values())).name, "overrides": overrides}
            | self.options,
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
            tensors=dict(Counter((o.source_format, o.format) for o in outputs).most_common()),
            dropped=tuple(p + name for p, model in models for name in model.dropped),
            left_out=tuple(self.left_out),
            fallbacks={p + n: why for p, m in models for n, why in m.choices.fallbacks.items()},
            notes=(*self.notes, *_too_large(self.shards, self.options.get("split_max_size"))),
            source_nbytes=sum(file.size for _, model in models for file in model.checkpoint.files),
            n_values=sum(math.prod(output.source.shape) for output in outputs),
            errors=dict(sorted(errors.items(), key=lambda item: -item[1])),
            relative_error=Squares().joined(*squares.values()).relative_error,
            formats={p + o.source.name: o.format for p, m in models for o in m.choices.outputs},
        )


def make_plan(
    checkpoint: Contents, destination: Path, split: int | None = None, **request: Any
) -> Plan:
    """`split` is the most bytes that one file may have."""
    source, container = checkpoint.source, _container(checkpoint, destination)
    if split and not (container == ".gguf" or (container == "folder" and checkpoint.is_gguf)):
        raise ValueError("only a GGUF file, or a folder that is made from one, is split by size")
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
        shards = gguf_files(destination.name, choices.outputs, choices.metadata, split)
    elif container == ".safetensors":
        strings, stale = {} if checkpoint.is_gguf else checkpoint.metadata, checkpoint.spent_keys
        shards = [safetensors_file(destination.name, choices.outputs, strings, stale)]
    elif checkpoint.is_gguf:
        shards = new_shards(choices.outputs, split)
        rest = [OutputFile(name, text) for name, text in choices.files.items()]
        rest += [_index(_INDEX, shards)] if len(shards) > 1 else []
        rest += _config(choices)
    else:
        shards = _shards(checkpoint, choices.outputs)
        copied, left_out = side_files.find(source.folder, {*inputs, *described})
        rest = [side_file(source.folder, name) for name in copied]
        if source.index_name:
            rest.append(_index(_INDEX if _has_any_name(checkpoint) else source.index_name, shards))
        rest += _config(choices)
    read = [file.path for file in (inputs | described).values()]
    options = {"split_max_size": split, **request["amendments"]._asdict()}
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
        options={key: value for key, value in options.items() if value},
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


def _too_large(shards: list[OutputFile], split: int | None) -> Iterator[str]:
    if over := [shard.name for shard in shards if split and shard.nbytes > split]:
        yield (
            f"{over[0]}{f' and {len(over) - 1} more are' if over[1:] else ' is'} over {split:,} "
            "bytes, as neither a tensor nor the metadata can be split"
        )


def _container(checkpoint: Contents, path: Path) -> str:
    if (suffix := path.suffix.lower()) in FILE_SUFFIXES:
        return suffix
    if not (checkpoint.source.whole_folder or checkpoint.is_gguf):
        raise ValueError(
            f"a single file converts to a single file, so {path} must end in .safetensors"
        )
    return "folder"


def _shards(checkpoint: Contents, tensors: list[OutputTensor]) -> list[OutputFile]:
    """A tensor goes to the shard that held its codes. A shard that held only scales goes."""
    homes = defaultdict(list)
    for tensor in tensors:
        homes[tensor.source.data.file].append(tensor)
    source = checkpoint.source
    renamed = not source.index_name and _has_any_name(checkpoint) and WEIGHTS
    return [
        safetensors_file(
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


def _index(name: str, shards: list[OutputFile]) -> OutputFile:
    index = {
        "metadata": {"total_size": sum(t.nbytes for s in shards for t in s.tensors)},
        "weight_map": dict(sorted((t.name, s.name) for s in shards for t in headers(s.tensors))),
    }
    return OutputFile(name, config.json_file(index))


def _config(choices: Choices) -> list[OutputFile]:
    values = choices.config
    return [] if values is None else [OutputFile(config.CONFIG, config.json_file(values))]
