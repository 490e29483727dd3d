"""The verb that applies a layer."""

from typing import Any

import numpy as np

from floatx import _cpu
from floatx._base.arrays import Array, Shape
from floatx._base.dtypes import output_name
from floatx._interop.arrays import contiguous_floats, like
from floatx._interop.devices import beside, namespace_of
from floatx._interop.output import Output
from floatx._interop.runtime import thread_count
from floatx._qarray.qarray import QArray, as_floats, model_of, on_device_of, values_of
from floatx._qarray.values import Values, decode_floats

from .experts import check_experts, experts_on_host, multiply_by_experts
from .on_gpu import apply_layer, is_for_two_launches
from .product import allows_int8, check_operands, multiply, widened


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
    check: bool = True,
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
        check: False skips the test of `experts` on a GPU. A few tokens then do not synchronise.
    """
    weights, int8, threads = values_of(q), allows_int8(activations), thread_count(threads)
    if (
        out is None
        and experts is None
        and _needs_no_steps(weights)
        and (rows := contiguous_floats(x))
    ):
        offsets = bias if bias is None else widened(_checked_bias(bias, weights), threads).copy()
        sums = _cpu.apply_layer(rows, weights.handle(True, True), offsets, int8, threads)
        if sums is not None:
            return like(x, sums if dtype is None else _rounded(sums, dtype, threads))
    return _linear(x, q, bias, int8, dtype, experts, out, threads, check)


def _needs_no_steps(weights: Values) -> bool:
    """Whether these are a matrix on the host, which the kernel's product alone applies."""
    if weights.adjustments or weights.format.is_rotated or type(weights.data) is not np.ndarray:
        return False
    return len(weights.shape) == 2 and not (weights.parts and weights.parts.order is not None)


def _rounded(sums: Array, dtype: Any, threads: int) -> Array:
    if (name := output_name(dtype)) == "float32":
        return sums
    return decode_floats(sums, Output(None, sums.shape, name, [sums]), threads).array


@on_device_of("q")
def _linear(
    x: Any,
    q: QArray,
    bias: Any,
    int8: bool,
    dtype: Any,
    experts: Any,
    out: Any,
    threads: int,
    check: bool,
) -> Any:
    """All that the CPU's short cut leaves, the errors included."""
    weights = values_of(q)
    rows = check_operands(x, weights, 2 if experts is None else 3)
    if experts is not None:
        experts = check_experts(experts, rows, weights)
    inputs = [weights.data] if out is None else [*weights.arrays(), rows]
    inputs += [] if experts is None else [experts]
    if bias is not None:
        inputs.append(bias := _checked_bias(bias, weights))

    leading: Shape = rows.shape[:-1] if experts is None else experts.shape
    output = Output(out, (*leading, weights.shape[-2]), dtype, inputs)
    sums = output.array
    if sums.size and is_for_two_launches(rows, weights, experts, int8):
        apply_layer(rows, weights, bias, experts, sums, int8, check)
        return output.result(model_of(x))
    experts = None if experts is None else experts_on_host(experts, weights, check)
    if not sums.size:
        return output.result(model_of(x))
    bias = None if bias is None else widened(bias, threads)
    if output.dtype != "float32" or not (out is None or getattr(sums.flags, "aligned", True)):
        sums = namespace_of(sums).empty(sums.shape, np.float32)
    if experts is not None:
        multiply_by_experts(rows, weights, bias, experts, sums, int8, threads)
    else:
        multiply(rows, weights, sums, int8, threads)
        if bias is not None:
            with np.errstate(all="ignore"):
                sums += bias
    if sums is not output.array:
        decode_floats(sums, output, threads)
    return output.result(model_of(x))


def _checked_bias(given: Any, weights: Values) -> Array:
    bias = as_floats(given, "bias")
    if bias.shape != weights.shape[:-1]:
        raise ValueError(f"bias has shape {bias.shape}, not {weights.shape[:-1]}")
    return beside(weights.data, bias, "bias")
