"""A recommender's tables as one layer, and its operator."""

import json
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from floatx._ops.embedding_bag import tables as verb
from floatx._ops.embedding_bag.bags import check_mode
from floatx._qarray.qarray import QArray

from ._packed import Packed, is_watched
from ._parts import as_tensor, assembled, fields_of, shape_of


class Tables(nn.Module):
    """`floatx.Tables` as a layer. The tables are frozen, and there is no gradient.

    Args:
        tables: QArrays or float tensors, whose memory the layer shares if it can.
        remap: As in `floatx.Tables`.
        mode: "sum", "mean" or "max".
        dtype: The result's, until the layer is cast. By default PyTorch's default.
    """

    __module__ = "floatx.torch"

    def __init__(
        self,
        tables: Sequence[Any],
        *,
        remap: Sequence[Any] | None = None,
        mode: str = "sum",
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        checked, dtype = verb.Tables(tables, remap=remap), dtype or torch.get_default_dtype()
        pairs = zip(checked._tables, checked._remap, strict=True)
        self.tables = nn.ModuleList(_Table(q, own_map, dtype) for q, own_map in pairs)
        self.description = json.dumps([[t.text, t.remap is not None] for t in self.tables])
        self.mode, self.widths = check_mode(mode), checked.widths

    def forward(
        self, indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        weights = per_sample_weights
        if getattr(weights, "requires_grad", False) and torch.is_grad_enabled():
            raise ValueError("Tables has no gradient for per_sample_weights; detach them")
        pool = _operator if is_watched(indices, None) else _pool
        pooled = pool(indices, self._parts(), self.description, offsets, weights, self.mode)
        dtype = self._modules["tables"]._modules["0"]._buffers["like"].dtype
        return pooled if dtype is torch.float32 else pooled.to(dtype)

    def extra_repr(self) -> str:
        return f"mode={self.mode!r}"

    def _parts(self) -> list[Tensor]:
        # Not by attributes, each of which would take a microsecond to find.
        tables = self._modules["tables"]._modules.values()
        return [table._buffers[name] for table in tables for name in table.every_name]


class _Table(Packed):
    def __init__(self, q: QArray, remap: Any, dtype: torch.dtype) -> None:
        super().__init__(q, dtype)
        self.register_buffer("remap", None if remap is None else as_tensor(remap))
        self.every_name = self.names if remap is None else (*self.names, "remap")

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "remap" and (value is None) != (self.remap is None):
            raise ValueError("a table cannot gain or lose its remap; build another Tables")
        super().__setattr__(name, value)


def _pool(
    indices: Tensor,
    parts: list[Tensor],
    description: str,
    offsets: Tensor,
    weights: Tensor | None,
    mode: str,
) -> Tensor:
    tables = _assembled(parts, description)
    return tables(indices, offsets, weights, mode=mode, threads=torch.get_num_threads())


# Exported programs hold its name and arguments, which therefore may not change.
_operator = torch.library.custom_op("floatx::tables", _pool, mutates_args=())


@_operator.register_fake
def _(
    indices: Tensor,
    parts: list[Tensor],
    description: str,
    offsets: Tensor,
    weights: Tensor | None,
    mode: str,
) -> Tensor:
    widths = [shape_of(text)[-1] for text, _ in json.loads(description)]
    batch = (offsets.shape[0] - 1) // len(widths)
    return indices.new_empty(batch, sum(widths), dtype=torch.float32)


class _Kept(NamedTuple):
    state: tuple[Any, ...]
    composite: list[tuple[slice, str]]
    """The parts and description of each table that has several."""
    parts: list["weakref.ref[Tensor]"]
    tables: verb.Tables


_kept: dict[int, _Kept] = {}
"""By the id of the first part. An entry goes as soon as any part does, so ids tell parts apart."""


def _state(
    parts: Sequence[Tensor], description: str, composite: list[tuple[slice, str]]
) -> tuple[Any, ...]:
    """A QArray of several parts may hold copies, and `assembled` makes another after a write."""
    qarrays = [assembled(parts[span], text) for span, text in composite]
    return description, [*map(id, parts)], [*map(Tensor.data_ptr, parts)], qarrays


def _assembled(parts: Sequence[Tensor], description: str) -> verb.Tables:
    """Each table's parts are followed by its map, if it has one."""
    kept = _kept.get(key := id(parts[0]))
    if kept and kept.state == _state(parts, description, kept.composite):
        return kept.tables
    qarrays, maps, composite, start = [], [], [], 0
    for text, has_map in json.loads(description):
        end = start + 1 + len(fields_of(text)["arrays"])
        qarrays.append(assembled(parts[start:end], text))
        maps.append(parts[end] if has_map else None)
        if end > start + 1:
            composite.append((slice(start, end), text))
        start = end + has_map
    tables = verb.Tables(qarrays, remap=maps)
    watchers = [weakref.ref(part, lambda _: _kept.pop(key, None)) for part in parts]
    _kept[key] = _Kept(_state(parts, description, composite), composite, watchers, tables)
    return tables
