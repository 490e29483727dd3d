"""New rows that decode rightly in a QArray, beside the scales that it keeps."""

from typing import Any

import numpy as np

from floatx._base.arrays import Array
from floatx._interop.devices import gather, namespace_of
from floatx._ops.casts import cast
from floatx._ops.quantize.faults import must_check
from floatx._ops.quantize.verb import encode, encoder_options
from floatx._qarray.indices import leading_positions
from floatx._qarray.scales import Scales
from floatx._qarray.values import Values

_PER_ROW = ("scale", "zero_point", "bias")


def row_arrays(q: Values) -> dict[str, Array]:
    """The arrays that hold something for each row."""
    arrays = {"data": q.data}
    if q.owns_scales:
        arrays |= {n: a for n in _PER_ROW if (a := getattr(q.scales, n)) is not None and a.ndim}
    return arrays


# ---- Copied ----


def can_copy(q: Values, x: Values, check: bool, options: dict[str, Any]) -> bool:
    """Whether the bytes and scales of `x` mean the same in `q`, and no option asks for others."""
    if x.format.kernel != q.format.kernel or x.codebook != q.codebook or x.adjustments:
        return False
    if encoder_options(q.format, options):
        return False
    kept, given = q.scales, x.scales
    if kept is None or given is None:
        return kept is given
    if not q.owns_scales or (kept.block[-1], kept.divide) != (given.block[-1], given.divide):
        return False
    pairs = ((getattr(kept, name), getattr(given, name)) for name in _PER_ROW)
    if not all(a is b is None or _alike(a, b) for a, b in pairs):
        return False
    if kept.global_divide != given.global_divide:
        return False
    return kept.global_scale is given.global_scale or (
        must_check(x, check) and _global_scale(kept) == _global_scale(given)
    )


def copied(x: Values) -> Values:
    """With scales for each row, and apart from `x`, which may be a view of the destination."""
    scales = x.scales
    if scales:
        positions = leading_positions(x.data, x.shape, -1)
        entries = tuple(p // block for p, block in zip(positions, scales.block, strict=False))
        scales = scales.indexed(entries, (*(1 for _ in entries), scales.block[-1]))
    return x.viewing(namespace_of(x.data).copy(x.data), x.shape, scales)


def _global_scale(scales: Scales) -> float:
    given = scales.global_scale
    return 1.0 if given is None else float(cast(given, np.float32).reshape(()))


# ---- Encoded ----


def encoded(
    q: Values, indices: Array, x: Values, threads: int | None, check: bool, options: dict[str, Any]
) -> Values:
    if q.scales:
        return _encode_scaled(q, q.scales, indices, x, threads, check, options)
    return encode(x, q.format, threads, check, {**options, "codebook": q.codebook})


def _encode_scaled(
    q: Values,
    scales: Scales,
    indices: Array,
    source: Values,
    threads: int | None,
    check: bool,
    options: dict[str, Any],
) -> Values:
    is_nvfp4 = q.format.name == "nvfp4"
    if scales.divide or (scales.global_divide and not is_nvfp4):
        raise ValueError("set_rows cannot encode for scales that divide")
    block = (1,) * (len(source.shape) - 1) + scales.block[-1:]
    options = {**options, "block": block, "global_scale": scales.global_scale}
    if is_nvfp4 and scales.global_scale is None:
        options["global_scale"] = 1.0  # or the encoder would compute one
    if scales.global_divide:
        options.setdefault("recipe", "compressed-tensors")

    def under(scale: Array | None) -> Values:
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
        positions = leading_positions(q.data, q.shape, -2)
        entries = [p // run for p, run in zip(positions, scales.block, strict=False)]
        return under(gather(scales.scale, (*entries, namespace_of(indices).zeros_like(indices))))
    new = under(None)
    assert new.scales
    if _holds(scales.scale.dtype, new.scales.scale.dtype):
        return new
    if not is_nvfp4:  # elsewhere a recipe is only for computing scales
        options.pop("recipe", None)
    return under(_rounded_up(new.scales.scale, scales.scale.dtype, check))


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
