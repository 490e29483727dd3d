"""Encodes a plan's matrices in the order in which the model uses them, ahead of their file."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from floatx._ops.decode import dequantize
from floatx._ops.quantize.hessian import Hessian
from floatx._qarray.qarray import QArray
from floatx.checkpoint.convert.encoded import Encoded
from floatx.checkpoint.convert.encoded_rows import AffineIntegers
from floatx.checkpoint.convert.plan import Plan
from floatx.checkpoint.convert.tensors import OutputTensor
from floatx.checkpoint.models.tensors import gguf_names
from floatx.checkpoint.save import save
from floatx.checkpoint.views import Transposed
from floatx.torch._threads import threads_for

from .network import Network
from .scratch import Scratch
from .weights import Matrix


def homes(plan: Plan, network: Network) -> dict[Matrix, tuple[Encoded, int]]:
    """The output that encodes each matrix, and which of its matrices that is."""
    encoded = {o.source.name: o for o in plan.choices.outputs if isinstance(o, Encoded)}
    if plan.is_folder:
        names = gguf_names(network.blueprint, encoded)
        for own, (name, _) in names.items():
            place = network.weights.places.get(name)
            is_turned = place and place.change == Transposed()
            if is_turned and not isinstance(encoded[own], AffineIntegers):
                raise ValueError(f"{own} is held transposed, so it cannot be calibrated")
    else:
        names = {name: (name, 0) for name in encoded}
    return {
        Matrix(name, first + number): (encoded[own], number)
        for own, (name, first) in names.items()
        if name in network.weights.tensors  # unlike a copy of tied embeddings
        for number in range(math.prod(encoded[own].source.shape[:-2]))
    }


class Stage:
    def __init__(self, plan: Plan, network: Network, scratch: Scratch) -> None:
        self._plan, self._weights, self._scratch = plan, network.weights, scratch
        self._homes = homes(plan, network)

    def __contains__(self, matrix: Matrix) -> bool:
        return matrix in self._homes

    def encode(self, matrix: Matrix, values: Tensor, hessian: Hessian) -> Tensor:
        """Returns what they then decode to."""
        output, number = self._homes[matrix]
        order = None if self._plan.is_folder else self._weights.gguf_order(matrix)
        rows = np.ascontiguousarray((values if order is None else values[order]).cpu())
        threads = threads_for(rows.size * rows.shape[1])
        with output.explaining(number * len(rows)):
            q = output.encode(QArray(rows, "float32"), number, hessian=hessian, threads=threads)
        save(self._scratch.path(str(matrix)), {"matrix": q})
        decoded = torch.from_numpy(dequantize(q, threads=threads)).to(values.device)
        return decoded if order is None else decoded[np.argsort(order)]

    def plan(self) -> Plan:
        """With all that has been encoded, by this run or an earlier one."""
        staged = {id(output): dict[int, Path]() for output in self._plan.choices.outputs}
        for matrix, (output, number) in self._homes.items():
            if (path := self._scratch.path(str(matrix))).exists():
                staged[id(output)][number] = path
        missed = []

        def with_staged(output: OutputTensor) -> OutputTensor:
            if not isinstance(output, Encoded):
                return output
            n_missed = math.prod(output.source.shape[:-2]) - len(staged[id(output)])
            missed.extend([output.source.name] * n_missed)
            return replace(output, staged=staged[id(output)])

        plan = self._plan.revised(with_staged)
        if not missed:
            return plan
        note = (
            f"{len(missed):,} of the matrices met no token, or are not of a kind that is "
            f"calibrated, and are encoded plainly; one is in {missed[0]}"
        )
        return plan._replace(notes=[*plan.notes, note])
