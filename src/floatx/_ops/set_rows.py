"""The verb that encodes rows into a QArray."""

import math
from typing import Any

import numpy as np

from floatx._base.arrays import Array, has_contiguous_rows
from floatx._interop.arrays import cuda, on_host, require_writable
from floatx._interop.devices import beside, gather, namespace_of
from floatx._qarray.indices import check_indices, counted_over_leading_axes
from floatx._qarray.qarray import QArray, as_values, on_device_of, values_of
from floatx._qarray.scales import Scales
from floatx._qarray.values import Values
from floatx._registry.formats import Traits

from .casts import cast
from .quantize.trellis import encode_into
from .quantize.verb import encode, encoder_options

_PER_ROW = ("scale", "zero_point", "bias")


@on_device_of("q")
def set_rows(
    q: QArray,
    indices: Any,
    x: Any,
    *,
    threads: int | None = None,
    check: bool = True,
    **options: Any,
) -> None:
    """Encodes `x` into the rows of `q` that `indices` names along axis -2, in place.

    `x` has the shape that `get_rows(q, indices)` would have. Where an index repeats, the last one
    wins. After an error, `q` is as it was.

    Scales that belong to single rows are computed and written with them. A scale that serves every
    row along axis -2 is used as it stands. Other scales would tie rows together, and are refused.

    Args:
        threads: The most threads to use; by default `cpu_info().threads`.
        check: False skips the tests of `indices` and `x` on a GPU, where they would synchronise.
        options: Those of `quantize`, such as `alpha` or `importance`, that `q` does not decide.
    """
    _set_rows(values_of(q), indices, x, threads, check, options)


def _set_rows(
    q: Values, indices: Any, x: Any, threads: int | None, check: bool, options: dict[str, Any]
) -> None:
    settable(q.format)
    if q.adjustments:
        raise ValueError("set_rows cannot encode for a checkpoint's own rotation, order or factors")
    indices, shape = check_indices(q.data, q.shape, indices, check)
    source = as_values(x, "x")
    beside(q.data, source.data, "x")
    if source.shape != (*shape, q.shape[-1]):
        raise ValueError(
            f"x has shape {source.shape}, where indices of shape {indices.shape} into "
            f"{q.shape} need {(*shape, q.shape[-1])}"
        )
    for name in ("block", "scale", "global_scale", "codebook"):
        if options.pop(name, None) is not None:
            raise TypeError(f"set_rows takes no {name}=, as it uses that of q")
    _require_separate_rows(q)
    targets = row_arrays(q)
    for name, target in targets.items():
        require_writable(target, f"q's {name}")

    if not check and _can_encode_in_place(q, source):
        encode_into(q, _gpu_destinations(q, indices), source, **encoder_options(q.format, options))
        return
    if q.scales:
        new = _encode_scaled(q, q.scales, indices, source, threads, check, options)
    else:
        new = encode(source, q.format, threads, check, {**options, "codebook": q.codebook})

    writes = [
        (target, new.data.view(target.dtype) if name == "data" else getattr(new.scales, name))
        for name, target in targets.items()
    ]
    if on_host(q.data):
        where, last = _selection(q, indices), _last_mentions(q, indices, shape)
        for target, rows in writes:
            if last is not None and rows.size:
                rows = rows.reshape(-1, rows.shape[-1])[last]
            target[where] = rows
    else:
        destinations = _gpu_destinations(q, indices)
        for target, rows in writes:
            cuda().put_rows(target, destinations, cast(rows, target.dtype))


def settable(format: Traits) -> Traits:
    if not format.encodes_on:
        raise ValueError(
            f"floatx cannot encode rows of {format.name}; floatx.formats() tells which"
        )
    return format


def _require_separate_rows(q: Values) -> None:
    if q.scales and not q.owns_scales and q.scales.scale.shape[-2] > 1:
        raise ValueError(
            f"rows of shape {q.shape} with scales in blocks of {q.scales.block} do not stand "
            "alone, as a new scale for one would change others; give each row its own scales, or "
            "all the same"
        )


def row_arrays(q: Values) -> dict[str, Array]:
    """The arrays that hold something for each row."""
    arrays = {"data": q.data}
    if q.owns_scales:
        arrays |= {n: a for n in _PER_ROW if (a := getattr(q.scales, n)) is not None and a.ndim}
    return arrays


def _selection(q: Values, indices: Array) -> tuple[Any, ...]:
    """The NumPy index of the named rows."""
    if len(q.shape) == 2 or indices.ndim == 1:
        return ..., indices, slice(None)
    return *_leading_positions(q), indices


def _leading_positions(q: Values) -> list[Array]:
    """For each axis above the rows, its positions, shaped to broadcast against the indices."""
    arange = namespace_of(q.data).arange
    return [
        arange(n).reshape(-1, *(1,) * (len(q.shape) - 2 - a)) for a, n in enumerate(q.shape[:-2])
    ]


def _last_mentions(q: Values, indices: Array, shape: tuple[int, ...]) -> Array | None:
    """For each row of `x`, the last one with the same destination; None if that is itself.

    NumPy promises no order of writes, so all that collide must write the same.
    """
    if indices.size < 2:
        return None
    rows = counted_over_leading_axes(indices, q.shape).reshape(-1)
    if (rows[1:] > rows[:-1]).all():
        return None
    order = np.argsort(rows, kind="stable")
    return order[np.searchsorted(rows[order], rows, side="right") - 1].reshape(shape)


def _gpu_destinations(q: Values, indices: Array) -> Array:
    """A flat row number for each row of `x`, which is out of range if it is not to be written."""
    rows = counted_over_leading_axes(indices, q.shape)
    if indices.size > 1:
        cuda().keep_last_mentions(rows, math.prod(q.shape[:-1]))
    return rows


def _can_encode_in_place(q: Values, x: Values) -> bool:
    """Whether a GPU's trellis encoder can write to the cache itself, given that none can fail."""
    data = q.data
    if on_host(data) or not q.codebook or not has_contiguous_rows(data):
        return False
    return not any(namespace_of(data).may_share_memory(data, array) for array in x.arrays())


def _encode_scaled(
    q: Values,
    scales: Scales,
    indices: Array,
    source: Values,
    threads: int | None,
    check: bool,
    options: dict[str, Any],
) -> Values:
    """Rows of an element format that decode rightly beside the scales that `q` keeps."""
    is_nvfp4 = q.format.name == "nvfp4"
    if scales.divide or (scales.global_divide and not is_nvfp4):
        raise ValueError("set_rows cannot encode for scales that divide")
    block = (1,) * (len(source.shape) - 1) + scales.block[-1:]
    options = {**options, "block": block, "global_scale": scales.global_scale}
    if is_nvfp4 and scales.global_scale is None:
        options["global_scale"] = 1.0  # or the encoder would compute one
    if scales.global_divide:
        options.setdefault("recipe", "compressed-tensors")

    def encoded(scale: Array | None) -> Values:
        new = encode(source, q.format, threads, check, {**options, "scale": scale})
        assert new.scales
        if scales.global_scale is not None and new.scales.global_divide != scales.global_divide:
            raise ValueError(f"recipe {options['recipe']!r} would invert q's global_scale")
        for name in ("zero_point", "bias"):
            kept, made = getattr(scales, name), getattr(new.scales, name)
            if (kept is not None or made is not None) and not (
                q.owns_scales and _alike(kept, made)
            ):
                raise ValueError(
                    f"q's {name} is not one that floatx's {q.format.name} encoder makes"
                )
        return new

    if not q.owns_scales:
        entries = [p // run for p, run in zip(_leading_positions(q), scales.block, strict=False)]
        return encoded(gather(scales.scale, (*entries, namespace_of(indices).zeros_like(indices))))
    new = encoded(None)
    assert new.scales
    if _holds(scales.scale.dtype, new.scales.scale.dtype):
        return new
    if not is_nvfp4:  # elsewhere a recipe is only for computing scales
        options.pop("recipe", None)
    return encoded(_rounded_up(new.scales.scale, scales.scale.dtype, check))


def _holds(dtype: Any, other: Any) -> bool:
    """Whether every scale of the other dtype is exact in this one."""
    return dtype == other or dtype.itemsize >= 4


def _alike(kept: Array | None, made: Array | None) -> bool:
    if kept is None or made is None:
        return False
    return _holds(kept.dtype, made.dtype) and kept.ndim > 0 and made.ndim > 0


def _rounded_up(scale: Array, dtype: Any, check: bool) -> Array:
    """Positive scales in another dtype, none of them smaller, so that no value is clipped."""
    xp = namespace_of(scale)
    with np.errstate(all="ignore"):
        scale = cast(scale, np.float32)
        rounded = cast(scale, dtype.newbyteorder("="))
        # Compared as integers, which no flush-to-zero mode affects.
        is_low = cast(rounded, np.float32).view(np.int32) < scale.view(np.int32)
        rounded.view(f"u{dtype.itemsize}")[...] += is_low
        fits = xp.isfinite(cast(rounded, np.float32))
    if (check or xp is np) and not fits.all():
        position = np.unravel_index(int(fits.argmin()), fits.shape)
        row = "".join(f"{i}, " for i in position[:-1])
        raise ValueError(
            f"x[{row}:] needs a scale of {float(scale[position]):g}, too large for q's {dtype}"
        )
    return rounded
