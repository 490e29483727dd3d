"""Fused rows, with the bytes of PyTorch's `embedding_bag_*_prepack` (include/floatx/rowwise.h)."""

import numpy as np

from .._backend import backend_of, namespace_of
from .._formats import Format
from .._output import Output
from .._qarray import QArray


def encode(x: QArray, format: Format, *, threads: int, check: bool) -> QArray:
    if x.ndim == 0 or x.shape[-1] == 0:
        raise ValueError(f"{format.name} needs rows of at least one value, not shape {x.shape}")
    shape = (*x.shape[:-1], format._row_bytes(x.shape[-1]))
    data = namespace_of(x._array).empty(shape, np.uint8)
    if data.size:
        bad_row = backend_of(data).encode_rowwise(x._tensor(), format.name, data, threads, check)
        if bad_row is not None:
            raise ValueError(_why_unencodable(x, format, bad_row))
    return QArray(data, format)


def _why_unencodable(x: QArray, format: Format, row: int) -> str:
    xp = namespace_of(x._array)
    output = Output(None, x.shape[-1:], None, [x._array])
    values = x._decode(xp.asarray([row], np.int64), output, 1).array
    position = [str(i) for i in np.unravel_index(row, x.shape[:-1])]
    finite = xp.isfinite(values)
    if not finite.all():
        col = int(finite.argmin())
        return (
            f"x[{', '.join([*position, str(col)])}] is {float(values[col])} in float32, "
            f"and {format.name} holds only finite values"
        )
    return (
        f"x[{', '.join([*position, ':'])}] runs from {float(values.min()):g} to "
        f"{float(values.max()):g}, too large for the "
        f"{'float32' if format.bits == 8 else 'float16'} scale and bias of {format.name}"
    )
