"""The verb that attends, and the steps that it shares with a cache."""

import math
import numbers
from typing import Any

import numpy as np

from floatx._base.arrays import Array, Shape
from floatx._base.backend import Context, Handle, Scoring, Segment
from floatx._base.dtypes import OUTPUTS, dtype_name
from floatx._interop.arrays import as_array, contiguous, is_aligned, like, on_host
from floatx._interop.devices import backend_of, beside, namespace_of
from floatx._interop.output import Output
from floatx._interop.runtime import thread_count
from floatx._ops.linear.product import widened
from floatx._qarray.qarray import as_floats, as_values, model_of, on_device_of
from floatx._qarray.storage import readable
from floatx._qarray.values import Values, decode_floats
from floatx._registry.formats import REGISTRY

_FLOAT32_RANGE = (2.0**-126, 2.0**127)


@on_device_of("keys")
def attention(
    query: Any,
    keys: Any,
    values: Any,
    *,
    mask: Any = None,
    causal: bool = False,
    scale: float | None = None,
    softcap: float | None = None,
    return_lse: bool = False,
    dtype: Any = None,
    out: Any = None,
    threads: int | None = None,
) -> Any:
    """Computes `softmax(scale * query @ keys.T) @ values` without holding the scores or decoding
    the keys and values.

    Sums are kept in float32, and do not depend on `threads`. A query that sees no token gives
    zeros.

    Args:
        query: A float array of shape `[..., heads, n, d]`.
        keys: A QArray or a float array of shape `[..., kv_heads, tokens, d]`. Each of its heads
            serves `heads // kv_heads` consecutive heads of `query`.
        values: Likewise. Its last axis may have another size, which is then the result's.
        mask: Booleans that are true where a query sees a token, or floats to add to the scores.
            It broadcasts to `[..., heads, n, tokens]`.
        causal: Hides later tokens. The last query belongs to the last token.
        scale: By default `1 / sqrt(d)`.
        softcap: Turns each score into `softcap * tanh(score / softcap)`, before the mask.
        return_lse: Also returns the logarithm of each softmax's denominator, `[..., heads, n]`.
        dtype: The result's: float32, float16 or bfloat16. By default `out`'s, or else float32.
        out: An array of the result's shape to fill and return.
        threads: The most threads to use; by default `cpu_info().threads`.
    """
    k, v = as_values(keys, "keys"), as_values(values, "values")
    beside(k.data, v.data, "values")
    if len(k.shape) < 3 or not k.shape[-1]:
        raise ValueError(f"keys has shape {k.shape}, not [..., kv_heads, tokens, d] with d above 0")
    if v.shape[:-1] != k.shape[:-1] or not v.shape[-1]:
        raise ValueError(f"values has shape {v.shape}, which does not go with keys of {k.shape}")
    queries, n_tokens = check_query(query, k.data, k.shape), k.shape[-2]
    segments = [Segment(k.handle(), v.handle(), 0, n_tokens)] if math.prod(k.shape) else []
    context = Context(segments, math.prod(k.shape[:-2]), n_tokens, v.shape[-1], n_tokens)
    scoring = check_scoring(causal, scale, softcap, k.shape[-1])
    inputs = [] if out is None else [*k.arrays(), *v.arrays()]
    output, lse = attend(queries, context, mask, scoring, dtype, out, inputs, threads)
    return finish(output, lse if return_lse else None, model_of(query))


def check_query(query: Any, data: Array, key_shape: Shape) -> Array:
    array = beside(data, as_floats(query, "query"), "query")
    *batch, kv_heads, _, size = key_shape
    shape = array.shape
    if len(shape) != len(key_shape) or (*shape[:-3], shape[-1]) != (*batch, size):
        needed = ", ".join(map(str, (*batch, "heads", "n", size)))
        raise ValueError(f"query has shape {shape}, but keys of {key_shape} need [{needed}]")
    if shape[-3] % kv_heads if kv_heads else shape[-3]:
        raise ValueError(f"query has {shape[-3]} heads, not a multiple of the {kv_heads} of keys")
    return array


def check_scoring(causal: Any, scale: Any, softcap: Any, head_size: int) -> Scoring:
    least, most = _FLOAT32_RANGE
    for name, number in (("scale", scale), ("softcap", softcap)):
        if (
            number is not None
            and type(number) is not float
            and not isinstance(number, numbers.Real)
        ):
            raise TypeError(f"{name} must be a number or None, not {number!r}")
    if scale is not None and not abs(float(scale)) <= most:
        raise ValueError(f"scale must be a finite float32, not {scale}")
    if softcap is not None and not least <= float(softcap) <= most:
        raise ValueError(f"softcap must be a finite float32 above 0, or None, not {softcap}")
    return Scoring(bool(causal), head_size**-0.5 if scale is None else scale, softcap or 0)


def attend(
    queries: Array,
    context: Context,
    mask: Any,
    scoring: Scoring,
    dtype: Any,
    out: Any,
    inputs: list[Array],
    threads: int | None,
) -> tuple[Output, Array]:
    """The result and its log-sum-exp. `inputs` are the context's arrays, if `out` may overlap."""
    rows, threads = queries.shape[:-1], thread_count(threads)
    hiding = None
    if mask is not None:
        mask = beside(queries, as_array(mask, "mask"), "mask", mask)
        hiding, inputs = _mask_handle(mask, (*rows, context.n_tokens)), [*inputs, mask]
    output = Output(out, (*rows, context.value_size), dtype, [queries, *inputs])
    sums, lse = output.array, namespace_of(queries).empty(rows, np.float32)
    if not lse.size:
        return output, lse
    if on_host(queries):
        queries = widened(queries, threads)
        if output.dtype != "float32" or not sums.flags.aligned:
            sums = np.empty(sums.shape, np.float32)
    backend_of(queries).attend(contiguous(queries), context, hiding, scoring, sums, lse, threads)
    return output if sums is output.array else decode_floats(sums, output, threads), lse


def finish(output: Output, lse: Array | None, model: Any) -> Any:
    return output.result(model) if lse is None else (output.result(model), like(model, lse))


def _mask_handle(mask: Array, shape: Shape) -> Handle:
    """It is never expanded: not even along the tokens, where the kernel takes a single column."""
    format = "uint8" if mask.dtype == bool else dtype_name(mask.dtype)
    if mask.dtype != bool and format not in (*OUTPUTS, "float64"):
        raise TypeError(f"mask must be booleans or floats, not {mask.dtype}")
    sizes = zip(mask.shape[::-1], shape[::-1], strict=False)
    if mask.ndim > len(shape) or any(size not in (1, needed) for size, needed in sizes):
        raise ValueError(f"mask has shape {mask.shape}, which does not broadcast to {shape}")
    mask = mask if mask.ndim else mask[None]
    mask = readable(mask[tuple(slice(None if step else 1) for step in mask.strides)])
    mask = mask if on_host(mask) or is_aligned(mask) else contiguous(mask)
    mask = namespace_of(mask).broadcast_to(mask, (*shape[:-1], mask.shape[-1]))
    return Values(mask, REGISTRY[format], mask.shape).handle()
