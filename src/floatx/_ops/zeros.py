"""The verb that allocates a cache."""

import math
import mmap
import sys
from contextlib import suppress
from typing import Any

import numpy as np

from floatx._base.arrays import Array
from floatx._interop.arrays import as_array
from floatx._interop.devices import namespace_of
from floatx._qarray.qarray import QArray, as_values, on_device_of, wrap
from floatx._qarray.scales import full_block, grid_shape, private_copy
from floatx._qarray.storage import check_shape
from floatx._qarray.values import describe
from floatx._registry.formats import Traits, find_format

from .quantize.elements import check_given_scales
from .quantize.verb import encode
from .set_rows.rows import row_arrays
from .set_rows.verb import settable

_HUGE_PAGE_BYTES = 2 << 20


@on_device_of("like")
def zeros(
    shape: Any,
    format: Any,
    *,
    block: Any = None,
    scale: Any = None,
    global_scale: Any = None,
    codebook: Any = None,
    like: Any = None,
) -> QArray:
    """A QArray of zeros for `set_rows` to fill. Pages that are never written take no memory.

    Args:
        shape: The decoded shape.
        format: A name from `formats()` that lists "set_rows" among its verbs.
        block: For element formats, without `scale`: each row has its own scales, one for this many
            values (-1 for all), and `set_rows` computes them.
        scale: For element formats: fixed scales as `QArray` takes them, the same for every row.
        global_scale: For element formats: a fixed global scale.
        codebook: For trellis formats: a `tcq.Codebook` in place of the default.
        like: An array. The cache lives on its device, and gives results of its kind.
    """
    found, shape = settable(find_format(format)), check_shape(shape)
    if len(shape) < 2:
        raise ValueError(f"rows need at least two axes, and the shape is {shape}")
    if found.name == "float8_e8m0fnu":
        raise ValueError("float8_e8m0fnu has no zero; fill an array and make a QArray of it")
    xp = np if like is None else namespace_of(as_array(like, "like"))
    stored = (*shape[:-1], found.row_bytes(shape[-1]))
    data = _untouched(xp, stored, np.int8 if found.name == "int8" else np.uint8)

    scale, global_scale = private_copy(scale, "scale"), private_copy(global_scale, "global_scale")
    scaling = {"scale": scale, "block": block, "global_scale": global_scale}
    computed = scale is None and (block is not None or found.scale_dtype)
    if found.scales == "beside" and computed:
        scaling |= _blank_scales(data, found, shape, block, global_scale)
    q = describe(data, found, shape=shape, codebook=codebook, **scaling)
    if q.scales and not computed:
        check_given_scales(q)
        if q.scales.scale.shape[-2] > 1:
            raise ValueError(
                f"a fixed scale must be the same for every row, not of shape {np.shape(scale)}; "
                "with block= and no scale=, each row has its own"
            )
        q.owns_scales = False
    return wrap(q.in_kind(like))


def _untouched(xp: Any, shape: tuple[int, ...], dtype: Any) -> Array:
    """Zeros in small pages. On Linux, NumPy asks for huge ones, of which a single token of a cache
    would touch one for each head."""
    n_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    if sys.platform == "linux" and xp is np and n_bytes >= _HUGE_PAGE_BYTES:
        with suppress(OSError, OverflowError):  # no huge pages here, or no memory: NumPy will say
            pages = mmap.mmap(-1, n_bytes, mmap.MAP_PRIVATE)
            pages.madvise(mmap.MADV_NOHUGEPAGE)
            return np.frombuffer(pages, dtype).reshape(shape)
    return xp.zeros(shape, dtype)


def _blank_scales(
    data: Array, format: Traits, shape: tuple[int, ...], block: Any, global_scale: Any
) -> dict[str, Any]:
    """Zeros in place of whatever the encoder would put beside the rows."""
    xp, block = namespace_of(data), full_block(format.block if block is None else block, shape)
    if max(block[:-1]) > 1:
        raise ValueError(f"a block of {block} spans rows, which set_rows must encode one by one")
    row = as_values(xp.zeros(shape[-1], np.float32), "x")
    options = {"block": None if format.scale_dtype else block[-1], "global_scale": global_scale}
    model = encode(row, format, 1, False, options)
    arrays = {n: a for n, a in row_arrays(model).items() if n != "data"}
    blank = {name: _untouched(xp, grid_shape(shape, block), a.dtype) for name, a in arrays.items()}
    return {**blank, "block": block}
