"""Which files of a model's folder go with it, and which are other copies of its weights."""

from fnmatch import fnmatchcase
from pathlib import Path

INDEX_SUFFIX = ".index.json"

_OTHER_FORMATS = ("bin", "ckpt", "gguf", "h5", "msgpack", "onnx", "onnx_data", "pt", "pth")
_OTHER_FOLDERS = ("original", "metal", "onnx", "openvino", "coreml", "checkpoint-*")
OTHER_COPIES = (
    *(f"*.{suffix}" for suffix in _OTHER_FORMATS),
    *(f"{folder}/*.safetensors" for folder in _OTHER_FOLDERS),
)
"""Weights for other loaders, or from the course of training. Safetensors in any other subfolder
are a part of the model, such as a sentence transformer's last layer or a speech tokenizer."""


def find(folder: Path, read: set[str]) -> tuple[list[str], list[str]]:
    """Of the files that are not `read`, the names of those to copy and of those to leave.
    Hidden ones belong to other tools."""
    copied: list[str] = []
    left_out: list[str] = []

    def visit(subfolder: Path) -> None:
        for path in sorted(subfolder.iterdir()):
            name = path.relative_to(folder).as_posix()
            if name in read or path.name.startswith("."):
                continue
            if path.is_dir() and not path.is_symlink():
                visit(path)
            else:
                is_special = path.exists() and not path.is_file()
                (left_out if is_special or _is_other_copy(name) else copied).append(name)

    visit(folder)
    return copied, left_out


def _is_other_copy(name: str) -> bool:
    name = name.lower().removesuffix(INDEX_SUFFIX)
    is_beside_ours = "/" not in name and name.endswith(".safetensors")
    return is_beside_ours or any(fnmatchcase(name, pattern) for pattern in OTHER_COPIES)
