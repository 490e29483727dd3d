"""Products of tensors and a QArray: by floatx's kernels, or by PyTorch's on decoded panels."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from floatx._ops.decode import dequantize
from floatx._ops.linear.experts import check_experts, experts_on_host
from floatx._ops.linear.product import wants_panels
from floatx._ops.linear.verb import linear
from floatx._qarray.qarray import QArray, as_floats, on_device_of, values_of, wrap

from ._threads import threads_for

DTYPES = {torch.float32: "float32", torch.float16: "float16", torch.bfloat16: "bfloat16"}

_PANEL_VALUES, _GPU_PANEL_VALUES = 4 << 20, 128 << 20
_CPU = torch.cpu.get_capabilities()
_CPU_MULTIPLIES_BFLOAT16 = any(_CPU.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
_FEW_ROWS = 4
"""No back end prefers panels for fewer, so the usual call need not ask."""


def dtype_name(dtype: torch.dtype, name: str) -> str:
    if dtype not in DTYPES:
        raise TypeError(f"{name} must be float32, float16 or bfloat16, not {dtype}")
    return DTYPES[dtype]


def product(
    x: Tensor,
    q: QArray,
    bias: Tensor | None,
    experts: Tensor | None,
    transposed: bool,
    activations: str,
) -> Tensor:
    """`x @ W.T + bias`, or `x @ W + bias` if `transposed`, in the dtype of `x`."""
    dtype = dtype_name(x.dtype, "x")
    if transposed or (x.numel() >= _FEW_ROWS * q.shape[-1] and _is_for_panels(x, q, activations)):
        with torch.autocast(x.device.type, enabled=False):
            if experts is None:
                return _by_panels(x, q, bias, transposed)
            return _by_experts(x, q, bias, experts, transposed, activations)
    return linear(
        x.contiguous(),
        q,
        bias,
        activations=activations,
        dtype=None if dtype == "float32" else dtype,
        experts=experts,
        threads=threads_for(x.numel() * q.shape[-2]),
    )


@on_device_of("q")
def _is_for_panels(x: Tensor, q: QArray, activations: str) -> bool:
    """Whether `linear` would call on NumPy's BLAS, which has threads of its own and no bfloat16."""
    return wants_panels(math.prod(x.shape[:-1]), values_of(q), activations == "int8")


def _by_panels(x: Tensor, q: QArray, bias: Tensor | None, transposed: bool) -> Tensor:
    n_outputs, n_inputs = q.shape[::-1] if transposed else q.shape
    if x.shape[-1:] != (n_inputs,):
        raise ValueError(f"x has shape {tuple(x.shape)}, but the weights need [..., {n_inputs}]")
    if bias is not None and bias.shape != (n_outputs,):
        raise ValueError(f"bias has shape {tuple(bias.shape)}, not {(n_outputs,)}")
    is_native = not x.is_cpu or (x.dtype == torch.bfloat16 and _CPU_MULTIPLIES_BFLOAT16)
    rows = x.reshape(math.prod(x.shape[:-1]), n_inputs).to(x.dtype if is_native else torch.float32)
    if transposed:
        out = rows.new_zeros(len(rows), n_outputs, dtype=torch.float32)
        for span, panel in _panels(q, rows):
            out += rows[:, span] @ panel
    else:
        out = rows.new_empty(len(rows), n_outputs)
        for span, panel in _panels(q, rows):
            torch.mm(rows, panel.T, out=out[:, span])
    if bias is not None:
        out += bias
    return out.to(x.dtype).view(*x.shape[:-1], n_outputs)


def _panels(q: QArray, like: Tensor) -> Iterator[tuple[slice, Tensor]]:
    n_rows, dtype = len(q), DTYPES[like.dtype]
    n_values = _PANEL_VALUES if like.is_cpu else _GPU_PANEL_VALUES
    step = max(n_values // max(q.shape[1], 1) // 128, 1) * 128  # whole blocks of scales
    for start in range(0, n_rows, step):
        span = slice(start, start + step)
        part = q if step >= n_rows else q[span]
        yield span, dequantize(part, dtype=dtype, threads=threads_for(math.prod(part.shape)))


@on_device_of("q")
def _by_experts(
    x: Tensor, q: QArray, bias: Tensor | None, experts: Tensor, transposed: bool, activations: str
) -> Tensor:
    values = values_of(q)
    experts_on_host(check_experts(experts, as_floats(x, "x"), values), values)

    def multiply(expert: int, rows: Tensor) -> Tensor:
        matrix, offsets = wrap(values.matrix(expert)), None if bias is None else bias[expert]
        return product(rows, matrix, offsets, None, transposed, activations)

    return by_expert(x, experts, q.shape[-1 if transposed else -2], multiply)


def by_expert(
    x: Tensor, experts: Tensor, n_outputs: int, multiply: Callable[[int, Tensor], Tensor]
) -> Tensor:
    """Each expert meets all its rows at once. The shapes are those of `linear`."""
    rows = x if x.ndim > experts.ndim else x.unsqueeze(-2).expand(*experts.shape, -1)
    out = x.new_empty(*experts.shape, n_outputs)
    for expert in experts.unique().tolist():
        chosen = experts == expert
        out[chosen] = multiply(expert, rows[chosen]).to(out.dtype)
    return out
