"""A model's matrices, each read from its file when it is needed."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from floatx._base.arrays import Array
from floatx._ops.decode import dequantize
from floatx.checkpoint.convert.encoded import largest_magnitude
from floatx.checkpoint.models import Outline
from floatx.checkpoint.models.tensors import places
from floatx.checkpoint.views import Lazy, Regrouped, Transposed, View, bands, release


class Matrix(NamedTuple):
    name: str
    """Its tensor's, in GGUF."""
    expert: int = 0

    @property
    def kind(self) -> str:
        """Such as "ffn_down"."""
        return self.name.split(".")[-2]

    def __str__(self) -> str:
        return f"{self.name}.{self.expert}"


EMBEDDINGS, OUTPUT = Matrix("token_embd.weight"), Matrix("output.weight")
_KEPT_VALUES = 150_000_000


class Weights:
    """They come as float32, with their rows in transformers' order."""

    def __init__(self, outline: Outline) -> None:
        self.tensors = outline.tensors
        self.places = {p.name: p for p in places(outline.model) if p.name in self.tensors}
        self.head = OUTPUT if OUTPUT.name in self.tensors else EMBEDDINGS
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self._room, self._kept = 0, dict[Matrix, Tensor]()

    @contextmanager
    def keeping_some(self) -> Iterator[None]:
        """For a run that reads each matrix many times, and changes none."""
        self._room = _KEPT_VALUES
        try:
            yield
        finally:
            self._room, self._kept = 0, {}

    def matrix(self, matrix: Matrix) -> Tensor:
        if (values := self._kept.get(matrix)) is None:
            values = self._read(matrix)
            if values.numel() <= self._room:
                self._room, self._kept[matrix] = self._room - values.numel(), values
        return values

    def vector(self, name: str) -> Tensor:
        values = np.array(next(bands(self.tensors[name])).values)
        return torch.from_numpy(self.places[name].change.inverse().vector(values))

    def require_finite(self) -> None:
        for tensor in self.tensors.values():
            largest_magnitude(tensor)
            release(tensor)

    def n_experts(self, matrix: Matrix) -> int:
        return math.prod(self.tensors[matrix.name].shape[:-2])

    def gguf_order(self, matrix: Matrix) -> Array | None:
        """Which row each of GGUF's is, if it reorders them."""
        place = self.places[matrix.name]
        is_reordered = isinstance(place.change, Regrouped)
        return place.change.vector(np.arange(place.shape[-2])) if is_reordered else None

    def _read(self, matrix: Matrix) -> Tensor:
        tensor = _one(self.tensors[matrix.name], matrix.expert)
        if isinstance(tensor, View) and tensor.change == Transposed():
            return self._decoded(tensor.sources[0]).T
        values, order = self._decoded(tensor), self.gguf_order(matrix)
        return values if order is None else values[np.argsort(order)]

    def _decoded(self, tensor: Lazy) -> Tensor:
        values = np.empty(tensor.shape, np.float32)
        for _, first, band in bands(tensor):
            dequantize(band, out=values[first : first + len(band)], threads=1)
        release(tensor)
        return torch.from_numpy(values).to(self.device)


def _one(tensor: Lazy, expert: int) -> Lazy:
    if len(tensor.shape) == 2:
        return tensor
    view = tensor if isinstance(tensor, View) else View(tensor.name, tensor.shape, (tensor,))
    if len(view.sources[0].shape) == 2:
        return replace(view, shape=view.shape[1:], sources=(view.sources[expert],))
    return replace(view, shape=view.shape[1:], expert=expert)
