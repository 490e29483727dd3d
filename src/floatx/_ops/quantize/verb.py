"""The verb that encodes."""

import inspect
from collections.abc import Callable
from typing import Any

from floatx._interop.arrays import on_host
from floatx._interop.runtime import thread_count
from floatx._qarray.qarray import QArray, as_values, on_device_of, wrap
from floatx._qarray.scales import private_copy
from floatx._qarray.values import Values
from floatx._registry.formats import Traits, find_format

from . import elements, gguf, integers, rowwise, trellis

_ENCODERS: dict[str, Callable[..., Values]] = {
    "checkpoint": integers.encode,
    "element": elements.encode,
    "gguf": gguf.encode,
    "rowwise": rowwise.encode,
    "trellis": trellis.encode,
}
_OPTIONS = {
    family: set(list(inspect.signature(encoder).parameters)[2:])
    for family, encoder in _ENCODERS.items()
}


@on_device_of("x")
def quantize(
    x: Any,
    format: Any,
    *,
    block: Any = None,
    scale: Any = None,
    global_scale: Any = None,
    saturate: bool = True,
    importance: Any = None,
    hessian: Any = None,
    codebook: Any = None,
    alpha: float = 1.0,
    threads: int | None = None,
    check: bool = True,
    **options: Any,
) -> QArray:
    """Encodes `x`, giving the same bytes on every ISA and for every thread count.

    An option that the format has no use for is a TypeError, unless it has its default value.

    Args:
        x: A float array of any rank, or a QArray to encode afresh. Its last axis is the row.
        format: A name from `formats()` that lists "quantize" among its verbs.
        block: For elements and packed_int: compute one scale for each block of this shape.
        scale: For element formats: use these scales. The result has its own copy.
        global_scale: For element formats: use this global scale.
        saturate: For element formats: send overflow to the largest finite value.
        importance: For GGUF formats and packed_int: how much each column's error matters.
        hessian: For those and elements, in place of `importance`: the `[K, K]` mean of `v vᵀ` over
            the vectors that `x` will multiply. Each value then makes up for the errors of others.
            The bytes repeat on one machine, but depend on its BLAS.
        codebook: For trellis formats: a `tcq.Codebook` in place of the default.
        alpha: For trellis formats: a factor on each group's stored norm.
        threads: The most threads to use; by default `cpu_info().threads`.
        check: False skips the test for unencodable input on a GPU, where it would synchronise.
        options: A family's own options: `recipe` for elements, `accumulate` for trellis formats,
            and `bits`, `symmetric`, `scale_dtype` and `recipe` for packed_int.
    """
    options |= {
        "block": block,
        "scale": private_copy(scale, "scale"),
        "global_scale": private_copy(global_scale, "global_scale"),
        "saturate": saturate,
        "importance": importance,
        "hessian": hessian,
        "codebook": codebook,
        "alpha": alpha,
    }
    found, source = find_format(format), as_values(x, "x")
    return wrap(encode(source, found, threads, check, options).in_kind(source.model))


def encode(
    source: Values, format: Traits, threads: int | None, check: bool, options: dict[str, Any]
) -> Values:
    """Calls the family's encoder."""
    given = encoder_options(format, options)
    if not on_host(source.data) and "cuda" not in format.encodes_on:
        raise TypeError(f"floatx encodes {format.name} on the CPU only; move x to the host")
    if not on_host(source.data) and (searches := given.keys() & {"hessian", "importance"}):
        raise TypeError(f"floatx encodes with {min(searches)}= on the CPU only; move x to the host")
    encoder = _ENCODERS[format.family]
    return encoder(source, format, threads=thread_count(threads), check=check, **given)


def encoder_options(format: Traits, options: dict[str, Any]) -> dict[str, Any]:
    """Those of `quantize`'s options that are not the default. The format must use them all."""
    if not format.encodes_on:
        raise ValueError(f"floatx decodes {format.name} but does not encode it")
    given = {name: value for name, value in options.items() if not _is_default(name, value)}
    if unused := given.keys() - _OPTIONS[format.family]:
        raise TypeError(f"{format.name} has no use for {min(unused)}=")
    return given


def _is_default(name: str, value: Any) -> bool:
    if name == "saturate":
        return bool(value)
    if name == "alpha":
        return isinstance(value, (int, float)) and value == 1
    optional = ("block", "scale", "global_scale", "importance", "hessian", "codebook", "recipe")
    return value is None and name in optional
