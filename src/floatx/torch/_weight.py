"""What a packed layer shows as its `weight`, to the many models and libraries that look there."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ._packed import Packed

_ALIASES = (torch.ops.aten.detach.default, torch.ops.aten.alias.default)
_WRITERS = (Tensor.__setitem__, Tensor.data.__set__)
_READERS = (Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__deepcopy__)
"""They go for the memory without asking the dispatcher."""


class Weight(Tensor):
    """It has the dense weight's shape, dtype and device, and no memory. An operation that reads it
    gets a decoded copy, and one that would write to it is refused."""

    packed: Packed
    _is_param = True  # which makes it an instance of Parameter

    def __new__(cls, packed: Packed) -> "Weight":
        like = packed.like
        self = cls._make_wrapper_subclass(cls, packed.shape, dtype=like.dtype, device=like.device)
        self.packed = packed
        return self

    def __repr__(self) -> str:
        return f"Weight({self.packed.extra_repr()}, dtype={self.dtype})"

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in _WRITERS and isinstance(args[0], cls):
            raise read_only()
        if function in _READERS:
            args = (args[0].packed.decoded(), *args[1:])
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if operator in _ALIASES:
            with torch.inference_mode(args[0].is_inference()):
                return cls(args[0].packed)
        for i, formal in enumerate(operator._schema.arguments):
            given = args[i] if i < len(args) else (kwargs or {}).get(formal.name)
            if formal.is_write and any(isinstance(t, cls) for t in tree_leaves(given)):
                raise read_only()
        args, kwargs = tree_map_only(cls, lambda w: w.packed.decoded(), (args, kwargs or {}))
        return operator(*args, **kwargs)


def read_only() -> TypeError:
    return TypeError(
        "a packed weight cannot be changed; to merge an adapter or to resize embeddings, "
        "start from the dense model"
    )
