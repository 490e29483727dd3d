"""The verb that lays weights out for `linear`."""

import math

import numpy as np

from floatx._base.arrays import Array
from floatx._base.layout import INTERLEAVED, Layout, Packing
from floatx._interop.devices import backend_of, gather, namespace_of
from floatx._interop.runtime import thread_count
from floatx._qarray.arrangements import n_words
from floatx._qarray.parts import Parts
from floatx._qarray.qarray import QArray, on_device_of, values_of, wrap
from floatx._qarray.values import rebuild

_BAND_VALUES = 1 << 18  # few enough for their temporaries to stay in cache
_BAND_ROWS = 32  # at least, as stored columns are read that many rows at a time


@on_device_of("q")
def repack(q: QArray, *, threads: int | None = None) -> QArray:
    """The same decoded bits, in the layout that `linear` is fastest on. That may be `q` itself.

    Packed integers that are stored by columns, or in activation order, are copied into a
    `packed_int` that is stored by rows, with each group's columns together.

    Args:
        q: A QArray of any format. Only a matrix is ever changed.
        threads: The most threads to use; by default `cpu_info().threads`.
    """
    values, threads = values_of(q), thread_count(threads)
    parts, shape = values.parts, values.shape
    if not (parts and (packing := parts.whole.packing) and len(shape) == 2 and all(shape)):
        return q
    order = _order_by_group(packing) if parts.order is None else None
    if not (parts.by_columns or packing.codes.style & INTERLEAVED) and order is None:
        return q

    layout, xp = parts.layout(shape, as_stored=False), namespace_of(values.data)
    rows = xp.arange(shape[0], dtype=np.int64) * parts.steps[0] + parts.first
    options = {
        "bits": packing.bits,
        "scale": _by_rows(layout.scale, parts, rows),
        "bias": _by_rows(layout.bias, parts, rows),
        "zeros": _zeros(layout, packing, threads),
    }
    if order is not None:
        options |= {"order": order.astype(np.int32), "group_size": _first_group_size(packing)}
    elif packing.groups is not None:
        options["groups"] = packing.groups
    else:
        options["group_size"] = layout.run
    if values.adjustments:  # as copies, since PyTorch may move the source's arrays
        given = values.adjustments._asdict()
        options |= {k: v.copy() if hasattr(v, "dtype") else v for k, v in given.items()}
    packed = rebuild(_codes(layout, packing, order, threads), "packed_int", shape=shape, **options)
    return wrap(packed.in_kind(values.model))


def _order_by_group(packing: Packing) -> Array | None:
    """The columns sorted by group, if they are scattered and that would make equal runs of them."""
    if (groups := packing.groups) is None:
        return None
    cols, size = namespace_of(groups).arange(len(groups)), _first_group_size(packing)
    order = (groups.astype(np.int64) * len(groups) + cols).argsort()  # with no ties to break
    in_runs = (groups[order] == cols // size).all()
    return order if in_runs and -(-len(groups) // size) == packing.n_groups else None


def _first_group_size(packing: Packing) -> int:
    assert packing.groups is not None
    return max(int((packing.groups == 0).sum()), 1)


def _by_rows(numbers: Array | None, parts: Parts, rows: Array) -> Array | None:
    return None if numbers is None else gather(numbers.T if parts.by_columns else numbers, (rows,))


def _codes(layout: Layout, packing: Packing, order: Array | None, threads: int) -> Array:
    """The kernels decode them, given a scale of one and nothing else."""
    xp, (axis,) = namespace_of(layout.data), layout.axes
    words = xp.empty((axis.size, n_words(layout.cols, packing.bits)), np.int32)
    step = math.ceil(_BAND_VALUES / layout.cols / _BAND_ROWS) * _BAND_ROWS
    bare = _bare(layout, packing)
    for start in range(0, axis.size, step):
        band = bare._replace(
            axes=(axis._replace(size=min(step, axis.size - start)),),
            first_row=layout.first_row + start * axis.scale_stride,
        )
        codes = _fields(band, threads)
        codes = codes if order is None else codes.take(order, axis=1)
        words[start : start + step] = _streams(codes, packing.bits)
    return words


def _zeros(layout: Layout, packing: Packing, threads: int) -> Array | None:
    """They are decoded as if they were the codes. None if all are the middle code, the default."""
    if packing.zeros is None:
        return None
    as_codes = layout._replace(data=packing.zeros.words, cols=packing.n_groups, in_bands=False)
    zeros = _fields(_bare(as_codes, packing._replace(codes=packing.zeros)), threads)
    return None if (zeros == 1 << packing.bits - 1).all() else _streams(zeros.T, packing.bits).T


def _bare(layout: Layout, packing: Packing) -> Layout:
    ones = namespace_of(layout.data).ones(layout.height, np.float32)
    packing = Packing(packing.bits, packing.codes, None, n_groups=1, row_step=1, group_step=0)
    return layout._replace(run=layout.cols, scale=ones, bias=None, packing=packing)


def _fields(layout: Layout, threads: int) -> Array:
    xp, backend = namespace_of(layout.data), backend_of(layout.data)
    fields = xp.empty((layout.rows, layout.cols), np.float32)
    backend.decode(backend.Tensor(layout), None, fields, "float32", False, True, threads)
    return fields.astype(np.uint8)


def _streams(fields: Array, bits: int) -> Array:
    """Each row of bytes as int32 words, filled from the lowest bit up.

    Eight fields make `bits` bytes. Neighbours close up in three rounds: by ones, twos and fours.
    """
    xp, (n_rows, n) = namespace_of(fields), fields.shape
    padded = xp.zeros((n_rows, -(-n // 32) * 32), np.uint8)
    padded[:, :n] = fields
    for size in (2, 4, 8):
        pairs, half, width = padded.view(f"u{size}"), 4 * size, size // 2 * bits
        pairs[...] = pairs & (1 << width) - 1 | pairs >> half << width
    stream = xp.ascontiguousarray(padded.reshape(n_rows, -1, 8)[..., :bits])
    return stream.reshape(n_rows, -1).view(np.int32)[:, : n_words(n, bits)]
