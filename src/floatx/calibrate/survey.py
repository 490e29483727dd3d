"""Finds how much each matrix's outputs matter to the model's predictions, token by token.

A small error e in a layer's output for one token adds about (g · e)² / 2 to the KL divergence,
where g is the gradient there of the log-likelihood of text drawn from the model itself.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .moments import gram
from .network import Network, Pass, Slots
from .passages import draw
from .weights import EMBEDDINGS, OUTPUT, Matrix

_DRAWS = 8
"""Pairs of tokens for each gradient. More make its size less a matter of chance."""
_LOGITS_AT_ONCE = 1 << 23


class Survey(NamedTuple):
    """All but the last are by tensor, and summed over the text."""

    by_slot: dict[str, Tensor]
    """The squares of g."""
    by_row: dict[str, Tensor]
    """The same, as `[experts, rows]`."""
    squares: dict[str, Tensor]
    """Of the inputs, as `[experts, columns]`."""
    counts: dict[str, Tensor]
    """Of the inputs, as `[experts]`."""
    hessians: dict[str, Tensor]
    """For a row of the embeddings, if its token were every one."""


def survey(network: Network, passages: Tensor, report: Callable[[float], object]) -> Survey:
    # A batch keeps its activations for all blocks, so it is as much smaller as they are many.
    at_once = 2 * len(passages) // network.blueprint.n_layers
    batches = passages.split(max(at_once, 1))
    run = _Surveying(network, passages.numel(), recomputes=not at_once)
    with network.following(run), network.weights.keeping_some(), torch.enable_grad():
        for i, batch in enumerate(batches):
            run.is_returning = False
            hidden = network.body(batch)[0]
            network.require_finite(hidden.detach())
            gradients, run.is_returning = run.gradients(hidden.detach()), True
            hidden.backward(gradients)
            run.first += batch.numel()
            report((i + 1) / len(batches))
    return run.found


class _Surveying(Pass):
    def __init__(self, network: Network, n_tokens: int, recomputes: bool) -> None:
        super().__init__(network.weights)
        self._network, self._n_tokens = network, n_tokens
        self._generator = torch.Generator(self.weights.device).manual_seed(0)
        width = network.blueprint.width
        self.found = Survey({}, {}, {}, {}, {EMBEDDINGS.name: torch.zeros(width, width)})
        self._recomputes, self.is_returning = recomputes, False
        self.first = 0
        """The batch's first token, in the whole text."""

    def embed(self, tokens: Tensor) -> Tensor:
        rows = super().embed(tokens).requires_grad_()
        rows.register_hook(lambda g: self._add_to_embeddings(g.flatten(0, 1)))
        return rows

    def multiply(self, matrix: Matrix, x: Tensor, slots: Slots) -> Tensor:
        if not self.is_returning:
            self._note_inputs(matrix, x[0].detach())
        y: Tensor = _Product.apply(x, self, matrix, slots)
        return y

    def run_block(self, number: int, x: Tensor, block: Callable[[Tensor], Tensor]) -> Tensor:
        """Where even one passage would keep too much, blocks run again on the way back."""
        return checkpoint(block, x, use_reentrant=False) if self._recomputes else block(x)

    def gradients(self, hidden: Tensor) -> Tensor:
        """At the output layer's inputs. The difference of the rows of two drawn tokens has twice
        the covariance of a gradient, and needs no second product with that layer."""
        head, found = self.weights.head, []
        rows, likelihoods = self.weights.matrix(head), []
        self._note_inputs(head, hidden)
        for some in hidden.split(max(_LOGITS_AT_ONCE // len(rows), 1)):
            p = self._network.capped(some @ rows.T).softmax(-1)
            drawn = rows[draw(p, 2 * _DRAWS, self._generator)]
            found.append((drawn[:, ::2] - drawn[:, 1::2]).sum(1) / (2 * _DRAWS) ** 0.5)
            likelihoods.append(p.sum(0))
        gradients = torch.cat(found)
        for name in {head.name, EMBEDDINGS.name}:
            by_row = self.found.by_row.setdefault(name, torch.zeros(1, len(rows)))
            by_row += torch.stack(likelihoods).sum(0).cpu()
        if head != OUTPUT:
            self._add_to_embeddings(hidden)
        return gradients

    def note_gradients(self, matrix: Matrix, g: Tensor, slots: Slots) -> None:
        squares, each = g.square(), self._network.slots_a_token(matrix)
        by_slot = self.found.by_slot.setdefault(matrix.name, torch.zeros(each * self._n_tokens))
        places = slots.cpu() if isinstance(slots, Tensor) else slice(len(g))
        by_slot[each * self.first :][places] = squares.sum(1).cpu()
        self._add(self.found.by_row, matrix, squares.sum(0))

    def _note_inputs(self, matrix: Matrix, x: Tensor) -> None:
        self._add(self.found.squares, matrix, x.square().sum(0))
        self._add(self.found.counts, matrix, torch.tensor(float(len(x))))

    def _add_to_embeddings(self, vectors: Tensor) -> None:
        self.found.hessians[EMBEDDINGS.name] += gram(vectors).cpu()

    def _add(self, sums: dict[str, Tensor], matrix: Matrix, more: Tensor) -> None:
        if matrix.name not in sums:
            sums[matrix.name] = torch.zeros(self.weights.n_experts(matrix), *more.shape)
        sums[matrix.name][matrix.expert] += more.cpu()


class _Product(torch.autograd.Function):
    """It reads the matrix again on the way back, and so keeps nothing."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, run: _Surveying, matrix: Matrix, slots: Slots) -> Tensor:
        ctx.product = run, matrix, slots
        return x @ run.weights.matrix(matrix).T

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor, None, None, None]:
        run, matrix, slots = ctx.product
        run.note_gradients(matrix, g[0], slots)
        return g @ run.weights.matrix(matrix), None, None, None
