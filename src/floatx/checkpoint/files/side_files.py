"""Which files of a model's folder go with it, and which are other copies of its weights."""

import re
from fnmatch import fnmatchcase
from pathlib import Path

INDEX_SUFFIX = ".index.json"
INDEX_ENDING = re.compile(r"\.index(\.\w+)?\.json$")
"""That of any index. diffusers puts the name of a variant, such as fp16, within it."""
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
WORK = ".floatx-partial"
"""The folder in which a conversion's files grow."""
JOB = "job.json"
"""Within that, for as long as the conversion is unfinished."""

PICKLES = ("bin", "ckpt", "pt", "pth")
_OTHER_FORMATS = (
    *PICKLES,
    *("gguf", "ggml", "llamafile", "h5", "keras", "tflite", "msgpack", "ot", "nemo", "pdparams"),
    *("onnx", "onnx_data", "onnx.data", "mlmodel", "mlmodelc/*", "mlpackage/*"),
)
_OTHER_FOLDERS = ("original", "metal", "onnx", "openvino", "coreml", "checkpoint-*")
OTHER_COPIES = (
    *(f"*.{suffix}" for suffix in _OTHER_FORMATS),
    *(f"{folder}/*.safetensors" for folder in _OTHER_FOLDERS),
)
"""Weights for other loaders, or from the course of training. Safetensors in any other subfolder
are a part of the model, such as a sentence transformer's last layer or a speech tokenizer."""

_THE_SYSTEMS = (
    *("lost+found", ".Trash-*", "System Volume Information", "$RECYCLE.BIN", "Thumbs.db"),
    *("desktop.ini", ".DS_Store", "._*", ".Trashes", ".fseventsd", ".Spotlight-V100"),
)


def is_the_systems(name: str) -> bool:
    """Whether a file system or a file manager puts this in folders unasked."""
    return any(fnmatchcase(name, pattern) for pattern in _THE_SYSTEMS)


def find(folder: Path, read: set[str]) -> tuple[list[str], list[str]]:
    """Of the files and subfolders that are not `read`, the names of the files to copy and of those
    to leave. Hidden ones belong to other tools."""
    copied: list[str] = []
    left_out: list[str] = []

    def visit(subfolder: Path) -> None:
        for path in sorted(subfolder.iterdir()):
            name = path.relative_to(folder).as_posix()
            if name in read or path.name.startswith(".") or is_the_systems(path.name):
                continue
            if path.is_dir() and not path.is_symlink():
                visit(path)
            else:
                (copied if _belongs(path, name) else left_out).append(name)

    visit(folder)
    return copied, left_out


def _belongs(path: Path, name: str) -> bool:
    if path.exists() and not path.is_file():
        return False
    if path.name == ADAPTER_CONFIG:  # loaders that see it insist on the adapter's weights
        weights = path.with_name(ADAPTER_WEIGHTS)
        return weights.exists() and _belongs(weights, name.removesuffix(path.name) + weights.name)
    name = INDEX_ENDING.sub("", name.lower())
    is_beside_ours = "/" not in name and name.endswith(".safetensors") and name != ADAPTER_WEIGHTS
    return not is_beside_ours and not any(fnmatchcase(name, pattern) for pattern in OTHER_COPIES)
