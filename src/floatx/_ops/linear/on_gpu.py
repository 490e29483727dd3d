"""A layer on a few rows of x, for which a GPU takes every step in two launches."""

import math

from floatx._base.arrays import Array
from floatx._base.backend import Layer
from floatx._interop.arrays import contiguous, cuda, on_host
from floatx._qarray.indices import find_rows
from floatx._qarray.values import Values, handle_of

from .product import adjusted, wants_panels, widened

_MOST_TOKENS_FOR_AN_EXPERT = 2  # on average; with more, it pays to bring each one's together
_FEW_RESULTS = 64


def is_for_two_launches(x: Array, weights: Values, experts: Array | None, int8: bool) -> bool:
    if on_host(x) or not x.size or 0 in weights.shape:
        return False
    if experts is None:
        return not wants_panels(math.prod(x.shape[:-1]), weights, int8)
    return experts.size <= max(_MOST_TOKENS_FOR_AN_EXPERT * weights.shape[0], _FEW_RESULTS)


def apply_layer(
    x: Array,
    weights: Values,
    bias: Array | None,
    experts: Array | None,
    out: Array,
    int8: bool,
    check: bool,
) -> None:
    """Fills the contiguous `out`, which is not empty."""
    if experts is not None:
        experts = find_rows(experts, (weights.shape[0], 0), check, "experts", "experts")
    if bias is not None:
        bias = contiguous(bias if bias.itemsize <= 4 else widened(bias, 1))
    row_scale = weights.adjustments.row_scale if weights.adjustments else None
    layer = Layer(
        weights.format.is_rotated,
        weights.parts.order if weights.parts else None,
        experts,
        None if row_scale is None else contiguous(row_scale),
        bias,
    )
    handle, rows = weights.handle(as_stored=True), handle_of(adjusted(x, weights, 1))
    cuda().apply_layer(rows, handle, out, int8 and handle.takes_int8, layer)
