"""The verb that encodes."""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

from ._arrays import as_array, empty_model, is_torch
from ._backend import on_device_of
from ._dtypes import FLOATS, FP8, dtype_name
from ._formats import Format, find_format
from ._qarray import QArray
from ._runtime import thread_count
from ._scales import private_copy
from ._storage import readable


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
    codebook: Any = None,
    alpha: float = 1.0,
    threads: int | None = None,
    check: bool = True,
    **options: Any,
) -> QArray:
    """Encodes `x`, giving the same bytes on every ISA and for every thread count.

    An option that the format has no use for is an error.

    Args:
        x: A float array of any rank, or a QArray to encode afresh. Its last axis is the row.
        format: A name from `formats()` that lists "quantize" among its verbs.
        block: For element formats: compute one scale for each block of this shape.
        scale: For element formats: use these scales. The result has its own copy.
        global_scale: For element formats: use this global scale.
        saturate: For element formats: send overflow to the largest finite value.
        importance: For GGUF formats: how much each column's error matters.
        codebook: For trellis formats: a `tcq.Codebook` in place of the default.
        alpha: For trellis formats: a factor on each group's stored norm.
        threads: The most threads to use; by default `cpu_info().threads`.
        check: False skips the test for unencodable input on a GPU, where it would synchronise.
        options: A family's own options: `recipe` for elements, `accumulate` for trellis formats.
    """
    options |= {
        "block": block,
        "scale": private_copy(scale, "scale"),
        "global_scale": private_copy(global_scale, "global_scale"),
        "saturate": saturate,
        "importance": importance,
        "codebook": codebook,
        "alpha": alpha,
    }
    found, source = find_format(format), as_values(x, "x")
    q = encode(source, found, threads, check, options)
    q._model = empty_model(source._model)
    return q


def encode(
    source: QArray, format: Format, threads: int | None, check: bool, options: dict[str, Any]
) -> QArray:
    """Calls the family's encoder."""
    given = encoder_options(format, options)
    encoder, _ = _encoder(format.family)
    return encoder(source, format, threads=thread_count(threads), check=check, **given)


def encoder_options(format: Format, options: dict[str, Any]) -> dict[str, Any]:
    """Those of `quantize`'s options that are not the default. The format must use them all."""
    if "quantize" not in format.verbs:
        raise ValueError(f"floatx decodes {format.name} but does not encode it")
    _, accepted = _encoder(format.family)
    given = {name: value for name, value in options.items() if not _is_default(name, value)}
    if unused := given.keys() - accepted:
        raise TypeError(f"{format.name} has no use for {min(unused)}=")
    return given


def as_values(x: Any, name: str) -> QArray:
    """A float array, or a QArray, as a QArray."""
    if isinstance(x, QArray):
        if x.format == "float64" and x._array.itemsize == 1:  # encoders read these as an array
            return x._with(readable(x._array).view("float64"), x.shape, None)
        return x
    array = as_array(x, name)
    dtype = dtype_name(array.dtype)
    if dtype not in FLOATS or dtype in FP8:
        raise TypeError(f"{name} must be float32, float16, bfloat16 or float64, not {array.dtype}")
    values = QArray._of(array, find_format(dtype), array.shape)
    values._model = x if is_torch(x) else None
    return values


def _is_default(name: str, value: Any) -> bool:
    if name == "saturate":
        return bool(value)
    if name == "alpha":
        return isinstance(value, (int, float)) and value == 1
    return value is None and name in ("block", "scale", "global_scale", "importance", "codebook")


@functools.cache
def _encoder(family: str) -> tuple[Callable[..., QArray], set[str]]:
    encoder = importlib.import_module(f"._encoders.{family}", __package__).encode
    return encoder, set(list(inspect.signature(encoder).parameters)[2:])
