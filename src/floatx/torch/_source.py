"""A checkpoint of either kind as transformers would have it: configs, and tensors by name."""

import json
import os
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from floatx._base.arrays import Array
from floatx._base.errors import FormatError
from floatx._qarray.qarray import QArray, values_of, wrap
from floatx.checkpoint.contents import Contents, read_contents
from floatx.checkpoint.files.config import CONFIG, converted
from floatx.checkpoint.files.stored import Entry, read_json
from floatx.checkpoint.models import Amendments, as_folder
from floatx.checkpoint.models.gguf_model import GENERATION
from floatx.checkpoint.views import Lazy, Transposed, bands

from ._parts import as_tensor


class Source(NamedTuple):
    place: str
    config: dict[str, Any]
    generation: dict[str, Any] | None
    tensors: dict[str, Tensor | QArray]
    """Views of the files, but for the few whose rows had to be reordered."""
    is_gguf: bool
    is_upright: bool
    """Whether quantised matrices are known to be `[outputs, inputs]`, even those of a Conv1D."""


def read_source(path: str | os.PathLike[str]) -> Source:
    contents = read_contents(path, as_model=True)
    for file in contents.files:
        file.copy_on_write()
    if contents.is_gguf:
        return _from_gguf(contents)
    folder, entries = contents.source.folder, contents.entries
    if contents.config is None:
        raise FormatError(f"{folder} has no {CONFIG}, so it is no model of transformers")
    if any(name.endswith(".packed.description") for name in entries):
        raise FormatError(
            f"{folder} holds the state dict of packed layers, which only load_state_dict takes; "
            "to save for load_model, call quantize_ on the whole model and not on a part"
        )
    return Source(
        str(folder),
        converted(contents.config, None),
        read_json(folder / GENERATION) if (folder / GENERATION).exists() else None,
        {name: _built(entry) for name, entry in entries.items()},
        is_gguf=False,
        is_upright=any(entry.is_verbatim for entry in entries.values()),
    )


def _from_gguf(contents: Contents) -> Source:
    entries, config, files, notes = as_folder(contents, Amendments())
    for note in notes:
        warnings.warn(f"{contents.files[0].path}: {note}", stacklevel=4)
    generation = json.loads(files[GENERATION]) if GENERATION in files else None
    return Source(str(contents.files[0].path), config, generation, _undone(entries), True, True)


def _undone(entries: Mapping[str, Lazy]) -> dict[str, Tensor | QArray]:
    """Experts stay stacked, under a name without their number."""
    tensors = {}
    for name, view in entries.items():
        if isinstance(view, Entry):
            tensors[name] = _built(view)
        elif view.expert is not None:
            if view.expert == 0:
                tensors[name.replace(".experts.0.", ".experts.")] = _built(view.sources[0])
        elif len(view.shape) == 1:
            tensors[name] = as_tensor(np.asarray(next(bands(view)).values))
        elif view.change == Transposed():
            matrix = _built(view.sources[0])
            tensors[name] = matrix if isinstance(matrix, QArray) else matrix.T.contiguous()
        else:
            tensors[name] = _rows(
                _built(view.sources[0]), view.change.vector(np.arange(view.shape[0]))
            )
            view.data.file.release()
    return tensors


def _built(entry: Entry) -> Tensor | QArray:
    tensor = entry.build()
    if isinstance(tensor, QArray):
        return wrap(values_of(tensor).in_kind(torch.empty(0)))
    return as_tensor(tensor)


def _rows(matrix: Tensor | QArray, order: Array) -> Tensor | QArray:
    if isinstance(matrix, QArray):
        values = values_of(matrix)
        return wrap(values.gathered(order).in_kind(values.model))
    return matrix[torch.from_numpy(order)]
