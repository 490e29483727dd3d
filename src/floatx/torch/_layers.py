"""Stand-ins for PyTorch's layers. They are its subclasses, as that is how adapters know them."""

from typing import Any

import torch
from torch import Tensor, nn

from floatx._ops.embedding_bag.bags import check_mode, check_padding
from floatx._ops.linear.product import allows_int8
from floatx._qarray.qarray import QArray

from . import _operators
from ._packed import Packed
from ._parts import as_tensor
from ._weight import Weight, read_only


class _Layer(nn.Module):
    def __init__(self, weight: QArray | Packed, dtype: torch.dtype | None) -> None:
        nn.Module.__init__(self)  # and not the dense layer's, which would allocate
        if not isinstance(weight, QArray | Packed):
            raise TypeError(f"weight must be a QArray, not {type(weight).__name__}")
        if len(weight.shape) != 2:
            raise ValueError(f"weight must be a matrix, not of shape {weight.shape}")
        dtype = dtype or torch.get_default_dtype()
        self.packed = weight if isinstance(weight, Packed) else Packed(weight, dtype)

    @property
    def qarray(self) -> QArray:
        """The weights, as a view of the layer's buffers."""
        return self.packed.qarray()

    @property
    def weight(self) -> Tensor:
        """A read-only tensor that is decoded whenever its values are used."""
        # A compiler drops the decoding if only the dtype is asked for.
        return self.packed.decoded() if torch.compiler.is_compiling() else Weight(self.packed)

    def __setattr__(self, name: str, value: Any) -> None:
        """`a.weight = b.weight` ties two packed layers, as it does dense ones."""
        if name == "weight":
            if not isinstance(value, Weight) or value.shape != self.packed.shape:
                raise read_only()
            name, value = "packed", value.packed
        super().__setattr__(name, value)

    def reset_parameters(self) -> None:
        raise read_only()


class Linear(_Layer, nn.Linear):
    """`torch.nn.Linear` on frozen, packed weights. The result has the dtype of the input.

    Args:
        weight: A QArray of shape `[outputs, inputs]`, whose memory the layer shares if it can.
        bias: Of shape `[outputs]`. It becomes a parameter, unless it is one.
        activations: As in `floatx.linear`.
        dtype: The one that `weight` shows. By default the bias's, or else PyTorch's default.
    """

    __module__ = "floatx.torch"

    def __init__(
        self,
        weight: QArray,
        bias: Any = None,
        *,
        activations: str = "float32",
        dtype: torch.dtype | None = None,
    ) -> None:
        if not (bias is None or hasattr(bias, "dtype")):
            raise TypeError(f"bias must be a tensor, an array or None, not {type(bias).__name__}")
        if not (bias is None or isinstance(bias, nn.Parameter)):
            bias = nn.Parameter(as_tensor(bias).to(dtype))
        super().__init__(weight, dtype or (None if bias is None else bias.dtype))
        self.out_features, self.in_features = weight.shape
        if bias is not None and bias.shape != (self.out_features,):
            raise ValueError(f"bias has shape {tuple(bias.shape)}, not {(self.out_features,)}")
        allows_int8(activations)
        self.activations = activations
        self.register_parameter("bias", bias)

    def forward(self, input: Tensor) -> Tensor:
        # Not as attributes, each of which would take a microsecond to find.
        return self._modules["packed"].multiply(input, self._parameters["bias"], self.activations)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, activations={self.activations!r}"


class _Table(_Layer):
    max_norm, norm_type, scale_grad_by_freq, sparse = None, 2.0, False, False

    def __init__(self, weight: QArray, padding_idx: int | None, dtype: torch.dtype | None) -> None:
        super().__init__(weight, dtype)
        self.num_embeddings, self.embedding_dim = weight.shape
        padding = check_padding(padding_idx, self.num_embeddings)
        self.padding_idx = None if padding_idx is None else padding


class Embedding(_Table, nn.Embedding):
    """`torch.nn.Embedding` on a frozen, packed table.

    Args:
        weight: A QArray of shape `[rows, width]`, whose memory the layer shares if it can.
        padding_idx: As in PyTorch, where it changes only gradients, such as an adapter's.
        dtype: The result's, until the layer is cast. By default PyTorch's default.
    """

    __module__ = "floatx.torch"

    def __init__(
        self, weight: QArray, *, padding_idx: int | None = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__(weight, padding_idx, dtype)

    def forward(self, input: Tensor) -> Tensor:
        return self.packed.rows(input)


class EmbeddingBag(_Table, nn.EmbeddingBag):
    """`torch.nn.EmbeddingBag` on a frozen, packed table.

    Args:
        weight: A QArray of shape `[rows, width]`, whose memory the layer shares if it can.
        mode: As in PyTorch; likewise `include_last_offset` and `padding_idx`.
        dtype: The result's, until the layer is cast. By default PyTorch's default.
    """

    __module__ = "floatx.torch"

    def __init__(
        self,
        weight: QArray,
        *,
        mode: str = "mean",
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(weight, padding_idx, dtype)
        self.mode, self.include_last_offset = check_mode(mode), include_last_offset

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        packed, weights, padding = self.packed, per_sample_weights, self.padding_idx
        has_last = self.include_last_offset and offsets is not None
        if weights is not None and weights.requires_grad and torch.is_grad_enabled():
            # The gradient needs the rows themselves, so PyTorch may as well pool them.
            places = torch.arange(input.numel(), device=input.device, dtype=input.dtype)
            return nn.functional.embedding_bag(
                places.view(input.shape),
                packed.rows(input.reshape(-1)),
                offsets,
                mode=self.mode,
                per_sample_weights=weights if padding is None else weights * (input != padding),
                include_last_offset=has_last,
            )
        pooled = _operators.embedding_bag(
            input, packed.parts(), packed.text, offsets, weights, self.mode, padding, has_last
        )
        return pooled.to(packed.like.dtype)


class ScaledEmbedding(Embedding):
    """For transformers' `ScaledWordEmbedding` classes, such as Gemma's."""

    def forward(self, input_ids: Tensor) -> Tensor:
        rows, scale = self.packed.rows(input_ids), self.embed_scale
        return rows * (scale.to(rows.dtype) if isinstance(scale, Tensor) else scale)
