"""Fused rows, with the bytes of PyTorch's `embedding_bag_*_prepack` (formats/rowwise.h)."""

import numpy as np

from floatx._base.backend import Fault
from floatx._interop.devices import backend_of, namespace_of
from floatx._interop.output import Output
from floatx._qarray.values import Values
from floatx._registry.formats import Traits


def encode(x: Values, format: Traits, *, threads: int, check: bool) -> Values:
    if not x.shape or x.shape[-1] == 0:
        raise ValueError(f"{format.name} needs rows of at least one value, not shape {x.shape}")
    shape = (*x.shape[:-1], format.row_bytes(x.shape[-1]))
    q = Values(namespace_of(x.data).empty(shape, np.uint8), format, x.shape)
    if q.data.size:
        try:
            backend_of(q.data).encode_rowwise(x.handle(), q.handle(), check, threads)
        except Fault as fault:
            raise ValueError(_why_unencodable(x, format, fault.position // x.shape[-1])) from None
    return q


def _why_unencodable(x: Values, format: Traits, row: int) -> str:
    xp = namespace_of(x.data)
    output = Output(None, x.shape[-1:], None, [x.data])
    values = x.decode(xp.asarray([row], np.int64), output, 1).array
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
        f"{'float32' if format.row_extra_bytes == 8 else 'float16'} scale and bias of {format.name}"
    )
