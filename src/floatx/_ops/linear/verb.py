"""The verb that applies a layer."""

from typing import Any

import numpy as np

from floatx._base.arrays import Array, Shape
from floatx._interop.devices import beside, namespace_of
from floatx._interop.output import Output
from floatx._interop.runtime import thread_count
from floatx._qarray.qarray import QArray, as_values, on_device_of, values_of
from floatx._qarray.values import Values

from .experts import check_experts, multiply_by_experts
from .product import allows_int8, check_operands, floats, multiply


@on_device_of("q")
def linear(
    x: Any,
    q: QArray,
    bias: Any = None,
    *,
    activations: str = "float32",
    dtype: Any = None,
    experts: Any = None,
    out: Any = None,
    threads: int | None = None,
) -> Any:
    """Computes `x @ dequantize(q).T + bias` without ever holding the dense weights.

    Sums are kept in float32. They do not depend on `threads`, except for a large batch of float32
    activations, which goes to BLAS and follows BLAS's own threads and order.

    Args:
        x: A float array of shape `[..., inputs]`.
        q: A matrix of shape `[outputs, inputs]`, in any format.
        bias: A float array of shape `[outputs]`.
        activations: "int8" allows `x` to be rounded to 8 bits in blocks of 32, for integer dot
            products with weights whose levels are integers. That is faster, and adds about 0.6%
            of error.
        dtype: The result's: float32, float16 or bfloat16. By default `out`'s, or else float32.
        experts: Integers of shape `[..., n]`, which choose among the matrices of a `q` of shape
            `[E, outputs, inputs]`. Then `x` is `[..., inputs]` or `[..., n, inputs]`, `bias` is
            `[E, outputs]`, and the result is `[..., n, outputs]`.
        out: An array of the result's shape to fill and return.
        threads: The most threads to use; by default `cpu_info().threads`.
    """
    weights, int8, threads = values_of(q), allows_int8(activations), thread_count(threads)
    values = check_operands(x, weights, 2 if experts is None else 3)
    if experts is not None:
        experts = check_experts(experts, values, weights)
    if bias is not None:
        bias = _checked_bias(bias, weights, threads)

    leading: Shape = values.shape[:-1] if experts is None else experts.shape
    inputs = [weights.data] if out is None else weights.arrays() + values.arrays()
    output = Output(out, (*leading, n_outputs := weights.shape[-2]), dtype, inputs)
    sums = output.array
    if not sums.size:
        return output.result(values.model)
    if output.dtype != "float32" or not getattr(sums.flags, "aligned", True):
        sums = namespace_of(sums).empty(sums.shape, np.float32)
    if experts is not None:
        multiply_by_experts(
            values, weights, bias, experts, sums.reshape(-1, n_outputs), int8, threads
        )
    else:
        multiply(values, weights, sums.reshape(-1, n_outputs), int8, threads)
        if bias is not None:
            with np.errstate(all="ignore"):
                sums += bias
    if sums is not output.array:
        floats(sums).decode(None, output, threads)
    return output.result(values.model)


def _checked_bias(given: Any, weights: Values, threads: int) -> Array:
    """As a copy, since `out` may be the same memory."""
    bias = as_values(given, "bias")
    if bias.shape != weights.shape[:-1]:
        raise ValueError(f"bias has shape {bias.shape}, not {weights.shape[:-1]}")
    beside(weights.data, bias.data, "bias")
    return bias.decoded(threads)
