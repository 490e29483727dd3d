"""A recommender's tables as one layer, and its operator."""

import json
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from floatx._ops.embedding_bag import tables as verb
from floatx._ops.embedding_bag.bags import check_mode
from floatx._qarray.qarray import QArray

from ._packed import Packed, is_watched
from ._parts import as_tensor, assembled, fields_of, shape_of, state_of


class Tables(nn.Module):
    """`floatx.Tables` as a layer. The tables are frozen, and it passes back no gradient.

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
        pool = _operator if is_watched(indices, per_sample_weights) else _pool
        pooled = pool(
            indices, self._parts(), self.description, offsets, per_sample_weights, self.mode
        )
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
        if remap is not None:
            remap = as_tensor(remap) if hasattr(remap, "dtype") else torch.tensor(remap)
            integers = torch.int32 if remap.dtype == torch.int32 else torch.int64
            remap = remap.to(self.data.device, integers).contiguous()
        self.register_buffer("remap", remap)
        self.every_name = self.names if remap is None else (*self.names, "remap")

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        if len(self.names) > 1:  # of which a QArray may hold copies
            _kept.clear()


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


_kept: dict[int, tuple[Any, list[int], verb.Tables]] = {}
"""By the id of the first part, for as long as that lives: `_state`, its `watched`, the tables."""


def _state(parts: Sequence[Tensor], description: str, watched: list[int]) -> tuple[Any, ...]:
    """Only for the parts at the positions `watched` does a write matter."""
    return description, [*map(Tensor.data_ptr, parts)], [state_of(parts[i]) for i in watched]


def _assembled(parts: Sequence[Tensor], description: str) -> verb.Tables:
    """Each table's parts are followed by its map, if it has one."""
    kept = _kept.get(id(parts[0]))
    if kept and kept[0] == _state(parts, description, kept[1]):
        return kept[2]
    watched: list[int] = []
    qarrays, maps, start = [], [], 0
    for text, has_map in json.loads(description):
        end = start + 1 + len(fields_of(text)["arrays"])
        qarrays.append(assembled(parts[start:end], text))
        maps.append(parts[end] if has_map else None)
        watched += range(start + 1, end)
        start = end + has_map
    tables = verb.Tables(qarrays, remap=maps)
    if not kept:
        weakref.finalize(parts[0], _kept.pop, id(parts[0]), None)
    _kept[id(parts[0])] = _state(parts, description, watched), watched, tables
    return tables
