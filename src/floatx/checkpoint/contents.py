"""What a checkpoint of any kind holds, as far as its headers tell."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from floatx._base.errors import FormatError

from . import conventions
from .conventions import saved
from .conventions.gguf import interpret as interpret_gguf
from .conventions.pool import Pool
from .files import gguf, safetensors
from .files.config import read_config
from .files.source import Source, locate
from .files.stored import Entry, File, Stored, brief

Named = TypeVar("Named", Stored, Entry)


@dataclass(eq=False, repr=False)
class Contents:
    source: Source
    files: list[File]
    entries: dict[str, Entry]
    metadata: dict[str, Any]
    """For GGUF, of undecoded fields."""
    is_gguf: bool = False
    table: dict[str, Entry] = field(default_factory=dict)
    """A GGUF file's tensors as it stores them."""
    config: dict[str, Any] | None = None
    dropped: list[str] = field(default_factory=list)
    """Stored tensors that have no part in the dense model."""
    strings: dict[File, dict[str, str]] = field(default_factory=dict)
    """Each safetensors file's own part of the metadata."""
    spent_keys: set[str] = field(default_factory=set)
    """Metadata that describes the stored tensors, and so must not outlive them."""
    notes: list[str] = field(default_factory=list)
    """What the user of a conversion should know about these tensors."""


def read_contents(
    path: str | os.PathLike[str],
    *,
    raw: bool = False,
    allow_unscaled: bool = False,
    as_model: bool = False,
) -> Contents:
    """A lone file from `save` comes back as it went in, unless it is wanted `as_model`: then its
    plain arrays, too, may be the codes and scales of some convention."""
    source = locate(path)
    files = list(source.shards.values())
    is_gguf = files[0].memory[:4] == gguf.MAGIC or files[0].path.suffix.lower() == ".gguf"
    if is_gguf and not source.whole_folder:
        model = gguf.read(files[0])
        table = by_name(model.entries)
        entries, dropped = (table, []) if raw else interpret_gguf(table, model.fields)
        return Contents(
            source, model.files, entries, model.fields, is_gguf=True, table=table, dropped=dropped
        )

    headers = [safetensors.read(file) for file in files]
    stored = by_name(tensor for tensors, _ in headers for tensor in tensors)
    metadata = {key: text for _, strings in headers for key, text in strings.items()}
    for name, home in source.homes.items():
        if name not in stored:
            raise FormatError(
                f"{source.folder / home} lacks {brief(name)}, which {source.index_name} puts there"
            )
    if raw:
        entries = by_name(map(safetensors.as_stored, stored.values()))
        return Contents(source, files, entries, metadata)

    parted = [saved.read(tensors, strings) for tensors, strings in headers]
    found = [entry for entries, _ in parted for entry in entries]
    plain = [tensor for _, tensors in parted for tensor in tensors]
    contents = Contents(source, files, {}, metadata)
    if metadata.pop(saved.KEY, None) and not (as_model or source.whole_folder):
        found += map(safetensors.as_stored, plain)
    else:
        config = read_config(source.folder)
        pool = Pool(plain, source.folder, config, metadata)
        found += conventions.interpret(pool, source.is_lone_shard, allow_unscaled)
        contents.config, contents.dropped, contents.notes = config, pool.dropped, pool.notes
        contents.strings = {file: own for file, (_, own) in zip(files, headers, strict=True)}
        contents.spent_keys = {saved.KEY, *pool.spent_keys}
    position = {name: i for i, name in enumerate(stored)}
    contents.entries = by_name(sorted(found, key=lambda entry: position[entry.data.name]))
    return contents


def by_name(items: Iterable[Named]) -> dict[str, Named]:
    found: dict[str, Named] = {}
    for item in items:
        if item.name in found:
            first, second = (
                i if isinstance(i, Stored) else i.data for i in (found[item.name], item)
            )
            raise FormatError(f"{brief(item.name)} occurs twice: {first.place} and {second.place}")
        found[item.name] = item
    return found
