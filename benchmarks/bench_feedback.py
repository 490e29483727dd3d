"""A 4096 x 4096 matrix to Q4_K with a Hessian, against the usual GPTQ loop in PyTorch."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from threadpoolctl import threadpool_limits

import floatx as fx

from .harness import Result, race

SIZE, BLOCK, GROUP = 4096, 128, 32


def gptq(weights: np.ndarray, hessian: np.ndarray, transposes: bool) -> np.ndarray:
    """Four bits, with a scale and a minimum for each group. Unlike Q4_K's, they are not searched
    for or quantised, and nothing is packed. The loop is usually written without `transposes`, which
    makes each column contiguous."""
    w, h = torch.tensor(weights).T, torch.tensor(hessian)
    w = w.contiguous() if transposes else w
    h.diagonal().add_(0.01 * h.diagonal().mean())
    upper = torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(h)), upper=True)
    errors = torch.empty(BLOCK, w.shape[1])
    for start in range(0, len(w), BLOCK):
        end = start + BLOCK
        for j in range(start, end):
            if j % GROUP == 0:
                low, high = w[j : j + GROUP].aminmax(dim=0)
                scale = (high - low) / 15
            rounded = ((w[j] - low) / scale).round_().clamp_(0, 15) * scale + low
            errors[j - start] = (w[j] - rounded) / upper[j, j]
            w[j + 1 : end].addr_(upper[j, j + 1 : end], errors[j - start], alpha=-1)
            w[j] = rounded
        w[end:].addmm_(upper[start:end, end:].T, errors, alpha=-1)
    return w.T.numpy()


def q4_k() -> Iterator[Result]:
    rng = np.random.default_rng(0)
    w = rng.standard_normal((SIZE, SIZE), np.float32) * 0.02
    x = rng.standard_normal((SIZE, SIZE), np.float32) * rng.lognormal(0, 0.5, SIZE).astype("f4")
    x *= np.arange(1, SIZE + 1, dtype="f4")[:, None] ** -0.5
    hessian = x.T @ x
    for threads in sorted({1, fx.cpu_info().threads}):
        torch.set_num_threads(threads)
        ours = partial(fx.quantize, w, "q4_k", hessian=hessian, threads=threads)
        theirs = partial(gptq, w, hessian, True)
        contenders = {"floatx": ours, "PyTorch, transposed": theirs}
        contenders["PyTorch"] = partial(gptq, w, hessian, False)
        with threadpool_limits(threads):
            errors = [
                np.square((np.asarray(run()) - w)[:256] @ x.T).sum() for run in (ours, theirs)
            ]
            assert errors[0] <= errors[1]
            speeds = race(w.size * 1e3, contenders, 3)
        yield Result(f"q4_k, threads={threads}", speeds, {"PyTorch, transposed": 3}, "M values/s")


CASES = [q4_k]
