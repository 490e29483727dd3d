"""Importance for a language model's matrices where none was measured, from its weights alone.

Most of a layer's error comes from the few columns that meet huge activations. Those leave traces:
such a channel of the residual stream is large in the embeddings and damped by the MLP's norm, and
such a hidden channel has large rows in the matrices that feed it. A column that is wrongly thought
important costs little. The form of each estimate was chosen on SmolLM2-135M.

All sums are NumPy's own, in a fixed order, so that every machine writes the same bytes.
"""

import math
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from floatx._base.arrays import Array
from floatx._base.dtypes import FLOATS
from floatx._ops.decode import dequantize, get_rows
from floatx.checkpoint.files.imatrix import Imatrix, Importance
from floatx.checkpoint.files.stored import Stored
from floatx.checkpoint.models import GgufModel
from floatx.checkpoint.views import Lazy, View, bands, release

_FLOOR = 0.01
"""Of the median. What is divided by gets this added, and so does what could be zero."""
_SAMPLED_ROWS = 1024
_RESIDENT_VALUES = 1 << 24

_LAYER = re.compile(r"(blk\.\d+\.)(\w+?)(_exps|_shexp|)\.weight")
_NORM_OF = dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_qkv"), "attn_norm")
_NORM_OF |= dict.fromkeys(("ffn_gate", "ffn_up"), "ffn_norm")


class Estimate(ABC):
    @property
    @abstractmethod
    def reads(self) -> list[Stored]: ...

    @abstractmethod
    def compute(self) -> Array:
        """A row for each expert, or one for all."""


@dataclass(frozen=True)
class Even(Estimate):
    """Unlike no importance, this makes every type search for its scales."""

    width: int

    @property
    def reads(self) -> list[Stored]:
        return []

    def compute(self) -> Array:
        return np.ones((1, self.width), np.float32)


@dataclass(frozen=True)
class Embeddings:
    """One is shared by all of a model's estimates."""

    matrix: Lazy

    @cached_property
    def channels(self) -> Array:
        """How large each is, from rows spread evenly over the vocabulary."""
        stored = self.matrix.sources[0] if isinstance(self.matrix, View) else self.matrix
        n_rows, sums = self.matrix.shape[0], np.zeros(self.matrix.shape[1])
        rows, table = np.arange(0, n_rows, -(-n_rows // _SAMPLED_ROWS)), stored.qarray()
        for some in np.array_split(rows, -(-len(rows) // 64)):
            sums += np.square(get_rows(table, some, threads=1), dtype=np.float64).sum(0)
            release(stored)
        return 1 + _relative(sums)


@dataclass(frozen=True)
class Norm:
    weight: Lazy
    bias: Lazy | None

    @property
    def parts(self) -> list[Stored]:
        return self.weight.parts + (self.bias.parts if self.bias else [])

    def output(self, channels: Array) -> Array:
        """Its mean squares, from those of its input."""
        squares = _squares(self.weight) * channels / channels.mean()
        return squares + (_squares(self.bias) if self.bias else 0)


@dataclass(frozen=True)
class AfterNorm(Estimate):
    norm: Norm
    embeddings: Embeddings
    mlp_norm: Norm | None
    """Of the same layer, or for the output layer of the last."""
    measured: Importance | None
    """What leaves `mlp_norm`."""

    @property
    def reads(self) -> list[Stored]:
        parts = self.norm.parts + self.embeddings.matrix.parts
        parts += self.mlp_norm.parts if self.mlp_norm else []
        return parts + ([self.measured.sums] if self.measured else [])

    def compute(self) -> Array:
        width = self.norm.weight.shape[0]
        measured = self.measured
        channels = _relative(measured.of(0, width)) if measured else self.embeddings.channels
        if self.mlp_norm:
            channels = channels / _relative(self.mlp_norm.output(np.ones(width)))
        return _relative(self.norm.output(channels)).astype(np.float32)[None]


@dataclass(frozen=True)
class Hidden(Estimate):
    """The product of the mean squares of the MLP's gate and its up projection."""

    feeds: tuple[Lazy, ...]
    embeddings: Embeddings
    width: int

    @property
    def reads(self) -> list[Stored]:
        return [part for matrix in (*self.feeds, self.embeddings.matrix) for part in matrix.parts]

    def compute(self) -> Array:
        n_experts = math.prod(self.feeds[0].shape[:-2])
        factors = [self._outputs(feed).reshape(n_experts, -1, self.width) for feed in self.feeds]
        products = np.concatenate(factors, axis=1).prod(1)  # Phi-3 has both in one matrix
        return np.array([_relative(product) for product in products], np.float32)

    def _outputs(self, matrix: Lazy) -> Array:
        inputs, sums, n_read = self.embeddings.channels.astype(np.float32), [], 0
        for band in bands(matrix):
            values = dequantize(band.values, out=np.empty(band.values.shape, "f4"), threads=1)
            values *= values
            values *= inputs
            sums.append(values.sum(1))
            if (n_read := n_read + values.size) >= _RESIDENT_VALUES:
                n_read = 0
                release(matrix)
        return np.concatenate(sums, dtype=np.float64)


class Estimator:
    """It has nothing to say of a model that lacks the usual names, such as one for images."""

    def __init__(self, model: GgufModel, imatrix: Imatrix | None) -> None:
        self._entries, self._measured = model.entries, imatrix.weights if imatrix else {}
        table = model.entries.get("token_embd.weight")
        self._width = table.shape[1] if table and len(table.shape) == 2 and _is_real(table) else 0
        norms = [n for n in model.entries if re.fullmatch(r"blk\.\d+\.attn_norm\.weight", n)]
        self._embeddings = Embeddings(table) if table and self._width and norms else None
        self._last = max(norms, key=lambda n: (len(n), n), default="").partition("attn_")[0]

    def of(self, entry: Lazy) -> Estimate | None:
        if not self._embeddings:
            return None
        head = "output.weight" if "output.weight" in self._entries else "token_embd.weight"
        named, width = _LAYER.fullmatch(entry.name), entry.shape[-1]
        layer, kind, suffix = named.groups() if named else (self._last, "", "")
        name = "output_norm" if entry.name == head else layer + _NORM_OF.get(kind, "")
        if width == self._width and (norm := self._norm(name)):
            mlp_norm = self._norm(layer + "ffn_norm")
            measured = self._mlp_input(layer) if mlp_norm else None
            return AfterNorm(norm, self._embeddings, mlp_norm, measured)
        if kind == "ffn_down":
            feeds = (self._entries.get(f"{layer}ffn_{k}{suffix}.weight") for k in ("gate", "up"))
            shapes = [(*entry.shape[:-2], n * width, self._width) for n in (1, 2)]
            if fitting := tuple(f for f in feeds if f and f.shape in shapes and _is_real(f)):
                return Hidden(fitting, self._embeddings, width)
        return Even(width)

    def _norm(self, name: str) -> Norm | None:
        weight, bias = (
            vector if vector and vector.shape == (self._width,) and _is_real(vector) else None
            for vector in (self._entries.get(f"{name}.{part}") for part in ("weight", "bias"))
        )
        return Norm(weight, bias) if weight else None

    def _mlp_input(self, layer: str) -> Importance | None:
        for name in (f"{layer}ffn_gate_inp.weight", f"{layer}ffn_up.weight"):
            if name in self._entries and (measured := self._measured.get(name)):
                measured.check((1, self._width))
                return measured
        return None


def _is_real(tensor: Lazy) -> bool:
    return (tensor.is_quantised or tensor.format in FLOATS) and 0 not in tensor.shape


def _squares(vector: Lazy) -> Array:
    return np.square(np.asarray(next(bands(vector)).values), dtype=np.float64)


def _relative(squares: Array) -> Array:
    """Positive, and about 1 at the median. A value that is not finite says nothing; it is refused
    where its own tensor is encoded."""
    median = np.sort(squares)[len(squares) // 2]
    if not (np.isfinite(squares).all() and median > 0):
        return np.ones(len(squares))
    return np.minimum(squares / np.float64(median), 1e12) + _FLOOR
