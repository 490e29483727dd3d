"""Estimates the KL divergence that each type would cause in each matrix, from a few of its rows."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from floatx._ops.decode import dequantize
from floatx._ops.quantize.gguf import runs_of
from floatx._ops.quantize.verb import quantize
from floatx._registry.formats import find_format
from floatx.checkpoint.convert.tensors import UnconvertibleError
from floatx.torch._threads import threads_for

from .moments import gram, hessian_of, roots_of_shares
from .network import Network, Pass, Slots
from .rounding import through_int8
from .survey import Survey
from .weights import EMBEDDINGS, OUTPUT, Matrix

_ROWS, _TOKENS = 96, 1024


def costs(
    network: Network,
    passages: Tensor,
    survey: Survey,
    candidates: Mapping[str, list[str]],
    report: Callable[[float], object],
) -> dict[str, Tensor]:
    """In nats a token, for each of a tensor's candidates."""
    run, n_tokens = _Trying(network, survey, candidates, report), passages.numel()
    run.try_types(EMBEDDINGS, survey.hessians[EMBEDDINGS.name] / n_tokens, n_tokens)
    with network.following(run):
        hidden = network.body(passages)[0]
    if OUTPUT.name in candidates:
        run.try_types(OUTPUT, gram(hidden) / n_tokens, n_tokens)
    run.add_rounded_inputs(network.weights.head, hidden / n_tokens**0.5)
    return {name: sums / (2 * n_tokens) for name, sums in run.sums.items()}


class _Trying(Pass):
    def __init__(
        self,
        network: Network,
        survey: Survey,
        candidates: Mapping[str, list[str]],
        report: Callable[[float], object],
    ) -> None:
        super().__init__(network.weights)
        self._survey, self._candidates, self._report = survey, candidates, report
        self._n_blocks = len(network.blocks)
        self.sums = {name: torch.zeros(len(found)).double() for name, found in candidates.items()}

    def run_block(self, number: int, x: Tensor, block: Callable[[Tensor], Tensor]) -> Tensor:
        self._report(number / self._n_blocks)
        return block(x)

    def multiply(self, matrix: Matrix, x: Tensor, slots: Slots) -> Tensor:
        if matrix.name in self._candidates:
            roots = roots_of_shares(self._survey.by_slot[matrix.name].to(x.device)[slots])
            inputs = x[0] * roots
            self.try_types(matrix, gram(inputs), len(inputs))
            self.add_rounded_inputs(matrix, inputs)
        return super().multiply(matrix, x, slots)

    def try_types(self, matrix: Matrix, moments: Tensor, n_tokens: int) -> None:
        if not (formats := self._candidates.get(matrix.name)):
            return
        values = self.weights.matrix(matrix)
        by_row = self._survey.by_row[matrix.name][matrix.expert].to(values.device)
        picks, factors = _sample(by_row.double() * torch.linalg.vector_norm(values, dim=1) ** 2)
        rows, hessian = values[picks].cpu().numpy(), hessian_of(moments, n_tokens)
        threads, errors = threads_for(1000 * rows.size), {}
        for format in sorted(formats, key=runs_of):  # as those share the Hessian's factors
            try:
                q = quantize(rows, format, hessian=hessian, threads=threads)
            except ValueError as error:
                raise UnconvertibleError(
                    f"{matrix.name} cannot be tried as {format}, so give it a type with an "
                    f"override; in a sample of its rows, {error}"
                ) from None
            errors[format] = dequantize(q, threads=1) - rows
        e = torch.from_numpy(np.stack([errors[f] for f in formats])).to(values.device)
        squares = (e @ moments.to(e.device) * e).sum(-1).double()
        self.sums[matrix.name] += (squares @ (factors * by_row[picks])).cpu()

    def add_rounded_inputs(self, matrix: Matrix, inputs: Tensor) -> None:
        """`inputs` are weighted as for `gram`."""
        if not (formats := self._candidates.get(matrix.name)):
            return
        values = self.weights.matrix(matrix)
        by_row = self._survey.by_row[matrix.name][matrix.expert].to(values.device)
        if matrix == self.weights.head:  # what is added to all logits changes nothing
            values -= by_row @ values / by_row.sum()
        by_column, some = by_row @ values.square_(), inputs[:: -(-len(inputs) // _TOKENS) | 1]
        blocks = [find_format(format).block for format in formats]
        errors = {n: through_int8(some, n) - some for n in set(blocks)}
        found = {n: float(e.square_().sum(0) @ by_column) for n, e in errors.items()}
        self.sums[matrix.name] += torch.tensor([found[n] for n in blocks]) * len(inputs) / len(some)


def _sample(sizes: Tensor) -> tuple[Tensor, Tensor]:
    """Rows, each as often as its likely cost asks, and how many rows each pick stands for."""
    if len(sizes) <= _ROWS or not sizes.any():
        picks = torch.arange(min(len(sizes), _ROWS), device=sizes.device)
        return picks, torch.ones_like(sizes[picks])
    shares = sizes / sizes.sum()
    points = (torch.arange(_ROWS, device=sizes.device) + 0.5) / _ROWS
    picks = torch.searchsorted(shares.cumsum(0), points.double())
    return picks, 1 / (_ROWS * shares[picks])
