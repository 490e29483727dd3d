"""An open checkpoint of any kind."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

from .._errors import FormatError
from . import _config, _conventions, _gguf, _safetensors, _saved
from ._source import Source, locate
from ._stored import Entry, File, Stored, Tensor, brief

Named = TypeVar("Named", Stored, Entry)


@dataclass(eq=False, repr=False)
class Checkpoint(Mapping[str, Tensor]):
    """What `load` returns: tensors by name, each built when it is asked for."""

    _source: Source
    _files: list[File]
    _entries: dict[str, Entry]
    _metadata: dict[str, Any]
    """For GGUF, of undecoded fields."""
    _is_gguf: bool = False
    _config: dict[str, Any] | None = None
    _dropped: list[str] = field(default_factory=list)
    """Stored tensors that have no part in the dense model."""
    _strings: dict[File, dict[str, str]] = field(default_factory=dict)
    """Each safetensors file's own part of the metadata."""

    @cached_property
    def metadata(self) -> dict[str, Any]:
        """The strings of a safetensors header, or a GGUF file's values, with lists for arrays."""
        if self._is_gguf:
            return {key: value.value() for key, value in self._metadata.items()}
        return dict(self._metadata)

    def __getitem__(self, name: str) -> Tensor:
        return self._entries[name].build()

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        path = self._source.folder if self._source.whole_folder else self._files[0].path
        return f"<checkpoint {str(path)!r} of {len(self)} tensors>"


def open_checkpoint(
    path: str | os.PathLike[str], *, raw: bool, allow_unscaled: bool, as_model: bool = False
) -> Checkpoint:
    """A lone file from `save` comes back as it went in, unless it is wanted `as_model`: then its
    plain arrays, too, may be the codes and scales of some convention."""
    source = locate(path)
    files = list(source.shards.values())
    is_gguf = files[0].memory[:4] == _gguf.MAGIC or files[0].path.suffix.lower() == ".gguf"
    if is_gguf and not source.whole_folder:
        model = _gguf.read(files[0])
        entries = _by_name(model.entries)
        return Checkpoint(source, model.files, entries, model.fields, _is_gguf=True)

    headers = [_safetensors.read(file) for file in files]
    stored = _by_name(tensor for tensors, _ in headers for tensor in tensors)
    metadata = {key: text for _, strings in headers for key, text in strings.items()}
    for name, home in source.homes.items():
        if name not in stored:
            raise FormatError(
                f"{source.folder / home} lacks {brief(name)}, which {source.index_name} puts there"
            )
    if raw:
        entries = _by_name(map(_safetensors.as_stored, stored.values()))
        return Checkpoint(source, files, entries, metadata)

    found = [entry for tensors, strings in headers for entry in _saved.read(tensors, strings)]
    if metadata.pop(_saved.KEY, None) and not (as_model or source.whole_folder):
        return Checkpoint(source, files, _by_name(found), metadata)

    config = _config.read_config(source.folder)
    settings = _config.quantisation(source.folder, config)
    plain = {entry.name: entry.data for entry in found if not entry.make}
    modules, dropped = _conventions.interpret(
        plain, settings, metadata, source.is_lone_shard, allow_unscaled
    )
    position = {name: i for i, name in enumerate(stored)}
    found = sorted([*(e for e in found if e.make), *modules], key=lambda e: position[e.data.name])
    own = {file: strings for file, (_, strings) in zip(files, headers, strict=True)}
    return Checkpoint(
        source, files, _by_name(found), metadata, _config=config, _dropped=dropped, _strings=own
    )


def _by_name(items: Iterable[Named]) -> dict[str, Named]:
    found: dict[str, Named] = {}
    for item in items:
        if item.name in found:
            first, second = (
                i if isinstance(i, Stored) else i.data for i in (found[item.name], item)
            )
            raise FormatError(f"{brief(item.name)} occurs twice: {first.place} and {second.place}")
        found[item.name] = item
    return found
