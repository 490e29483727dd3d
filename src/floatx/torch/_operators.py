"""The operators that autograd, `torch.compile` and `torch.export` see.

Exported programs hold their names and arguments, which therefore may not change. Each takes its
weights as `taken_apart` gives them.
"""

from typing import Any

import torch
from torch import Tensor

from floatx._ops.decode import get_rows
from floatx._ops.embedding_bag.verb import embedding_bag as pool

from ._parts import assembled, shape_of
from ._products import dtype_name, product


@torch.library.custom_op("floatx::linear", mutates_args=())
def linear(
    x: Tensor,
    parts: list[Tensor],
    description: str,
    bias: Tensor | None,
    experts: Tensor | None,
    transposed: bool,
    activations: str,
) -> Tensor:
    return product(x, assembled(parts, description), bias, experts, transposed, activations)


@linear.register_fake
def _(
    x: Tensor,
    parts: list[Tensor],
    description: str,
    bias: Tensor | None,
    experts: Tensor | None,
    transposed: bool,
    activations: str,
) -> Tensor:
    n_outputs, n_inputs = shape_of(description)[-2:][:: -1 if transposed else 1]
    if x.shape[-1] != n_inputs:
        raise ValueError(f"x has shape {tuple(x.shape)}, but the weights need [..., {n_inputs}]")
    return x.new_empty(*(x.shape[:-1] if experts is None else experts.shape), n_outputs)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    """Neither `x` nor anything dense."""
    x, parts, ctx.description, bias, experts, ctx.transposed, _ = inputs
    ctx.is_shared = x.ndim < output.ndim
    ctx.bias = None if bias is None else (bias.shape, bias.dtype)
    ctx.save_for_backward(experts, *parts)


def _gradients(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    """Rounding `x` to int8 counts as no change."""
    experts, *parts = ctx.saved_tensors
    for_x = for_bias = None
    if ctx.needs_input_grad[0]:
        for_x = linear(grad, parts, ctx.description, None, experts, not ctx.transposed, "float32")
        for_x = for_x.sum(-2) if ctx.is_shared else for_x
    if ctx.bias and ctx.needs_input_grad[3]:
        (shape, dtype), rows = ctx.bias, grad.reshape(-1, grad.shape[-1]).float()
        if experts is None:
            for_bias = rows.sum(0).to(dtype)
        else:
            for_bias = rows.new_zeros(shape).index_add(0, experts.reshape(-1), rows).to(dtype)
    return for_x, [None] * len(parts), None, for_bias, None, None, None


linear.register_autograd(_gradients, setup_context=_remember)


@torch.library.custom_op("floatx::embedding", mutates_args=())
def embedding(indices: Tensor, parts: list[Tensor], description: str, dtype: torch.dtype) -> Tensor:
    q, name = assembled(parts, description), dtype_name(dtype, "the layer's dtype")
    return get_rows(q, indices, dtype=name, threads=torch.get_num_threads())


@embedding.register_fake
def _(indices: Tensor, parts: list[Tensor], description: str, dtype: torch.dtype) -> Tensor:
    return indices.new_empty(*indices.shape, shape_of(description)[-1], dtype=dtype)


@torch.library.custom_op("floatx::embedding_bag", mutates_args=())
def embedding_bag(
    indices: Tensor,
    parts: list[Tensor],
    description: str,
    offsets: Tensor | None,
    weights: Tensor | None,
    mode: str,
    padding_idx: int | None,
    include_last_offset: bool,
) -> Tensor:
    return pool(
        assembled(parts, description),
        indices,
        offsets,
        weights=weights,
        mode=mode,
        padding_idx=padding_idx,
        include_last_offset=include_last_offset,
        threads=torch.get_num_threads(),
    )


@embedding_bag.register_fake
def _(
    indices: Tensor,
    parts: list[Tensor],
    description: str,
    offsets: Tensor | None,
    weights: Tensor | None,
    mode: str,
    padding_idx: int | None,
    include_last_offset: bool,
) -> Tensor:
    n_bags = indices.shape[0] if offsets is None else offsets.shape[0] - include_last_offset
    return indices.new_empty(n_bags, shape_of(description)[-1], dtype=torch.float32)
