"""The verb that opens a checkpoint."""

import os
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from floatx._interop.arrays import as_array, empty_model, exposed
from floatx._interop.devices import device_of, moved
from floatx._qarray.qarray import QArray, values_of, wrap

from .contents import Contents, read_contents
from .files.stored import Tensor


class Checkpoint(Mapping[str, Tensor]):
    """What `load` returns: tensors by name, each built when it is asked for."""

    __module__ = "floatx"

    _model: Any = None
    _device = "cpu"

    def __init__(self, contents: Contents, like: Any = None) -> None:
        self._contents, self._model = contents, empty_model(like)
        self._device = "cpu" if like is None else device_of(as_array(like, "like"))
        for file in contents.files if self._model is not None and self._device == "cpu" else ():
            file.copy_on_write()

    @cached_property
    def metadata(self) -> dict[str, Any]:
        """The strings of a safetensors header, or a GGUF file's values, with lists for arrays."""
        if self._contents.is_gguf:
            return {key: field.value() for key, field in self._contents.metadata.items()}
        return dict(self._contents.metadata)

    def __getitem__(self, name: str) -> Tensor:
        tensor = self._contents.entries[name].build()
        if self._model is None and self._device == "cpu":
            return tensor
        if isinstance(tensor, QArray):
            return wrap(values_of(tensor).in_kind(self._model)).to(self._device)
        return exposed(self._model, moved(tensor, self._device, self._model is not None))

    def __contains__(self, name: object) -> bool:
        return name in self._contents.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._contents.entries)

    def __len__(self) -> int:
        return len(self._contents.entries)

    def __repr__(self) -> str:
        source, files = self._contents.source, self._contents.files
        path = source.folder if source.whole_folder else files[0].path
        return f"<checkpoint {str(path)!r} of {len(self)} tensors>"


def load(
    path: str | os.PathLike[str],
    *,
    raw: bool = False,
    allow_unscaled: bool = False,
    like: Any = None,
) -> Checkpoint:
    """Opens a checkpoint as a read-only mapping from names to tensors, with `.metadata`.

    Only headers are read. A quantised weight comes as one QArray, under the name that it has in
    the dense model, and any other tensor as a NumPy array. Both are views of the mapped file,
    which must not be truncated while they are in use: that ends the process with SIGBUS.

    Args:
        path: A safetensors or GGUF file, a Hugging Face folder, or the id of a model on the Hub.
        raw: Give the tensors as stored, with scales apart from codes.
        allow_unscaled: Take 1 for the scale of an FP8 weight that ought to have one and has not.
        like: An array. If it is PyTorch's, so are the arrays and the QArrays' results. They can
            then be written to, which changes this process's copy and never the file. If it is on
            a GPU, a tensor is copied there each time that it is asked for.
    """
    return Checkpoint(read_contents(path, raw=raw, allow_unscaled=allow_unscaled), like)
