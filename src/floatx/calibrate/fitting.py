"""Encodes each matrix as the text reaches it, so that it can make up for those before it.

The text goes through the model once, as two streams of one batch. The first meets the dense
weights, and the second the encoded ones. A matrix is encoded for the inputs of the second. One that
adds to the residual stream is first moved, so as to steer the second stream back to the first.
"""

import time
from collections.abc import Callable

import torch
from torch import Tensor

from .moments import gram, hessian_of, roots_of_shares
from .network import Network, Pass, Slots
from .scratch import Scratch
from .stage import Stage
from .survey import Survey
from .weights import EMBEDDINGS, OUTPUT, Matrix

SAVE_SECONDS = 30
"""After this, at the end of a block, the streams are saved and can be resumed from there."""
_STEERING = ("attn_output", "ffn_down")
_SHARE_OF_DRIFT, _RIDGE = 0.5, 0.3
"""A full correction would fit the text too closely."""
_EVENING = 0.3


def fit(
    network: Network,
    passages: Tensor,
    survey: Survey,
    stage: Stage,
    scratch: Scratch,
    report: Callable[[float], object],
) -> None:
    if scratch.read("fitted"):
        return
    run, n_tokens = _Fitting(network, survey, stage, scratch, report), passages.numel()
    with network.following(run):
        hidden = network.body(passages)[1]
    if OUTPUT in stage:
        hessian = hessian_of(gram(hidden) / n_tokens, n_tokens)
        stage.encode(OUTPUT, network.weights.matrix(OUTPUT), hessian)
    scratch.write("fitted", {"tokens": passages})


class _Fitting(Pass):
    n_streams = 2

    def __init__(
        self,
        network: Network,
        survey: Survey,
        stage: Stage,
        scratch: Scratch,
        report: Callable[[float], object],
    ) -> None:
        super().__init__(network.weights)
        self._survey, self._stage, self._scratch, self._report = survey, stage, scratch, report
        self._n_blocks, self._due = len(network.blocks), time.monotonic() + SAVE_SECONDS
        self._saved = dict(scratch.read("streams"))
        self._first = int(self._saved.get("n_blocks", 0))
        self._is_normed_again = "post_attention_norm" in network.blueprint.family.layer
        self._drift = torch.zeros(())
        """The first residual stream less the second."""

    def embed(self, tokens: Tensor) -> Tensor:
        if self._first or EMBEDDINGS not in self._stage:
            return super().embed(tokens)
        own, dense = tokens[: len(tokens) // 2], self.weights.matrix(EMBEDDINGS)
        moments = self._survey.hessians[EMBEDDINGS.name] / own.numel()
        encoded = self._stage.encode(EMBEDDINGS, dense, hessian_of(moments, own.numel()))
        return torch.cat([dense[own], encoded[own]])

    def run_block(self, number: int, x: Tensor, block: Callable[[Tensor], Tensor]) -> Tensor:
        if number < self._first:
            return self._saved.pop("streams").to(x.device) if number == self._first - 1 else x
        self._report(number / self._n_blocks)
        dense, encoded = x.view(2, -1, x.shape[-1])
        self._drift = torch.zeros(()) if self._is_normed_again else dense - encoded
        x = block(x)
        if time.monotonic() >= self._due:
            self._scratch.write("streams", {"streams": x, "n_blocks": torch.tensor(number + 1)})
            self._due = time.monotonic() + SAVE_SECONDS
        return x

    def multiply(self, matrix: Matrix, x: Tensor, slots: Slots) -> Tensor:
        dense = encoded = self.weights.matrix(matrix)
        y = x.new_empty(2, x.shape[1], len(dense))
        torch.matmul(x[0], dense.T, out=y[0])
        steers = matrix.kind in _STEERING
        if matrix in self._stage:
            roots = _token_roots(self._survey.by_slot[matrix.name].to(x.device)[slots], x[1])
            inputs = x[1] * roots
            moments, values = gram(inputs), dense
            if steers:
                wanted = (y[0] + self._drift).mul_(roots)
                values = dense + _correction(
                    wanted.T @ inputs - dense @ moments, moments, len(roots)
                )
            del inputs
            encoded = self._stage.encode(matrix, values, hessian_of(moments, len(roots)))
        torch.matmul(x[1], encoded.T, out=y[1])
        if steers and not self._is_normed_again:
            self._drift.add_(y[0]).sub_(y[1])
        return y


def _token_roots(gradients: Tensor, x: Tensor) -> Tensor:
    """A token counts by its squared gradient, but partly by its direction alone, so that a few
    cannot take over."""
    squares = torch.linalg.vector_norm(x, dim=1) ** 2
    return roots_of_shares(gradients ** (1 - _EVENING) / (squares + 1e-30) ** _EVENING)


def _correction(covariance: Tensor, moments: Tensor, n_tokens: int) -> Tensor:
    """Ridge regression of what the outputs lack on the inputs."""
    system = moments.clone()
    diagonal = system.diagonal()
    diagonal += (_RIDGE + len(system) / n_tokens) * diagonal + _RIDGE * diagonal.median()
    factor, failed = torch.linalg.cholesky_ex(system)
    if failed:  # most columns are dead
        return torch.zeros_like(covariance)
    return _SHARE_OF_DRIFT * torch.cholesky_solve(covariance.T, factor).T
