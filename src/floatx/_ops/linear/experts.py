"""Products in which each row of x chooses its matrices."""

import math
from typing import Any

import numpy as np

from floatx._base.arrays import Array
from floatx._interop.arrays import contiguous, on_host
from floatx._interop.devices import gather, moved, namespace_of
from floatx._qarray.indices import as_integers, check_range
from floatx._qarray.values import Values

from .product import dense, multiply


def check_experts(given: Any, x: Array, weights: Values) -> Array:
    """All but their values."""
    experts = as_integers(weights.data, given, "experts")
    if not experts.ndim or x.shape[:-1] not in (experts.shape, experts.shape[:-1]):
        raise ValueError(
            f"experts has shape {experts.shape} and x {x.shape}, where [..., n] goes with "
            "[..., inputs] or [..., n, inputs]"
        )
    return experts


def experts_on_host(experts: Array, weights: Values, check: bool = True) -> Array:
    """A copy, by which the work is shared out. Only a GPU's may go unchecked."""
    check, experts = check or on_host(experts), moved(experts, "cpu").copy()
    if check:
        check_range(experts, weights.shape[0], "experts", "experts")
    return experts


def multiply_by_experts(
    x: Array,
    weights: Values,
    bias: Array | None,
    experts: Array,
    out: Array,
    int8: bool,
    threads: int,
) -> None:
    """Fills a row of `out` for each entry of `experts`. A matrix meets all its tokens at once."""
    xp, out = namespace_of(out), out.reshape(experts.size, -1)
    rows = (
        dense(x, threads)
        if on_host(x)
        else contiguous(x).reshape(math.prod(x.shape[:-1]), x.shape[-1])
    )
    order = experts.reshape(-1).argsort(kind="stable")
    chosen = experts.reshape(-1)[order]
    ends = [*(np.flatnonzero(chosen[1:] != chosen[:-1]) + 1).tolist(), len(order)]
    places, tokens = xp.asarray(order), xp.asarray(order // (len(order) // len(rows)))
    for start, end in zip([0, *ends], ends, strict=False):
        expert, sums = int(chosen[start]), xp.empty((end - start, out.shape[1]), np.float32)
        if not 0 <= expert < weights.shape[0]:
            out[places[start:end]] = np.nan
            continue
        multiply(gather(rows, (tokens[start:end],)), weights.matrix(expert), sums, int8, threads)
        if bias is not None:
            with np.errstate(all="ignore"):
                sums += bias[expert]
        out[places[start:end]] = sums
