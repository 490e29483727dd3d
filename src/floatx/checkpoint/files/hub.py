"""Fetches a model from the Hugging Face Hub."""

import errno
import os
import re
from pathlib import Path

from .side_files import OTHER_COPIES

_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(.+))?", re.ASCII)


def download(given: str | os.PathLike[str], only: list[str] | None = None) -> Path:
    """The model's folder in the cache, with all its files or `only` those that match. A mistyped
    path that names a file is not sent to the Hub."""
    model = _ID.fullmatch(given) if isinstance(given, str) else None
    if isinstance(given, str) and re.fullmatch(r"\w[\w-]*", given):
        hint = f"{os.strerror(errno.ENOENT)}; a model on the Hub is named OWNER/{given}"
        raise FileNotFoundError(errno.ENOENT, hint, given)
    if not model or model[1].endswith((".safetensors", ".gguf")):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(given))
    try:
        from huggingface_hub import snapshot_download
    except ImportError:
        raise FileNotFoundError(
            f"there is no path {given}; if it is a model on the Hub, install floatx[hub]"
        ) from None
    patterns = {"allow_patterns": only} if only else {"ignore_patterns": list(OTHER_COPIES)}
    try:
        return Path(snapshot_download(model[1], revision=model[2], **patterns))
    except Exception as error:  # the client's errors come from several libraries
        raise OSError(
            f"there is no path {given}, and the Hub did not supply it: {error}"
        ) from error


def all_files(given: str) -> list[str]:
    """Of a model whose download brought no weights. Offline, that gives whatever the cache has."""
    from huggingface_hub import list_repo_files

    model, _, revision = given.partition("@")
    try:
        return list_repo_files(model, revision=revision or None)
    except Exception as error:
        raise OSError(
            f"the cache has no weights of {given}; "
            f"try again when the Hub can be reached, which it cannot now: {error}"
        ) from error
