"""Packed weights for transformers' modules of stacked experts.

Such a module stays, with its gating and its biases. Its weights become child modules of the same
names, and it gets another `forward`. Gate and up stay apart if a checkpoint has them so, and so do
single experts, as joining them would be a copy.
"""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from floatx._qarray.qarray import QArray

from ._packed import Packed
from ._products import by_expert

FUSED, HALVES = "gate_up_proj", ("gate_proj", "up_proj")
ROLES = (FUSED, "up_proj", "down_proj")

Matrices = QArray | Sequence[QArray]


def is_experts(module: nn.Module) -> bool:
    """Whether transformers' `use_experts_implementation` has told how it computes."""
    return hasattr(module, "_apply_gate") and hasattr(module, "is_transposed")


class Projection(nn.Module):
    """One matrix for each expert: `packed` is a stack of them, or a list."""

    def __init__(
        self, matrices: Matrices, transposed: bool, activations: str, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.transposed, self.activations = transposed, activations
        if isinstance(matrices, QArray):
            self.packed = Packed(matrices, dtype)
        else:
            self.packed = nn.ModuleList(Packed(q, dtype) for q in matrices)

    def forward(self, x: Tensor, experts: Tensor) -> Tensor:
        """From `[tokens, inputs]` or `[tokens, n, inputs]` to `[tokens, n, outputs]`."""
        if isinstance(self.packed, Packed):
            return self.packed.multiply(x, None, self.activations, experts, self.transposed)
        return by_expert(
            x,
            experts,
            self.packed[0].shape[0],
            lambda expert, rows: self.packed[expert].multiply(rows, None, self.activations),
        )


def pack(module: nn.Module, role: str, projections: Mapping[str, Projection]) -> None:
    """Puts `projections`, which is `role` or its halves, in the place of that parameter."""
    delattr(module, role)
    for name, projection in projections.items():
        module.add_module(name, projection.train(module.training))
    module.forward = partial(_forward, module)


def _forward(
    module: nn.Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    if module.has_gate:
        both = _project(module, FUSED, hidden_states, top_k_index)
        inner = module._apply_gate(both.flatten(0, 1)).unflatten(0, top_k_index.shape)
    else:
        inner = module.act_fn(_project(module, "up_proj", hidden_states, top_k_index))
    out = _project(module, "down_proj", inner, top_k_index)
    if module.has_post_expert_norm:
        normed = module._apply_post_expert_norm(out.flatten(0, 1), top_k_index.flatten())
        out = normed.view_as(out)
    return (out * top_k_weights.unsqueeze(-1)).sum(-2).to(hidden_states.dtype)


def _project(module: nn.Module, role: str, x: Tensor, experts: Tensor) -> Tensor:
    weights = getattr(module, role, None)
    if weights is None:
        out = torch.cat([getattr(module, half)(x, experts) for half in HALVES], -1)
    elif isinstance(weights, Projection):
        out = weights(x, experts)
    else:
        dense = weights if module.is_transposed else weights.mT
        out = by_expert(x, experts, dense.shape[-1], lambda expert, rows: rows @ dense[expert])
    return out + getattr(module, f"{role}_bias")[experts] if module.has_bias else out
