"""The verbs that decode."""

from typing import Any

from ._backend import on_device_of
from ._indices import flat_rows
from ._output import Output
from ._qarray import QArray


@on_device_of("q")
def dequantize(
    q: Any,
    format: Any = None,
    *,
    dtype: Any = None,
    round_operands: bool = False,
    out: Any = None,
    threads: int | None = None,
    **layout: Any,
) -> Any:
    """Decodes a whole tensor: each value is computed in float32 and rounded once, to nearest even.

    Args:
        q: A QArray, or the data from which `format` and QArray's other arguments build one.
        dtype: float32, float16 or bfloat16. By default `out`'s, or else float32.
        round_operands: For element formats, round the code's value and the scale to `dtype`
            first, as PyTorch's `w.to(dtype) * s.to(dtype)` does.
        out: An array of `q.shape` to fill and return.
        threads: The most threads to use; by default `cpu_info().threads`.
    """
    if not isinstance(q, QArray):
        q = QArray(q, format, **layout)
    elif format is not None or layout:
        extra = "format" if format is not None else next(iter(layout))
        raise TypeError(f"dequantize takes no {extra}= with a QArray, which describes itself")
    if round_operands and q._format.family != "element":
        raise ValueError(f"round_operands is for element formats, not {q.format}")
    output = Output(out, q._shape, dtype, [q._array] if out is None else q._arrays())
    return q._decode(None, output, threads, round_operands).result(q._model)


@on_device_of("q")
def get_rows(
    q: QArray,
    indices: Any,
    *,
    dtype: Any = None,
    out: Any = None,
    threads: int | None = None,
    check: bool = True,
) -> Any:
    """Decodes the rows that `indices` names along axis -2. Negative indices are errors.

    For a matrix, `indices` may have any shape. At higher rank it is `[..., n]`, and its leading
    axes broadcast against those of `q`. The result has one more axis, the row.

    `check=False` skips the test of the indices on a GPU, where it would synchronise. The other
    arguments are those of `dequantize`.
    """
    require_qarray(q)
    rows = flat_rows(q._array, q._shape, indices, check)
    output = Output(out, (*rows.shape, q._shape[-1]), dtype, q._arrays())
    return q._decode(rows, output, threads).result(q._model)


def require_qarray(q: object) -> None:
    if not isinstance(q, QArray):
        hint = '; QArray(array, "float32") and the like describe one' if hasattr(q, "dtype") else ""
        raise TypeError(f"q must be a QArray, not {type(q).__name__}{hint}")
