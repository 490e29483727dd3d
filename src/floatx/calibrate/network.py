"""A model of transformers that holds no matrix. It leaves each product to the current `Pass`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from floatx.checkpoint.convert.tensors import UnconvertibleError
from floatx.checkpoint.models import Outline
from floatx.torch._loading import hollow_model

from .settings import no_progress_bars
from .weights import EMBEDDINGS, OUTPUT, Matrix, Weights

_HELD = ("position_embd", "ffn_gate_inp")
"""Matrices that are small, and stay in the model."""
_FUSED_ROLES = {"ffn_up_exps": ("gate_up_proj", 2), "ffn_down_exps": ("down_proj", 1)}

Slots: TypeAlias = Tensor | slice
"""Which of a stream's tokens meet a matrix. For an expert, each token has as many slots as it
chooses experts."""
ALL_SLOTS = slice(None)


class Pass:
    """One run through the model. This one computes what the dense model does."""

    n_streams = 1
    """How many times over the batch holds the text."""

    def __init__(self, weights: Weights) -> None:
        self.weights = weights

    def embed(self, tokens: Tensor) -> Tensor:
        return self.weights.matrix(EMBEDDINGS)[tokens]

    def multiply(self, matrix: Matrix, x: Tensor, slots: Slots) -> Tensor:
        """`x` is `[streams, slots, columns]`."""
        return x @ self.weights.matrix(matrix).T

    def run_block(self, number: int, x: Tensor, block: Callable[[Tensor], Tensor]) -> Tensor:
        return block(x)


class Network:
    def __init__(self, outline: Outline, place: str) -> None:
        self.weights = weights = Weights(outline)
        self.blueprint, family = outline.model, outline.model.family
        self._pass = Pass(weights)
        dense, shapes = {}, {}
        for name, found in weights.places.items():
            kind = Matrix(name).kind
            if len(found.shape) == 1:
                dense[found.original] = weights.vector(name)
            elif kind in _HELD:
                dense[found.original] = weights.matrix(Matrix(name)).cpu()
            elif len(found.shape) == 2:
                shapes[found.original] = found.original_shape
            elif kind in _FUSED_ROLES:
                (role, n_parts), (n_experts, rows, cols) = _FUSED_ROLES[kind], found.shape
                shapes[found.original.partition("{}")[0] + role] = (n_experts, n_parts * rows, cols)
        with no_progress_bars():
            self.model, homes = hollow_model(_fused(outline.config), place, dense, shapes)
        self.model.requires_grad_(False)

        self._replace(homes)
        self.model.to(weights.device)
        self.blocks = getattr(self.model.base_model, family.layers)
        for number, block in enumerate(self.blocks):
            block.forward = partial(self._block, number, block.forward)

    def slots_a_token(self, matrix: Matrix) -> int:
        return self.blueprint.size("num_experts_per_tok") if matrix.kind.endswith("_exps") else 1

    @contextmanager
    def following(self, current: Pass) -> Iterator[None]:
        before, self._pass = self._pass, current
        try:
            yield
        finally:
            self._pass = before

    def body(self, tokens: Tensor) -> Tensor:
        """What goes into the output layer, as `[streams, tokens, columns]`."""
        n_streams = self._pass.n_streams
        batch = tokens.to(self.weights.device).repeat(n_streams, 1)
        hidden = self.model.base_model(input_ids=batch, use_cache=False).last_hidden_state
        return hidden.reshape(n_streams, tokens.numel(), -1)

    def capped(self, logits: Tensor) -> Tensor:
        cap = getattr(self.model.config, "final_logit_softcapping", None)
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits

    def require_finite(self, activations: Tensor) -> None:
        if not activations.sum().isfinite():
            raise UnconvertibleError("the model cannot be calibrated, as its activations overflow")

    def _replace(self, homes: dict[str, nn.Module]) -> None:
        """Takes the matrices out of their modules, and gives those another `forward`."""
        head, embeddings = self.model.get_output_embeddings(), self.model.get_input_embeddings()
        for name, place in self.weights.places.items():
            if experts := homes.get(place.original.partition("{}")[0] + "down_proj"):
                experts.forward = partial(self._experts, experts, name.rsplit(".", 2)[0])
                experts.gate_up_proj = experts.down_proj = None
            elif (module := homes.get(place.original)) and name not in (
                EMBEDDINGS.name,
                OUTPUT.name,
            ):
                module.forward = partial(self._linear, Matrix(name), module)
                module.weight = None
        head.forward = partial(self._linear, self.weights.head, head)
        embeddings.forward = partial(self._embed, getattr(embeddings, "embed_scale", 1))
        head.weight = embeddings.weight = nn.Parameter(torch.empty(0), requires_grad=False)

    def _embed(self, scale: Tensor | float, tokens: Tensor) -> Tensor:
        return self._pass.embed(tokens) * scale

    def _block(self, number: int, forward: Any, x: Tensor, *rest: Any, **options: Any) -> Tensor:
        return self._pass.run_block(number, x, lambda x: forward(x, *rest, **options))

    def _linear(self, matrix: Matrix, module: nn.Module, x: Tensor) -> Tensor:
        streams = x.reshape(self._pass.n_streams, -1, x.shape[-1])
        y = self._pass.multiply(matrix, streams, ALL_SLOTS)
        if module.bias is not None:
            y += module.bias
        return y.view(*x.shape[:-1], -1)

    def _experts(
        self, module: nn.Module, block: str, x: Tensor, chosen: Tensor, shares: Tensor
    ) -> Tensor:
        """All streams follow the first one's router, so that their tokens stay in pairs."""
        streams = x.reshape(self._pass.n_streams, -1, x.shape[-1])
        out, chosen = torch.zeros_like(streams), chosen[: streams.shape[1]]
        for expert in chosen.unique().tolist():
            tokens, ranks = torch.where(chosen == expert)
            gate, up, down = (
                partial(self._pass.multiply, Matrix(f"{block}.ffn_{role}_exps.weight", expert))
                for role in ("gate", "up", "down")
            )
            inputs, slots = streams[:, tokens], tokens * chosen.shape[1] + ranks
            inner = module.act_fn(gate(inputs, slots)) * up(inputs, slots)
            out.index_add_(1, tokens, down(inner, slots) * shares[tokens, ranks, None])
        return out.view_as(x)


def _fused(config: dict[str, Any]) -> dict[str, Any]:
    """With PyTorch's one operation for the same GELU, which these compute in eight."""
    names = ("gelu_new", "gelu_fast")
    keys = [key for key in ("activation_function", "hidden_act") if config.get(key) in names]
    return config | dict.fromkeys(keys, "gelu_pytorch_tanh")
