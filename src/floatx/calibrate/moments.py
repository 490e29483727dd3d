"""Sums of products over a layer's inputs."""

import numpy as np
import torch
from torch import Tensor

from floatx._base.arrays import Array
from floatx._ops.quantize.hessian import Hessian

_BAND = 256
_OWN_DAMPING, _COMMON_DAMPING = 0.15, 0.5


def gram(x: Tensor) -> Tensor:
    """`x.T @ x`, for little more than half the work."""
    size = x.shape[1]
    out = x.new_empty(size, size)
    for start in range(0, size, _BAND):
        band = slice(start, start + _BAND)
        out[band, start:] = x[:, band].T @ x[:, start:]
        out[band.stop :, band] = out[band, band.stop :].T
    return out


def roots_of_shares(weights: Tensor) -> Tensor:
    """A column, by which to multiply inputs so that their `gram` is a weighted mean."""
    shares = weights / weights.sum()
    return torch.where(shares.isfinite(), shares, 1 / len(shares)).sqrt()[:, None]


def hessian_of(moments: Tensor, n_tokens: int) -> Hessian:
    """The text is a small sample of one kind, and other texts will use directions that it leaves
    idle. So the diagonal is raised, in place, and the more the fewer tokens a column has."""
    diagonal = moments.diagonal()
    diagonal += (
        _OWN_DAMPING * len(moments) / n_tokens * diagonal + _COMMON_DAMPING * diagonal.median()
    )
    return _TorchHessian(moments)


class _TorchHessian(Hessian):
    """NumPy's BLAS would leave its threads spinning on the cores that PyTorch's need."""

    def __init__(self, moments: Tensor) -> None:
        super().__init__(moments.cpu().numpy())
        self._moments = moments

    def factors(self, order: Array, unit: float, damping: Array) -> tuple[Array, Array]:
        backwards = torch.tensor(order, device=self._moments.device).flip(0)
        system = self._moments[backwards].index_select(1, backwards).div_(unit)
        system.diagonal().add_(system.new_tensor(damping).flip(0))
        lower, failed = torch.linalg.cholesky_ex(system)
        del system
        if failed:
            raise np.linalg.LinAlgError
        roots = lower.diagonal().clone()
        pull = lower.div_(roots).T.flip(0, 1).contiguous()
        return pull.cpu().numpy(), roots.square().flip(0).cpu().numpy()
