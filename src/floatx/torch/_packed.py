"""The module that holds a QArray as buffers. Tied layers share one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from floatx._qarray.qarray import QArray

from . import _operators
from ._parts import assembled, forget, taken_apart
from ._products import dtype_name, product


class Packed(nn.Module):
    """Its buffers are the QArray's parts, and a `description` without which a state dict could be
    taken for that of another format of the same size."""

    like: Tensor

    def __init__(self, q: QArray, dtype: torch.dtype) -> None:
        super().__init__()
        parts, self.text = taken_apart(q)
        self.format, self.shape, self.names = q.format, q.shape, tuple(parts)
        dtype_name(dtype, "dtype")
        for name, part in parts.items():
            self.register_buffer(name, part)
        self.register_buffer(
            "description", self.data.new_tensor(list(self.text.encode()), dtype=torch.uint8)
        )
        # It follows the model's casts, and so tells which dtype dense weights would have.
        self.register_buffer("like", self.data.new_empty(0, dtype=dtype), persistent=False)

    def parts(self) -> list[Tensor]:
        return [self._buffers[name] for name in self.names]

    def qarray(self) -> QArray:
        return assembled(self.parts(), self.text)

    def rows(self, indices: Tensor) -> Tensor:
        return _operators.embedding(indices, self.parts(), self.text, self.like.dtype)

    def decoded(self) -> Tensor:
        return self.rows(torch.arange(self.shape[0], device=self.like.device))

    def multiply(
        self,
        x: Tensor,
        bias: Tensor | None,
        activations: str,
        experts: Tensor | None = None,
        transposed: bool = False,
    ) -> Tensor:
        if is_watched(x, bias):
            parts = self.parts()
            return _operators.linear(x, parts, self.text, bias, experts, transposed, activations)
        return product(x, self.qarray(), bias, experts, transposed, activations)

    def extra_repr(self) -> str:
        return f"{self.format}, shape={self.shape}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Packed":
        def keeping_bits(tensor: Tensor) -> Tensor:
            """`Module.type` casts integers too."""
            changed = fn(tensor)
            is_kept = tensor.is_floating_point() or changed.dtype == tensor.dtype
            return changed if is_kept else tensor.to(changed.device)

        return super()._apply(keeping_bits, recurse)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        if misfit := self._misfit(state_dict, prefix):
            rest[-1].append(misfit)
            return
        super()._load_from_state_dict(state_dict, prefix, *rest)
        self.like = self.data.new_empty(0, dtype=self.like.dtype)  # `assign` may change the device
        forget(self.data)

    def _misfit(self, state_dict: dict[str, Any], prefix: str) -> str | None:
        """The buffers mean something only together, and only bit for bit."""
        held = {prefix + k: v for k, v in self._buffers.items() if k != "like"}
        own = {key: buffer for key, buffer in held.items() if buffer is not None}
        if own.keys().isdisjoint(state_dict):
            return None
        if extra := (held.keys() - own.keys()) & state_dict.keys():
            return f"{min(extra)} has no place in this layer, and packed weights are loaded whole"
        for key, buffer in sorted(own.items(), key=lambda item: item[1] is not self.description):
            if (given := state_dict.get(key)) is None:
                return f"{key} is missing, and packed weights are loaded whole"
            if given.dtype != buffer.dtype:
                return f"{key} is {given.dtype}, not {buffer.dtype}: packed weights cannot be cast"
            if buffer is self.description and (text := bytes(given.tolist())) != self.text.encode():
                return f"{prefix}data is {text.decode(errors='replace')}, not {self.text}"
        return None


def is_watched(x: Tensor, bias: Tensor | None) -> bool:
    """Whether autograd or a tracer must see the call. If not, it is spared the dispatcher, which
    takes longer than a small layer's product."""
    if torch.compiler.is_compiling() or type(x) is not Tensor or x.is_meta:
        return True
    if forward_ad._current_level >= 0:
        raise NotImplementedError("packed layers have no forward-mode derivative")
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        return True
    return bool(_n_dispatch_modes() or _is_transforming() or _is_tracing())


_n_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_transforming = torch._C._are_functorch_transforms_active
_is_tracing = torch._C._is_tracing
