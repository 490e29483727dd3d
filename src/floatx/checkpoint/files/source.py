"""Finds the files of a checkpoint: on the Hub, in a folder, through an index."""

import os
import re
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from floatx._base.errors import FormatError

from . import hub
from .side_files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    INDEX_ENDING,
    INDEX_SUFFIX,
    JOB,
    PICKLES,
    WORK,
)
from .stored import File, brief, read_json

WEIGHTS = "model.safetensors"
PIPELINE = "model_index.json"

_STANDARD_NAMES = (WEIGHTS, "diffusion_pytorch_model.safetensors")
_SHARD_NAME = re.compile(r"(.+)-\d+-of-(\d+)\.safetensors")


class Source(NamedTuple):
    folder: Path
    whole_folder: bool
    """False if one file was asked for. A config beside it still describes it."""
    shards: dict[str, File]
    """By path within `folder`."""
    index_name: str | None = None
    homes: dict[str, str] = {}  # noqa: RUF012
    """The shard in which the index puts each tensor."""

    @property
    def is_lone_shard(self) -> bool:
        name = _SHARD_NAME.fullmatch(next(iter(self.shards)))
        return bool(name and int(name[2]) > len(self.shards))


def fetch(given: str | os.PathLike[str], destination: Path | None = None) -> Path:
    """The path itself if there is one, or else the folder of that model from the Hub. A
    conversion's own unfinished `destination` does not hide the model that it is named after."""
    path = Path(given)
    if path.exists() and not (path == destination and (path / WORK).exists()):
        if (path / WORK / JOB).exists():
            raise FormatError(f"{path} is an unfinished conversion; its command resumes it")
        return path
    folder = hub.download(given)
    if not (any(folder.glob("*.safetensors")) or components(folder)):
        raise _no_safetensors(f"{given} on the Hub", hub.all_files(str(given)))
    return folder


def locate(given: str | os.PathLike[str]) -> Source:
    path = fetch(given)
    if path.is_dir():
        return _from_folder(path)
    if INDEX_ENDING.search(path.name):
        return _from_index(path)
    return Source(path.parent, False, {path.name: _open(path)})


def subfolders_of_pipeline(folder: Path) -> list[str]:
    """Those of a diffusers pipeline. Anything else has none."""
    if not (folder / PIPELINE).is_file():
        return []
    names = set(os.listdir(folder))
    if any({name, name + INDEX_SUFFIX} & names for name in _STANDARD_NAMES):
        return []
    listed = (key for key, value in read_json(folder / PIPELINE).items() if isinstance(value, list))
    return [name for name in listed if name in names and (folder / name).is_dir()]


def components(folder: Path) -> list[str]:
    """The subfolders of a pipeline that hold weights. Each is a checkpoint."""
    return [n for n in subfolders_of_pipeline(folder) if any((folder / n).glob("*.safetensors"))]


def _from_folder(folder: Path) -> Source:
    names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    files = [name for name in names if name.endswith(".safetensors")]
    indexes = [
        n for n in names if n not in files and INDEX_ENDING.sub("", n).endswith(".safetensors")
    ]
    if standard := [name for name in _STANDARD_NAMES if {name, name + INDEX_SUFFIX} & {*names}]:
        lone, index = standard[0], folder / (standard[0] + INDEX_SUFFIX)
        files = [lone] if lone in files else [name for name in files if _is_shard_of(lone, name)]
        if index.name in names and not (files and _is_stale(index, lone)):
            return _from_index(index)
    elif len(indexes) == 1:
        return _from_index(folder / indexes[0])
    elif ADAPTER_WEIGHTS in files and any(not name.startswith("adapter_") for name in files):
        files.remove(ADAPTER_WEIGHTS)

    series = {name.groups() if (name := _SHARD_NAME.fullmatch(file)) else file for file in files}
    if len(series) != 1:
        if parts := components(folder):
            raise FormatError(
                f"{folder} is a diffusers pipeline, with weights in {', '.join(parts)}; "
                "name one of these subfolders, or convert the whole to a folder"
            )
        if found := files or [name for name in names if name.endswith(".gguf")]:
            raise FormatError(f"{folder} holds {brief(found)}; name the file that you mean")
        raise _no_safetensors(str(folder), names)
    source = Source(folder, True, {name: _open(folder / name) for name in files})
    if not (shard := _SHARD_NAME.fullmatch(files[0])):
        return source
    if source.is_lone_shard:
        raise FormatError(
            f"{folder} has only {len(files)} of {int(shard[2])} shards, and no index of them"
        )
    return source._replace(index_name=f"{shard[1]}.safetensors{INDEX_SUFFIX}")


def _is_stale(index: Path, lone: str) -> bool:
    """An earlier save leaves an index that lacks the `lone` file. MLX's models may keep that of the
    model that they were made from, none of whose shards is there."""
    homes = set(_homes(index).values())
    if (index.parent / lone).exists():
        return lone not in homes
    return not any(os.path.lexists(index.parent / home) for home in homes)


def _is_shard_of(whole: str, name: str) -> bool:
    shard = _SHARD_NAME.fullmatch(name)
    return bool(shard and f"{shard[1]}.safetensors" == whole)


def _no_safetensors(place: str, names: list[str]) -> FormatError:
    """Says what there is instead, among `names`, and what to do with it."""
    if readable := [name for name in names if name.endswith((".safetensors", ".gguf"))]:
        return FormatError(
            f"{place} has no safetensors at its top level, but has {brief(readable)}; "
            "download the file or the subfolder that you mean, and give its path"
        )
    if pickles := [name for name in names if name.rpartition(".")[2] in PICKLES]:
        what = "is an adapter that has" if ADAPTER_CONFIG in names else "has"
        return FormatError(
            f"{place} {what} no safetensors, only PyTorch's {brief(pickles)}, which floatx does "
            "not read; load it with its own library and write it out with save_pretrained"
        )
    return FormatError(f"{place} holds no safetensors or GGUF file")


def _homes(path: Path) -> dict[str, str]:
    homes = read_json(path).get("weight_map")
    if not (homes and isinstance(homes, dict) and all(isinstance(h, str) for h in homes.values())):
        raise FormatError(f"{path}: weight_map is {brief(homes)}, not a map of tensors to files")
    return homes


def _from_index(path: Path) -> Source:
    homes, shards = _homes(path), {}
    for home in sorted(set(homes.values())):
        # By name alone, and under the rules of either system: a cached model's files are all
        # symbolic links out of their folder.
        relative = PureWindowsPath(home)
        if relative.anchor or ".." in relative.parts or not relative.parts or "\0" in home:
            raise FormatError(f"{path} names {brief(home)}, which is not a file in its folder")
        name = relative.as_posix()
        if not (path.parent / name).exists():
            raise FormatError(f"{path} names the shard {brief(home)}, which is missing")
        shards[name] = _open(path.parent / name)
    return Source(path.parent, True, shards, path.name, homes)


def _open(path: Path) -> File:
    file = File(path)
    if file.memory[:24] == b"version https://git-lfs.":
        raise FormatError(
            f"{path} is a Git LFS pointer, not a safetensors or GGUF file; run git lfs pull"
        )
    return file
