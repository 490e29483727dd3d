"""Finds the files of a checkpoint: on the Hub, in a folder, through an index."""

import errno
import os
import re
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from floatx._base.errors import FormatError

from .side_files import INDEX_SUFFIX, OTHER_COPIES
from .stored import File, brief, read_json

WEIGHTS = "model.safetensors"

_HUB_ID = re.compile(r"(\w[\w.-]*)/(\w[\w.-]*)(?:@(.+))?", re.ASCII)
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


def locate(given: str | os.PathLike[str]) -> Source:
    path = Path(given)
    if not path.exists():
        path = _download(given)
    if path.is_dir():
        return _from_folder(path)
    if path.name.endswith(INDEX_SUFFIX):
        return _from_index(path)
    return Source(path.parent, False, {path.name: _open(path)})


def _download(given: str | os.PathLike[str]) -> Path:
    """A mistyped path is not sent to the Hub if it starts in a real folder or names a file."""
    model = _HUB_ID.fullmatch(given) if isinstance(given, str) else None
    if not model or Path(model[1]).exists() or model[2].endswith((".safetensors", ".gguf")):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(given))
    try:
        from huggingface_hub import snapshot_download
    except ImportError:
        raise FileNotFoundError(
            f"there is no path {given}; if it is a model on the Hub, install floatx[hub]"
        ) from None
    try:
        folder = snapshot_download(
            f"{model[1]}/{model[2]}", revision=model[3], ignore_patterns=list(OTHER_COPIES)
        )
    except Exception as error:  # the client's errors come from several libraries
        raise OSError(
            f"there is no path {given}, and the Hub did not supply it: {error}"
        ) from error
    if not any(Path(folder).glob("*.safetensors*")):
        raise FormatError(
            f"{given} on the Hub has no safetensors at its top level; "
            "download the file or the subfolder that you mean, and give its path"
        )
    return Path(folder)


def _from_folder(folder: Path) -> Source:
    names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    indexes = [name for name in names if name.endswith(".safetensors" + INDEX_SUFFIX)]
    files = [name for name in names if name.endswith(".safetensors")]
    if WEIGHTS + INDEX_SUFFIX in indexes:
        # Beside a lone file, an index that does not name it is left from an earlier save.
        index = folder / (WEIGHTS + INDEX_SUFFIX)
        if WEIGHTS not in files or WEIGHTS in _homes(index).values():
            return _from_index(index)
    if WEIGHTS in files:
        files = [WEIGHTS]
    elif len(indexes) == 1:
        return _from_index(folder / indexes[0])

    series = {name.groups() if (name := _SHARD_NAME.fullmatch(file)) else file for file in files}
    if len(series) != 1:
        found = files or [name for name in names if name.endswith(".gguf")]
        if found:
            raise FormatError(f"{folder} holds {brief(found)}; name the file that you mean")
        raise FormatError(f"{folder} holds no safetensors or GGUF file")
    source = Source(folder, True, {name: _open(folder / name) for name in files})
    if not (shard := _SHARD_NAME.fullmatch(files[0])):
        return source
    if source.is_lone_shard:
        raise FormatError(f"{folder} has no index, and only {len(files)} of {int(shard[2])} shards")
    return source._replace(index_name=f"{shard[1]}.safetensors{INDEX_SUFFIX}")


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
